"""Parses and formats sizes and durations."""

import re
from dataclasses import dataclass

from omlx.core.errors import OmlxError

KB, MB, GB, TB = 2**10, 2**20, 2**30, 2**40

_BYTES = {"": 1, "k": KB, "m": MB, "g": GB, "t": TB}
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 604800),
}
_NUMBER = r"([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+)\s*"


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a percentage of a total that is passed to `of`."""

    amount: float
    is_percent: bool = False

    def of(self, whole: int) -> int:
        return int(whole * self.amount / 100 if self.is_percent else self.amount)

    def __str__(self) -> str:
        return f"{self.amount:g}%" if self.is_percent else format_size(self.amount)


def parse_size(text: str) -> Size:
    """Parse `10GB`, `10g`, `1.5 GiB` or `20%`. All units are binary."""
    typed = text.strip().lower()
    if (match := re.fullmatch(_NUMBER + "%", typed)) and float(match[1]) <= 100:
        return Size(float(match[1]), is_percent=True)
    # A bare "10" is refused: as a number of bytes, it would empty a cache that was meant to keep 10 GB.
    if match := re.fullmatch(_NUMBER + "(?:([kmgt])i?b?|b)", typed):
        return Size(float(match[1]) * _BYTES[match[2] or ""])
    if typed == "0":
        return Size(0)
    raise OmlxError(f"{text!r} is not a size. Write it like 500MB, 10GB, 10g, 1.5 GiB or 20%.")


def parse_duration(text: str) -> float:
    """Parse `90s`, `5m`, `12h`, `7d` or `1h30m` into seconds."""
    typed = text.strip().lower()
    if typed == "0":
        return 0.0
    part = _NUMBER + r"([a-z]+)\s*"
    parts = re.findall(part, typed)
    if not re.fullmatch(f"(?:{part})+", typed) or any(unit not in _SECONDS for _, unit in parts):
        raise OmlxError(f"{text!r} is not a duration. Write it like 90s, 5m, 12h, 7d or 2w.")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def format_size(num_bytes: float) -> str:
    for name, unit in (("TB", TB), ("GB", GB), ("MB", MB), ("KB", KB)):
        if num_bytes >= unit:
            return f"{num_bytes / unit:.1f} {name}"
    return f"{num_bytes:.0f} B"


def format_duration(seconds: float) -> str:
    for name, unit in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= unit:
            return f"{seconds / unit:.1f} {name}"
    return f"{seconds * 1000:.0f} ms"

"""The cache's work for one request, and in ever-rising totals from which rates and savings are derived."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# However short a prefill is, it takes as long as about this many tokens of a long one.
_OVERHEAD_TOKENS = 32


@dataclass(frozen=True)
class Restored:
    """How many of a prompt's tokens each tier gave, how many the cache knew, and what it had after those."""

    num_from_ram: int = 0
    num_from_ssd: int = 0
    num_matched: int = 0
    following: Sequence[int] = ()
    has_cache: bool = True

    @property
    def num_tokens(self) -> int:
        return self.num_from_ram + self.num_from_ssd


@dataclass(frozen=True)
class Counts:
    """Prompt tokens by where they came from, and what they cost, for one model."""

    requests: int = 0
    ram_tokens: int = 0
    ssd_tokens: int = 0
    computed_tokens: int = 0
    prefill_seconds: float = 0
    restore_seconds: float = 0
    bytes_written: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(a + b for a, b in zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)))

    def seconds_saved(self, pace: "Counts") -> float:
        """An estimate: the restored tokens at the mean prefill speed of `pace`, less the time to restore them."""
        seconds_per_token = pace.prefill_seconds / max(1, pace.computed_tokens + _OVERHEAD_TOKENS * pace.requests)
        return max(0.0, (self.ram_tokens + self.ssd_tokens) * seconds_per_token - self.restore_seconds)


def summarise(per_model: Mapping[str, Counts], lifetime: Mapping[str, Counts]) -> dict[str, float]:
    """`lifetime` tells the prefill speed, which an engine that has only restored does not know."""
    total = sum(per_model.values(), Counts())
    num_tokens = max(1, total.ram_tokens + total.ssd_tokens + total.computed_tokens)
    return {
        **dataclasses.asdict(total),
        "ram_hit_rate": total.ram_tokens / num_tokens,
        "ssd_hit_rate": total.ssd_tokens / num_tokens,
        "seconds_saved": sum(each.seconds_saved(lifetime.get(name, each)) for name, each in per_model.items()),
    }

"""The cache's work for one request, and in ever-rising totals from which rates and savings are derived."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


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

    @property
    def seconds_saved(self) -> float:
        """An estimate: the restored tokens at the model's mean prefill speed, less the time to restore them."""
        seconds_per_token = self.prefill_seconds / max(1, self.computed_tokens)
        return max(0.0, (self.ram_tokens + self.ssd_tokens) * seconds_per_token - self.restore_seconds)


def summarise(per_model: Iterable[Counts]) -> dict[str, float]:
    per_model = list(per_model)
    total = sum(per_model, Counts())
    num_tokens = max(1, total.ram_tokens + total.ssd_tokens + total.computed_tokens)
    return {
        **dataclasses.asdict(total),
        "ram_hit_rate": total.ram_tokens / num_tokens,
        "ssd_hit_rate": total.ssd_tokens / num_tokens,
        "seconds_saved": sum(counts.seconds_saved for counts in per_model),
    }

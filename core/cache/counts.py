"""Cache statistics: the hit of one request, and the running totals behind hit rates and time saved."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# The fixed cost of a prefill, as the number of tokens that take as long within a long prefill.
_OVERHEAD_TOKENS = 32


@dataclass(frozen=True)
class Restored:
    """The result of looking up one prompt in the cache.

    `num_from_ram` and `num_from_ssd` count the tokens restored from each tier. `num_matched` is the length of the
    longest cached prefix, which may reach past the last checkpoint. `following` are the cached tokens after that
    prefix.
    """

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
    """One model's totals: its prompt tokens by source, the time spent on them, and the bytes written to disk."""

    requests: int = 0
    ram_tokens: int = 0
    ssd_tokens: int = 0
    computed_tokens: int = 0
    prefill_seconds: float = 0
    restore_seconds: float = 0
    bytes_written: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(a + b for a, b in zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)))

    def seconds_saved(self, baseline: "Counts") -> float:
        """Estimate the time to prefill the restored tokens at `baseline`'s speed, less the time to restore them."""
        num_tokens = baseline.computed_tokens + _OVERHEAD_TOKENS * baseline.requests
        seconds_per_token = baseline.prefill_seconds / max(1, num_tokens)
        return max(0.0, (self.ram_tokens + self.ssd_tokens) * seconds_per_token - self.restore_seconds)


def summarise(per_model: Mapping[str, Counts], lifetime: Mapping[str, Counts]) -> dict[str, float]:
    """Return the totals over all models, with the hit rates and the time saved.

    The prefill speed comes from `lifetime`, since an engine that has only had hits has not measured its own.
    """
    total = sum(per_model.values(), Counts())
    num_tokens = max(1, total.ram_tokens + total.ssd_tokens + total.computed_tokens)
    return {
        **dataclasses.asdict(total),
        "ram_hit_rate": total.ram_tokens / num_tokens,
        "ssd_hit_rate": total.ssd_tokens / num_tokens,
        "seconds_saved": sum(each.seconds_saved(lifetime.get(name, each)) for name, each in per_model.items()),
    }

"""How much memory omlx may use: a fixed capacity, and a live ceiling that follows other programs. No MLX."""

from dataclasses import dataclass

from omlx.core.units import GB, MB

# What the interpreter, its libraries and the tokenizers take beside MLX's arrays.
_RUNTIME_BYTES = 512 * MB


@dataclass(frozen=True)
class Tier:
    """Keeps `share` of the memory free, within bounds, and counts on macOS to compress some of what others use."""

    share: float
    least: float
    most: float
    compressible: float

    def reserve(self, total: int) -> int:
        # A very small machine is still left something to work with.
        return int(min(max(self.share * total, self.least * GB), self.most * GB, 0.75 * total))


TIERS = {
    "safe": Tier(0.20, 6, 16, 0),
    "balanced": Tier(0.08, 3, 8, 0.25),
    "aggressive": Tier(0.02, 1.5, 4, 0.5),
    "off": Tier(0, 0, 0, 0),
}


@dataclass(frozen=True)
class Reading:
    """The memory that models live in, at one moment. `ours` is this process's share.

    `others_active` is what other programs use and the system could compress. `limit` is what the device or the
    container allows this process in all, and `limit_free` how much of that is free.
    """

    total: int
    available: int
    ours: int
    others_active: int = 0
    limit: int | None = None
    limit_free: int | None = None


def capacity(reading: Reading, tier: str, fixed_gb: float | None) -> int:
    wanted = reading.total - TIERS[tier].reserve(reading.total) if fixed_gb is None else int(fixed_gb * GB)
    return wanted if reading.limit is None else min(wanted, reading.limit)


def ceiling(reading: Reading, tier: str, fixed_gb: float | None) -> int:
    limits = [capacity(reading, tier, fixed_gb)]
    if fixed_gb is None and tier != "off":
        compressible = int(TIERS[tier].compressible * reading.others_active)
        limits.append(reading.ours + reading.available + compressible - TIERS[tier].reserve(reading.total))
        if reading.limit_free is not None:
            limits.append(reading.ours + reading.limit_free - _RUNTIME_BYTES)
    return max(0, min(limits))


def container_limit(limit: int) -> int:
    return max(limit - _RUNTIME_BYTES, limit // 2)

"""Works out how much memory omlx may use: a fixed capacity, and a ceiling that falls as other programs take memory."""

from dataclasses import dataclass, replace

from omlx.core.units import GB, MB

# The memory that the interpreter, its libraries and the tokenizers take in addition to MLX's arrays.
_RUNTIME_BYTES = 512 * MB


@dataclass(frozen=True)
class Tier:
    """A level of --memory-guard.

    It keeps `share` of the memory free, but no less than `min_gb` and no more than `max_gb`. `compressible` is the
    share of other programs' active memory that macOS is expected to compress.
    """

    share: float
    min_gb: float
    max_gb: float
    compressible: float

    def reserve(self, total: int) -> int:
        """Return the bytes to keep free out of `total`."""
        # The last bound leaves a very small machine some memory to work with.
        return int(min(max(self.share * total, self.min_gb * GB), self.max_gb * GB, 0.75 * total))


TIERS = {
    "safe": Tier(0.20, 6, 16, 0),
    "balanced": Tier(0.08, 3, 8, 0.25),
    "aggressive": Tier(0.02, 1.5, 4, 0.5),
    "off": Tier(0, 0, 0, 0),
}


@dataclass(frozen=True)
class Reading:
    """A snapshot of the memory that holds the models, in bytes. `ours` is what this process uses.

    `others_active` is what other programs use and the system could compress. `limit` is the most that the device or the
    container allows this process, and `limit_free` is how much of that is free.

    A system that `can_overcommit` compresses other programs to make room, as macOS does. `has_normal_pressure` is true
    while such a system reports no shortage of memory.
    """

    total: int
    available: int
    ours: int
    others_active: int = 0
    limit: int | None = None
    limit_free: int | None = None
    has_normal_pressure: bool = False
    can_overcommit: bool = False


def capacity(reading: Reading, tier: str, fixed_gb: float | None) -> int:
    """Return the most that omlx may ever use. `fixed_gb` overrides the tier, but not the device's limit."""
    wanted = reading.total - TIERS[tier].reserve(reading.total) if fixed_gb is None else int(fixed_gb * GB)
    return min(wanted, reading.total if reading.limit is None else reading.limit)


def ceiling(reading: Reading, tier: str, fixed_gb: float | None) -> int:
    """Return the most that omlx may use now, given what other programs hold."""
    limits = [capacity(reading, tier, fixed_gb)]
    if fixed_gb is None and tier != "off":
        compressible = int(TIERS[tier].compressible * reading.others_active)
        # macOS keeps little memory free even when it has plenty, so its pressure level is the better guide.
        reserve = 0 if reading.has_normal_pressure and TIERS[tier].compressible else TIERS[tier].reserve(reading.total)
        limits.append(reading.ours + reading.available + compressible - reserve)
        if reading.limit_free is not None:
            limits.append(reading.ours + reading.limit_free - _RUNTIME_BYTES)
    return max(0, min(limits))


def how_to_raise(reading: Reading, tier: str, fixed_gb: float | None, device_kind: str) -> str:
    """Return advice on raising the capacity, worded as the end of a sentence."""
    now, most = capacity(reading, tier, fixed_gb), reading.total - TIERS["aggressive"].reserve(reading.total)
    if now >= most:
        return "use a GPU with more memory" if device_kind == "cuda" else "use a machine with more memory"
    if now != reading.limit:
        flags = "--memory-guard aggressive or --memory-guard-gb N" if fixed_gb is None else "a larger --memory-guard-gb"
        return f"raise the ceiling with {flags}"
    if device_kind == "metal":
        wanted = min(most, capacity(replace(reading, limit=None), tier, fixed_gb))
        return f"raise Metal's limit with `sudo sysctl iogpu.wired_limit_mb={wanted // MB}` and restart omlx"
    return "give the container more memory"


def container_limit(limit: int) -> int:
    """Return the part of a container's memory limit that is left for MLX's arrays."""
    return max(limit - _RUNTIME_BYTES, limit // 2)

"""The device that MLX computes on. Importing this imports MLX, so `devices.prepare()` comes first."""

import dataclasses
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import mlx.core as mx
import mlx.nn as nn

from omlx.core.config.settings import Settings
from omlx.core.devices import attention, ceiling, decoder, host, metal, recurrent
from omlx.core.devices.attention import RaggedCache
from omlx.core.devices.ceiling import Reading
from omlx.core.devices.cpu import kernels, tuning
from omlx.core.devices.cpu.attention import CpuCache
from omlx.core.devices.cuda import launcher as cuda_launcher
from omlx.core.devices.cuda import layers as cuda_layers
from omlx.core.devices.cuda.attention import CudaCache
from omlx.core.devices.portable.launcher import PortableLauncher
from omlx.core.units import GB, MB


@dataclasses.dataclass(frozen=True)
class Traits:
    """The constants by which the engine plans for one kind of device."""

    # The longest chunk of prefill, and the longest gap between two tokens that a chunk should cause.
    prefill_chunk: int
    pause_seconds: float
    # A step's temporary arrays live until the device has caught up with the host.
    layers_in_flight: int
    # Prefill never writes the attention scores out at these head sizes, unless it has no more than so many queries.
    fused_head_sizes: tuple[int, ...]
    max_unfused_queries: int
    # What each further token of a step adds to its time, as a share.
    position_cost: float
    # Whether the choice of attention kernel depends on the chunk's shape.
    fuses_by_shape: bool = False
    # Up to this size, a sequence's KV grows within a step if there is room, since a wait after each layer would show.
    at_once_bytes: int = 0
    # Whether MLX's quantised product can read KV of any length. On CUDA it rejects most.
    reads_packed_kv: bool = True
    # Whether short chunks are too slow, so that a pause is kept short by running a long one a few layers at a time.
    slices_chunks: bool = False
    # A chunk of up to this many tokens runs as one kernel, which cannot pause.
    max_unsliced: int = 0
    # Whether kernels are compiled on first use, which takes so long that a model's loader does it by running the model.
    warms_up: bool = False
    # Whether the host must wait for each layer of a chunk, since it would run far ahead of the device.
    paces_layers: bool = False


TRAITS = {
    "metal": Traits(
        2048, 0.15, 2, (64, 72, 80, 96, 128), metal.MAX_VECTOR_QUERIES, 0.2, True, at_once_bytes=sys.maxsize
    ),
    "cuda": Traits(
        4096,
        0.025,
        16,
        (64, 96, 128),
        32,
        0.1,
        at_once_bytes=256 * MB,
        reads_packed_kv=False,
        slices_chunks=True,
        max_unsliced=cuda_launcher.MAX_TOKENS,
        warms_up=True,
        paces_layers=True,
    ),
    "cpu": Traits(tuning.PREFILL_CHUNK, 0.1, 2, (), 0, 0.25, slices_chunks=True),
}
# The cache's names for mlx-lm's own arithmetic, which no change of omlx's makes a miss.
_STOCK_NUMERICS = {"metal": "metal", "cpu": "cpu stock"}
# This is enough for the buffers of a decoding step, which Metal is slow to make anew.
_MIN_METAL_POOL = 256 * MB
# Unloading runs the garbage collector between two steps, and it need not go through the libraries each time.
_freeze_once = functools.cache(gc.freeze)


class Device:
    """The device's memory limits, and the layers that suit it. Make it on the engine thread."""

    def __init__(self, settings: Settings) -> None:
        on_gpu = mx.default_device().type == mx.DeviceType.gpu
        self.kind: host.DeviceKind = "cpu" if not on_gpu else "metal" if mx.metal.is_available() else "cuda"
        self.name = str(mx.device_info().get("device_name", self.kind))
        self.traits = TRAITS[self.kind]
        # Whether models run on MLX's operations alone, since omlx has no kernels here.
        self.is_portable = self.kind == "metal" or (self.kind == "cpu" and not kernels.available())
        cpu_cache = RaggedCache if self.is_portable else CpuCache
        self.attention = {"metal": metal.MetalCache, "cuda": CudaCache, "cpu": cpu_cache}[self.kind]
        self._guard = (settings.memory_guard, settings.memory_guard_gb)
        self._reading = self._take_reading(None)
        self.can_overcommit = self._reading.can_overcommit
        self.capacity = ceiling.capacity(self._reading, *self._guard)
        self._pool_bytes = self._pool_limit = min(self.capacity // 8, 4 * GB)
        self._peak = 0
        _freeze_once()
        mx.reset_peak_memory()
        mx.set_cache_limit(self._pool_bytes)
        self._wires = self.kind == "metal" and settings.wire and not settings.no_wire

    def ceiling(self) -> int:
        """Return the bytes that the engine may use now: its capacity, lowered by what other programs hold."""
        return min(self.capacity, self.own_ceiling())

    def own_ceiling(self) -> int:
        """Return this machine's ceiling, even in a cluster."""
        return ceiling.ceiling(self._read_memory(), *self._guard)

    @property
    def how_to_raise(self) -> str:
        """The way to a higher capacity, as the end of a sentence."""
        return ceiling.how_to_raise(self._read_memory(), *self._guard, self.kind)

    def tune(self, model: nn.Module) -> str:
        """Fit a lazily loaded model to the device, and return the name of the numerics that it will then have."""
        if self.kind == "cpu":
            # MLX would run g++ for each compiled function on first use, and the result is still scalar code.
            mx.disable_compile()
        if self.is_portable:
            decoder.install(model, PortableLauncher)
            numerics = f"{self.kind} portable" if decoder.launcher_of(model) else _STOCK_NUMERICS[self.kind]
        elif self.kind == "cuda":
            cuda_layers.tune(model)
            numerics = "cuda"
        else:
            numerics = f"cpu {tuning.tune(model, self.capacity)}"
        attention.install(model)
        recurrent.install(model)
        return numerics

    def max_positions(self, heads_per_kv_head: int) -> int:
        """Return how many tokens of one request a step may verify. On Metal, more would leave the fast kernel."""
        return min(metal.MAX_VECTOR_QUERIES, 32 // heads_per_kv_head) if self.kind == "metal" else 16

    def fuses_attention(self, head_size: int, dtype: mx.Dtype) -> bool:
        return head_size in self.traits.fused_head_sizes and (self.kind == "metal" or dtype != mx.float32)

    def can_force_fusion(self, head_size: int, dtype: mx.Dtype) -> bool:
        is_unfused = self.kind == "metal" and head_size == 256 and dtype != mx.float32
        return is_unfused and metal.has_fused_kernel(head_size, dtype)

    def wire(self, num_bytes: int) -> None:
        """Keep this much from being paged out, if the user asked for that. Call it between steps.

        MLX wires whichever buffers fit the amount, KV among them, and changes to wired KV are reported to panic macOS.
        """
        if self._wires:
            mx.synchronize()
            mx.clear_cache()
            mx.set_wired_limit(min(num_bytes, self.capacity))

    def set_limits(self, ceiling: int, free_bytes: int, need: int) -> None:
        """Limit MLX's pool of freed buffers, and how far it runs ahead of the device, so that `need` stays free."""
        # Past this limit MLX waits for the device, which is slow. It looks only now and then, so it overshoots.
        # On Metal that would slow decoding whenever other programs hold the memory, so the capacity is the limit.
        mx.set_memory_limit(self.capacity if self.kind == "metal" else ceiling - min(free_bytes, need // 2))
        # Setting the pool's limit waits for the step in flight, so the limit moves seldom, by halves.
        limit = self._pool_bytes
        while limit > max(_MIN_METAL_POOL if self.kind == "metal" else 0, free_bytes - need):
            limit //= 2
        if limit != self._pool_limit:
            self._pool_limit = limit
            mx.set_cache_limit(limit)
            if mx.get_cache_memory() > limit:
                mx.clear_cache()

    def synchronize(self) -> None:
        """Wait for the steps that this thread has started."""
        mx.synchronize()

    def release_freed_memory(self) -> None:
        """Return freed memory to the system. MLX and malloc would keep it for reuse."""
        mx.clear_cache()
        host.trim_heap()

    def free_cycles(self, expected: int) -> None:
        """Run the garbage collector if MLX holds more than is expected. It pauses every thread."""
        if self.held > expected:
            gc.collect()

    @property
    def held(self) -> int:
        """The bytes of MLX's arrays."""
        return mx.get_active_memory()

    @contextmanager
    def watching_memory(self, sync_threshold: int) -> Iterator[Callable[[], int]]:
        """Yield a function that returns the most by which memory has risen since.

        On CUDA the host waits for the card once the rise is `sync_threshold`, or it would run a whole model ahead.
        """
        self._peak = self.peak
        mx.reset_peak_memory()
        before, limit = mx.get_active_memory(), mx.get_memory_limit()
        mx.set_memory_limit(min(limit, before + sync_threshold) if self.kind == "cuda" else limit)
        try:
            yield lambda: mx.get_peak_memory() - before
        finally:
            mx.set_memory_limit(limit)

    @property
    def peak(self) -> int:
        """The most that MLX has held."""
        return max(self._peak, mx.get_peak_memory())

    def _read_memory(self) -> Reading:
        """Read the memory's state. A reading that fails leaves the last one in force."""
        with suppress(RuntimeError):
            self._reading = self._take_reading(self._reading)
        return self._reading

    def _take_reading(self, last: Reading | None) -> Reading:
        info = mx.device_info()
        if self.kind == "cuda":
            total, ours = int(info["total_memory"]), mx.get_active_memory() + mx.get_cache_memory()
            return Reading(total, int(info["free_memory"]), ours, limit=total - GB)
        reading = host.read_memory(last)
        if self.kind == "metal":
            return dataclasses.replace(reading, limit=int(info["max_recommended_working_set_size"]))
        return reading


def limit_run_ahead(result: mx.array) -> None:
    """Keep the host from running ahead of `result`, on a device where MLX would let it.

    On an H100, MLX lets the host get a thousand kernels ahead of the card, which is a whole step.
    """
    if mx.cuda.is_available():
        mx.eval(result)

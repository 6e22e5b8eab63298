"""Allocates the arrays that other threads read cache files directly into, which saves a copy."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx
import numpy as np

# From cuda.h.
_DEVICE, _HOST = 1, 2
_PREFER, _UNPREFER, _MAP, _UNMAP = 3, 4, 5, 6


class _Location(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("id", ctypes.c_int))


@contextmanager
def read_buffers(count: int, num_bytes: int) -> Iterator[list[mx.array]]:
    """Yield `count` evaluated byte arrays that the host can write to."""
    buffers = [mx.zeros(max(1, num_bytes), mx.uint8) for _ in range(count)]
    mx.eval(buffers)
    if buffers and mx.cuda.is_available():
        with _kept_on_host(buffers):
            yield buffers
    else:
        yield buffers


@contextmanager
def _kept_on_host(buffers: list[mx.array]) -> Iterator[None]:
    """Keep the buffers in host memory. CUDA would move each page to the GPU and back for every file.

    That would halve the speed of a restore. These calls are only hints, so their errors are ignored.
    """
    driver, card = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if not hasattr(driver, "cuMemAdvise_v2") or driver.cuCtxGetDevice(ctypes.byref(card)):
        yield
        return
    host, device = _Location(_HOST, 0), _Location(_DEVICE, card.value)
    views = [np.asarray(buffer) for buffer in buffers]
    spans = [(ctypes.c_uint64(view.ctypes.data), ctypes.c_size_t(view.size)) for view in views]
    for span in spans:
        driver.cuMemAdvise_v2(*span, _PREFER, host)
        driver.cuMemAdvise_v2(*span, _MAP, device)
    try:
        yield
    finally:
        # MLX's pool will reuse this memory for other arrays, which must be on the GPU.
        for span in spans:
            driver.cuMemAdvise_v2(*span, _UNPREFER, host)
            driver.cuMemAdvise_v2(*span, _UNMAP, device)
            driver.cuMemPrefetchAsync_v2(*span, device, 0, None)

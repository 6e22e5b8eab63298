"""Moves an array's bytes between the card and the host, on the thread that needs them, while the card runs its steps.

MLX would move the array to managed memory instead, which stops all other work on the card.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from omlx.core.devices.cuda import kernels
from omlx.core.units import MB

# Passes some data through a buffer, and calls a function with the offset of each piece.
Read = Callable[[NDArray[np.uint8], Callable[[int], object]], object]

# From cuda.h.
_NON_BLOCKING = 1
_STAGING_BYTES = 8 * MB


class _Transfer:
    """A contiguous array that is being computed. Any thread may call it, which first waits for the array.

    The array's address is at `index` of `addresses`.
    """

    def __init__(self, array: mx.array, addresses: mx.array, index: int) -> None:
        self.nbytes = array.nbytes
        self._array, self._addresses, self._index = array, addresses, index

    @property
    def address(self) -> int:
        return int(np.array(self._addresses)[self._index])


class Download(_Transfer):
    def __call__(self) -> NDArray[np.uint8]:
        """Return the array's bytes."""
        address, data = self.address, np.empty(self.nbytes, np.uint8)
        with _borrowed_channel() as channel:
            for start in range(0, self.nbytes, len(channel.staging)):
                piece = data[start : start + len(channel.staging)]
                channel.copy(channel.staging.ctypes.data, address + start, len(piece))
                piece[:] = channel.staging[: len(piece)]
        return data


def downloads(arrays: list[mx.array]) -> list[Download]:
    """Start to compute some contiguous arrays, with one launch for all their addresses."""
    # MLX launches no kernel on an empty input.
    addresses = kernels.addresses([array if array.size else mx.zeros(1) for array in arrays])
    mx.async_eval(addresses)
    return [Download(array, addresses, index) for index, array in enumerate(arrays)]


class Upload(_Transfer):
    def __init__(self, array: mx.array) -> None:
        super().__init__(array, kernels.addresses([array]), 0)
        mx.async_eval(self._addresses)

    def __call__(self, read: Read) -> None:
        """Overwrite the array from its start with as much of the data as it holds. No step may be reading it."""
        address = self.address
        with _borrowed_channel() as channel:

            def send(start: int) -> None:
                if (size := min(len(channel.staging), self.nbytes - start)) > 0:
                    channel.copy(address + start, channel.staging.ctypes.data, size)

            read(channel.staging, send)


class _Channel:
    """A stream that waits for no other, and pinned memory, which the card reads and writes by itself."""

    def __init__(self) -> None:
        self._context, self._stream, pinned = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.POINTER(ctypes.c_uint8)()
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), 0)
        _call("cuCtxSetCurrent", self._context)
        _call("cuStreamCreate", ctypes.byref(self._stream), _NON_BLOCKING)
        _call("cuMemHostAlloc", ctypes.byref(pinned), ctypes.c_size_t(_STAGING_BYTES), 0)
        self.staging: NDArray[np.uint8] = np.ctypeslib.as_array(pinned, (_STAGING_BYTES,))

    def copy(self, target: int, source: int, num_bytes: int) -> None:
        _call("cuCtxSetCurrent", self._context)
        _call("cuMemcpyAsync", *map(ctypes.c_uint64, (target, source, num_bytes)), self._stream)
        _call("cuStreamSynchronize", self._stream)


_spare_channels: list[_Channel] = []


def open_channels(count: int) -> None:
    """Be ready for this many transfers at once. Pinning memory or compiling later would hold up the steps."""
    mx.eval(kernels.addresses([mx.zeros(1)]))
    _spare_channels.extend(_Channel() for _ in range(count - len(_spare_channels)))


@contextlib.contextmanager
def _borrowed_channel() -> Iterator[_Channel]:
    try:
        channel = _spare_channels.pop()
    except IndexError:
        channel = _Channel()
    try:
        yield channel
    finally:
        _spare_channels.append(channel)


def _call(name: str, *arguments: object) -> None:
    if error := ctypes.CDLL("libcuda.so.1")[name](*arguments):
        raise OSError(f"the CUDA driver's {name} failed with error {error}")

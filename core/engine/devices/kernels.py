"""The C layers in csrc/, as lazy MLX operations on float32.

MLX has no custom kernels on the CPU, but it calls our `cblas_sgemm`. So a layer is asked for as an outer product of the
result's shape. Its column is a view of the input's first elements, which gives C the whole input. Its row is a
request: a key, an operation, that operation's arguments, and perhaps a second input.
"""

import math
import struct
from enum import IntEnum
from functools import cache, lru_cache

import mlx.core as mx
import numpy as np
from mlx import nn

from omlx.core.engine.devices import blas

# These three follow csrc/layers.c and csrc/kernels.h.
Operation = IntEnum("Operation", "LINEAR EXPERTS RMS_NORM ROPE SWIGLU SOFTMAX", start=0)
_FORMATS = {mx.float32: 0, mx.bfloat16: 1, mx.float16: 2, "affine": 3, "mxfp4": 4}
_REQUEST_FLOATS = 32


@cache
def available() -> bool:
    """Whether MLX's products reach the kernels, which they do not if it was imported before `blas.load`."""
    if mx.default_device() != mx.cpu or not blas.load():
        return False
    return bool(mx.array_equal(softmax(mx.zeros((1, 1, 1, 2)), 1.0, 1, None).flatten(), mx.array([0.5, 0.5])))


class Matrix:
    """The weights of a linear, embedding or expert layer, read where they lie and as they are stored."""

    def __init__(self, layer: nn.Module) -> None:
        names = [name for name in ("weight", "scales", "biases") if layer.get(name) is not None]
        self._arrays = [mx.contiguous(layer[name]) for name in names]
        layer.update(dict(zip(names, self._arrays, strict=True)))
        weight = layer.weight
        if "scales" in layer:
            storage = _FORMATS[layer.mode], layer.bits, layer.group_size, _FORMATS.get(layer.scales.dtype, 0)
        else:
            storage = _FORMATS[weight.dtype], 8 * weight.itemsize, 0, 0
        self._width, row_bytes = weight.shape[-2], weight.shape[-1] * weight.itemsize
        self._depth = 8 * row_bytes // storage[1]
        addresses = [*map(_address, self._arrays), 0, 0][:3]
        self._arguments = self._depth, math.prod(weight.shape[:-2]), *addresses, row_bytes, *storage
        self._request = _request(Operation.LINEAR, self._arguments, self._width)

    @staticmethod
    def can_read(layer: nn.Module) -> bool:
        *_, width, depth = layer.weight.shape
        if "scales" not in layer:
            # Tiny layers gain nothing, and some models assign to their weights on every call.
            return width > 1 and depth >= 32 and layer.weight.dtype in _FORMATS
        if layer.mode == "affine":
            return width > 1 and layer.bits in (2, 3, 4, 5, 6, 8) and layer.group_size in (32, 64, 128)
        return bool(width > 1 and layer.mode == "mxfp4")

    def apply(self, x: mx.array, experts: mx.array | None = None) -> mx.array:
        """`x @ weight.T`. For a stack of matrices, `experts` names one for each row of `x`."""
        _check_inputs(x, self._depth)
        request = self._request
        if experts is not None:
            request = _request_with(Operation.EXPERTS, self._arguments, self._width, experts.astype(mx.uint32))
        return _holding(_call(request, x), self._arrays)


def rms_norm(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    """`weight` must be contiguous float32."""
    _check_inputs(x, weight.size)
    request = _request(Operation.RMS_NORM, (_address(weight), float(eps)), weight.size)
    return _holding(_call(request, x), [weight])


def rope(x: mx.array, frequencies: mx.array, interleaved: bool, scale: float, offset: int | mx.array) -> mx.array:
    """Rotate `x`, of [batch, heads, length, dims]. `frequencies` must be contiguous float32, one for each pair."""
    batch, heads, length, width = x.shape
    arguments = _address(frequencies), frequencies.size, interleaved, heads, length, float(scale)
    offsets = mx.full((batch,), offset, mx.int32)
    return _holding(_call(_request_with(Operation.ROPE, arguments, width, offsets), x), [frequencies])


def swiglu(gate: mx.array, up: mx.array) -> mx.array:
    """`silu(gate) * up`, for arrays of one shape."""
    return _call(_request_with(Operation.SWIGLU, (), gate.shape[-1], up.astype(mx.float32)), gate)


def softmax(scores: mx.array, scale: float, length: int, mask: mx.array | str | None) -> mx.array:
    """Attention's weights, from scores of [batch, kv heads, heads in a group * length, keys].

    `mask` is None, "causal", or booleans that broadcast to [batch, 1, length, keys].
    """
    batch, heads, rows, width = scores.shape
    if not isinstance(mask, mx.array):
        return _call(_request(Operation.SOFTMAX, (float(scale), length, mask == "causal", 0), width), scores)
    flags = mx.broadcast_to(mask, (batch, 1, length, width)).flatten()
    flags = mx.pad(flags, (0, -flags.size % 4))
    return _call(_request_with(Operation.SOFTMAX, (float(scale), length, False, heads * rows), width, flags), scores)


def _check_inputs(x: mx.array, expected: int) -> None:
    if x.shape[-1] != expected:
        raise ValueError(f"A layer with {expected} inputs was given an array of shape {x.shape}.")


def _call(request: mx.array, x: mx.array) -> mx.array:
    rows = mx.as_strided(x.astype(mx.float32), (x.size // x.shape[-1], 1), (1, 1))
    return (rows @ request).reshape(*x.shape[:-1], request.size)


def _request(operation: Operation, arguments: tuple[float, ...], width: int) -> mx.array:
    return _row(_header(operation, arguments, max(width, _REQUEST_FLOATS)), width)


def _request_with(operation: Operation, arguments: tuple[float, ...], width: int, operand: mx.array) -> mx.array:
    parts = [_header(operation, arguments, _REQUEST_FLOATS), operand.flatten().view(mx.float32)]
    if (padding := width - _REQUEST_FLOATS - parts[1].size) > 0:
        parts.append(mx.zeros(padding))
    return _row(mx.concatenate(parts), width)


def _row(request: mx.array, width: int) -> mx.array:
    return mx.as_strided(request, (1, width), (width, 1))


@lru_cache(maxsize=256)
def _header(operation: Operation, arguments: tuple[float, ...], size: int) -> mx.array:
    layout = "qq" + "".join("d" if isinstance(argument, float) else "q" for argument in arguments)
    header = np.zeros(size, np.float32)
    struct.pack_into(layout, header.data, 0, blas.KEY, operation, *arguments)
    return mx.array(header)


def _address(array: mx.array) -> int:
    mx.eval(array)
    return int(np.frombuffer(memoryview(array), np.uint8).ctypes.data)


def _holding(result: mx.array, arrays: list[mx.array]) -> mx.array:
    """Keep `arrays` alive until `result` is computed: MLX cannot see that a request points into them."""
    return mx.depends(result, arrays)

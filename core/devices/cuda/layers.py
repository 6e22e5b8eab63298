"""Replacements for the modules that are slow on CUDA."""

# mlx.nn.Module has few annotations.
# mypy: disable-error-code="no-any-return"

import functools
import math

import mlx.core as mx
from mlx import nn
from mlx_lm.models import qwen3_5, switch_layers

from omlx.core.devices import decoder, families
from omlx.core.devices.cuda import kernels
from omlx.core.devices.cuda.launcher import CudaLauncher
from omlx.core.devices.modules import ReplacementModule, swap
from omlx.core.devices.program import shape_of
from omlx.core.devices.recurrent import GatedDeltaNet

# Beyond this many rows, unpacking a matrix for cuBLAS is faster than our product, and three times as fast as MLX's.
MAX_PACKED_ROWS = 128
# A larger matrix, such as an output head, would take too much memory.
_MAX_UNPACKED = 2**28
# With fewer pairs of a token and an expert, hardly any two have the same expert.
_MIN_SORTED = 64
# MLX frees an unpacked matrix only after it has launched about this many layers' kernels more.
_NUM_UNPACKED_LAYERS = 6


class _Quantized(ReplacementModule):
    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        self._dtypes = [dtype for dtype in kernels.TYPES if kernels.can_multiply(self, dtype)]
        num_outputs, size = shape_of(self)[0], math.prod(shape_of(self))
        can_unpack = self._dtypes and self.mode == "affine" and num_outputs > MAX_PACKED_ROWS and size <= _MAX_UNPACKED
        self.unpacked_bytes = 2 * size if can_unpack else 0

    def multiply(self, x: mx.array) -> mx.array:
        if x.dtype in self._dtypes:
            # MLX's product would first take a minute to compile, for each size of tile.
            is_long = self.unpacked_bytes and x.size // x.shape[-1] > MAX_PACKED_ROWS
            return x @ kernels.unpack(self, x).T if is_long else kernels.multiply(x, self)
        if x.ndim > 2 and x.shape[0] > 1:
            # MLX would read the weights once for each row of the batch.
            return self.multiply(x.flatten(0, -2)).reshape(*x.shape[:-1], -1)
        matrix = (self["weight"], self["scales"], self.get("biases"))
        return mx.quantized_matmul(x, *matrix, True, self.group_size, self.bits, self.mode)


class QuantizedLinear(_Quantized):
    def __call__(self, x: mx.array) -> mx.array:
        return self.multiply(x) + self["bias"] if "bias" in self else self.multiply(x)


class QuantizedEmbedding(_Quantized):
    __call__ = nn.QuantizedEmbedding.__call__
    as_linear = _Quantized.multiply


class Experts(ReplacementModule):
    """A mixture's MLPs, gated or not. The kernel finds each token's rows itself, which MLX would gather slowly."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        self._original = type(original).__call__
        self._names = ("fc1", "fc2") if "fc1" in self else ("up_proj", "gate_proj", "down_proj")

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        *first, last = matrices = [self[name] for name in self._names]
        is_quantized = all(type(each) is switch_layers.QuantizedSwitchLinear for each in matrices)
        is_paired = indices.shape[:-1] == x.shape[:-1]
        if not (is_quantized and is_paired and all(kernels.can_multiply(each, x.dtype) for each in matrices)):
            return self._original(self, x, indices)
        order = mx.argsort(indices.flatten()) if indices.size >= _MIN_SORTED else None
        inner = self.activation(*(kernels.multiply_experts(x, each, indices, order) for each in first))
        return kernels.multiply_experts(inner.astype(x.dtype), last, indices, order)


class CudaGatedDeltaNet(GatedDeltaNet):
    """mlx-lm has a kernel for Metal only, and elsewhere launches a dozen for each token."""

    def recur(self, *inputs: mx.array) -> tuple[mx.array, mx.array]:
        output, state = kernels.delta_rule(*(each.astype(mx.float32) for each in inputs))
        return output.astype(inputs[0].dtype), state

    def gate(self, output: mx.array, gates: mx.array) -> mx.array:
        return self.norm(output, gates.reshape(output.shape)).flatten(2)

    def blend(self, taps: list[mx.array], weights: list[mx.array]) -> mx.array:
        return _blend(taps, weights)


@functools.partial(mx.compile, shapeless=True)
def _blend(taps: list[mx.array], weights: list[mx.array]) -> mx.array:
    mixed = functools.reduce(mx.add, (tap.astype(mx.float32) * w for tap, w in zip(taps, weights, strict=True)))
    return (mixed * mx.sigmoid(mixed)).astype(taps[0].dtype)


_REPLACEMENTS: dict[type, type[ReplacementModule]] = {
    nn.QuantizedLinear: QuantizedLinear,
    nn.QuantizedEmbedding: QuantizedEmbedding,
    switch_layers.SwitchGLU: Experts,
    switch_layers.SwitchMLP: Experts,
    qwen3_5.GatedDeltaNet: CudaGatedDeltaNet,
}


def tune(model: nn.Module) -> None:
    """Fit a lazily loaded model to CUDA. Its weights must not be replaced afterwards."""
    if kernels.takes(mx.bfloat16) and any(type(module) in families.DECODERS for module in model.modules()):
        # A program multiplies activations before it normalises them, which could overflow float16.
        model.set_dtype(mx.bfloat16, lambda dtype: dtype == mx.float16)
    decoder.install(model, CudaLauncher)
    swap(model, lambda module: _REPLACEMENTS[type(module)](module) if type(module) in _REPLACEMENTS else module)


def unpacking_scratch(model: nn.Module, layers_in_flight: int) -> int:
    """Return the bytes of the unpacked matrices that a long chunk holds at one time."""
    layers = getattr(model, "layers", [model])[: min(layers_in_flight, _NUM_UNPACKED_LAYERS)]
    return sum(getattr(each, "unpacked_bytes", 0) for layer in layers if layer for each in layer.modules())

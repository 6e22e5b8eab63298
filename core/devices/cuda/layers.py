"""Replacements for the modules that are slow on CUDA."""

# mlx.nn.Module has few annotations.
# mypy: disable-error-code="no-any-return"

import functools

import mlx.core as mx
from mlx import nn
from mlx_lm.models import qwen3_5, switch_layers

from omlx.core.devices import decoder
from omlx.core.devices.cuda import kernels
from omlx.core.devices.cuda.launcher import CudaLauncher
from omlx.core.devices.modules import ReplacementModule, swap
from omlx.core.devices.recurrent import GatedDeltaNet

# MLX's own product is faster once both the input and the matrix have more rows than this.
_MAX_ROWS = 128


class _Quantized(ReplacementModule):
    def __init__(self, original: nn.Module) -> None:
        super().__init__(original)
        self._has_kernel = self.mode == "affine" and kernels.takes(self.scales.dtype)

    def multiply(self, x: mx.array) -> mx.array:
        is_small = min(x.size // x.shape[-1], len(self["weight"])) <= _MAX_ROWS
        if self._has_kernel and is_small and x.dtype == self["scales"].dtype:
            return kernels.multiply(x, self)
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


class QuantizedSwitchLinear(_Quantized):
    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        if not (self._has_kernel and x.dtype == self["scales"].dtype):
            return switch_layers.QuantizedSwitchLinear.__call__(self, x, indices, sorted_indices)
        x, experts = mx.broadcast_arrays(x, indices[..., None, None])
        y = kernels.multiply_experts(x, self, experts[..., 0], sorted_indices)
        return y + self["bias"][indices][..., None, :] if "bias" in self else y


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
    switch_layers.QuantizedSwitchLinear: QuantizedSwitchLinear,
    qwen3_5.GatedDeltaNet: CudaGatedDeltaNet,
}


def tune(model: nn.Module) -> None:
    """Fit a lazily loaded model to CUDA. Its weights must not be replaced afterwards."""
    decoder.install(model, CudaLauncher)
    swap(model, lambda module: _REPLACEMENTS[type(module)](module) if type(module) in _REPLACEMENTS else module)

"""Ways around what MLX's CUDA build runs slowly."""

# mlx.nn.Module has few annotations.
# mypy: disable-error-code="no-any-return"

import functools
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models import llama, qwen2, qwen3, qwen3_5
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.cache import KVCache

from omlx.core.engine.devices import cuda_delta, layers

# The quantised product reads the weights once for each row, unless it is given at least this many in one matrix.
_TILE_ROWS = 8
# cuDNN plans for about 40 ms for each new pair of lengths, which is longer than attention takes for so few queries.
MAX_UNFUSED_QUERIES = 32
# cuBLAS is twice as fast on aligned lengths.
_ALIGNMENT = 64


class QuantizedLinear(layers.StandIn):
    def __call__(self, x: mx.array) -> mx.array:
        multiply: Any = nn.QuantizedLinear.__call__
        shape, num_rows = x.shape, x.size // x.shape[-1]
        if num_rows < _TILE_ROWS // 2 or (num_rows >= _TILE_ROWS and shape[0] == 1):
            return multiply(self, x)
        rows = x.reshape(num_rows, -1)
        if num_rows >= _TILE_ROWS:
            return multiply(self, rows).reshape(*shape[:-1], -1)
        return multiply(self, rows[_padding(num_rows)])[:num_rows].reshape(*shape[:-1], -1)


class Attention(layers.Attention):
    def mix(self, queries: mx.array, keys: Any, values: Any, mask: mx.array | str | None, cache: Any) -> mx.array:
        batch, num_heads, length, dims = queries.shape
        if not (isinstance(mask, str) and length <= MAX_UNFUSED_QUERIES and type(cache) is KVCache):
            return scaled_dot_product_attention(queries, keys, values, cache, self.scale, mask)
        hidden = _hidden(length, keys.shape[2], cache.keys.shape[2])
        keys, values = (array[:, :, : hidden.shape[1]] for array in (cache.keys, cache.values))
        scores = (queries * self.scale).reshape(batch, keys.shape[1], -1, dims) @ keys.swapaxes(2, 3)
        masked = mx.where(hidden, -mx.inf, scores.reshape(batch, num_heads, length, -1))
        return (mx.softmax(masked, axis=-1, precise=True).reshape(scores.shape) @ values).reshape(queries.shape)


class GatedDeltaNet(layers.GatedDeltaNet):
    """mlx-lm has a kernel for Metal only, and elsewhere launches a dozen for each token."""

    def recur(self, *inputs: mx.array) -> tuple[mx.array, mx.array]:
        output, state = cuda_delta.delta_rule(*(each.astype(mx.float32) for each in inputs))
        return output.astype(inputs[0].dtype), state

    def gate(self, output: mx.array, gates: mx.array) -> mx.array:
        return self.norm(output, gates.reshape(output.shape)).flatten(2)

    def blend(self, taps: list[mx.array], weights: list[mx.array]) -> mx.array:
        return _blend(taps, weights)


@functools.partial(mx.compile, shapeless=True)
def _blend(taps: list[mx.array], weights: list[mx.array]) -> mx.array:
    mixed = functools.reduce(mx.add, (tap.astype(mx.float32) * w for tap, w in zip(taps, weights, strict=True)))
    return (mixed * mx.sigmoid(mixed)).astype(taps[0].dtype)


_STAND_INS: dict[type, type[layers.StandIn]] = {
    nn.QuantizedLinear: QuantizedLinear,
    **dict.fromkeys((llama.Attention, qwen2.Attention, qwen3.Attention), Attention),
    qwen3_5.GatedDeltaNet: GatedDeltaNet,
}


def tune(model: nn.Module) -> None:
    layers.swap(model, lambda module: _STAND_INS[type(module)](module) if type(module) in _STAND_INS else module)


def await_step(result: mx.array) -> None:
    """Call between building a step and evaluating it, with a result of the step before on the same KV.

    MLX writes KV in place only if no unfinished step reads it, and otherwise copies it. On an H100 it lets the host get
    a thousand kernels ahead, which is a whole step. Without CUDA this does nothing.
    """
    if mx.cuda.is_available():
        mx.eval(result)


@functools.cache
def _padding(num_rows: int) -> mx.array:
    """Indices that repeat the last row up to a tile: one kernel, where padding takes two."""
    return mx.array([min(row, num_rows - 1) for row in range(_TILE_ROWS)], mx.int32)


@functools.lru_cache(maxsize=1)
def _hidden(num_queries: int, num_keys: int, capacity: int) -> mx.array:
    """The causal mask, inverted, over the keys and the unused slots that align them. Every layer shares it."""
    aligned = min(capacity, -(-num_keys // _ALIGNMENT) * _ALIGNMENT)
    return mx.arange(aligned) > mx.arange(num_keys - num_queries, num_keys)[:, None]

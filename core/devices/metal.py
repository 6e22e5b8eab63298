"""Attention on Metal. MLX has a fused kernel for heads of 256, but chooses it only for some chunks."""

from contextlib import suppress
from typing import Any

import mlx.core as mx

from omlx.core.devices.attention import RaggedCache

# Up to this many queries go to MLX's vector kernel, which has narrow limits, and else write their scores out.
MAX_VECTOR_QUERIES = 8


class MetalCache(RaggedCache):
    """Forces the fused kernel when the step asks for it. That can be slower, so it is for chunks that would not fit."""

    def attend_row(
        self, queries: mx.array, keys: Any, values: Any, row: Any, scale: float, mask: Any, sinks: mx.array | None
    ) -> mx.array:
        if self.packing.force_fused and queries.shape[2] > MAX_VECTOR_QUERIES:
            return fused_attention(queries, keys, values, scale, mask)
        return super().attend_row(queries, keys, values, row, scale, mask, sinks)


def fused_attention(queries: mx.array, keys: mx.array, values: mx.array, scale: float, mask: Any) -> mx.array:
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask, force_fused=True)


def has_fused_kernel(head_size: int, dtype: mx.Dtype) -> bool:
    """Ask MLX, which raises while the graph is built if it has no such kernel. Nothing is run."""
    heads = mx.zeros((1, 1, MAX_VECTOR_QUERIES + 1, head_size), dtype)
    with suppress(ValueError):
        fused_attention(heads, heads, heads, 1, "causal")
        return True
    return False

"""Ragged attention on the CPU."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from omlx.core.devices.attention import PrefixedCache, RaggedCache, RaggedMask, parts_of, spans_of, tail_of
from omlx.core.devices.cpu import kernels


class CpuCache(RaggedCache):
    """Decodes a whole batch with one kernel, which finds each sequence's buffers by address and writes them in place.

    Slicing and updating each row in MLX would take more operations than the rest of the model.
    """

    def __init__(self, rows: list[Any]) -> None:
        super().__init__(rows)
        self._is_full_attention = all(type(row) in (KVCache, PrefixedCache) for row in rows)
        self._buffers: kernels.Buffers | None = None

    def write(self, keys: mx.array, values: mx.array) -> Callable[..., mx.array]:
        packing = self.packing
        # MLX does not know of the kernel's write, and would skip it if only the KV were evaluated.
        if not (self._is_full_attention and packing.is_evaluated and keys.dtype == values.dtype == mx.float32):
            self._buffers = None
            return super().write(keys, values)
        for row, length in zip(self.rows, packing.lengths, strict=True):
            tail_of(row).offset += length
        spans = spans_of(list(map(parts_of, self.rows)), packing)
        buffers = self._buffers = self._buffers or kernels.Buffers([span.part for span in spans])

        def attend_in_place(queries: mx.array, scale: float, mask: RaggedMask, sinks: mx.array | None) -> mx.array:
            q, k, v = map(packing.by_token, (queries, keys, values))
            output = kernels.attend(q, k, v, buffers, spans, packing.positions, scale, mask.window_size, sinks)
            return packing.by_head(output, queries.shape[1])

        return attend_in_place

    def attend_row(
        self, queries: mx.array, keys: Any, values: Any, row: Any, scale: float, mask: Any, sinks: mx.array | None
    ) -> mx.array:
        first = keys if isinstance(keys, mx.array) else keys[0]
        if sinks is not None or first.shape[2] < 2 or queries.dtype != mx.float32:
            return super().attend_row(queries, keys, values, row, scale, mask, sinks)
        if not isinstance(keys, mx.array):
            keys, values = (kernels.unpack(packed, row.group_size, row.bits) for packed in (keys, values))
        _, num_heads, length, dims = queries.shape
        # The heads of a group become rows of one product, which reads their keys once.
        scores = queries.reshape(1, keys.shape[1], -1, dims) @ keys.swapaxes(2, 3)
        mixed: mx.array = kernels.softmax(scores, scale, length, mask) @ values
        return mixed.reshape(1, num_heads, length, -1)

"""Ragged attention on CUDA."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from omlx.core.devices.attention import Packing, Part, PrefixedCache, parts_of
from omlx.core.devices.cuda import kernels
from omlx.core.devices.spans import InPlaceCache, SpanTable

# Up to either limit, our kernel is done sooner than cuDNN has planned for a new pair of lengths.
_MAX_QUERIES = 32
_MAX_SCORES = 2**22


class CudaCache(InPlaceCache):
    def __init__(self, rows: list[Any]) -> None:
        super().__init__(rows)
        self._num_parts = sum(1 + len(getattr(row, "prefix", ())) for row in rows)

    def suits_kernel(self, keys: mx.array, values: mx.array) -> bool:
        length, context = max(self.packing.lengths), self.packing.positions[-1] + 1
        return self._num_parts <= kernels.SPAN_COUNTS[-1] and _suits_kernel(keys, values, length, context)

    def bind_kernel(self, buffers: list[mx.array]) -> Callable[..., mx.array]:
        return functools.partial(kernels.attend, buffers)

    def attend_row(
        self, queries: mx.array, keys: Any, values: Any, row: Any, scale: float, mask: Any, sinks: mx.array | None
    ) -> mx.array:
        _, num_heads, length, _ = queries.shape
        if not (isinstance(keys, mx.array) and _suits_kernel(keys, values, length, keys.shape[2])):
            return super().attend_row(queries, keys, values, row, scale, mask, sinks)
        # A slice of a buffer would be copied.
        rows = [parts_of(row) if type(row) in (KVCache, PrefixedCache) else [Part(keys, values, keys.shape[2])]]
        packing = Packing([keys.shape[2] - length], [length])
        table, flat = SpanTable(rows, packing, writes=False), packing.by_token(queries)
        allowed = mask if isinstance(mask, mx.array) else None
        output = kernels.attend(table.buffers(rows), flat, flat, flat, table, scale, None, sinks, allowed)
        return packing.by_head(output, num_heads)


def _suits_kernel(keys: mx.array, values: mx.array, length: int, context: int) -> bool:
    is_short = length <= _MAX_QUERIES or length * context <= _MAX_SCORES
    fits = keys.dtype == values.dtype and kernels.takes(keys.dtype)
    return is_short and fits and keys.shape[3] == values.shape[3] in (64, 128, 256)

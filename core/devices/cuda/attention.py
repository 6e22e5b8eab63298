"""Ragged attention on CUDA."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from omlx.core.devices.attention import PrefixedCache, RaggedCache
from omlx.core.devices.cuda import kernels

# Up to either limit, our kernel is done sooner than cuDNN has planned for a new pair of lengths.
_MAX_QUERIES = 32
_MAX_SCORES = 2**22


class CudaCache(RaggedCache):
    def attend_row(
        self, queries: mx.array, keys: Any, values: Any, row: Any, scale: float, mask: Any, sinks: mx.array | None
    ) -> mx.array:
        if sinks is not None or isinstance(row, PrefixedCache) or not _suits_kernel(queries, keys, values):
            return super().attend_row(queries, keys, values, row, scale, mask, sinks)
        # A slice of a buffer would be copied.
        buffers = (row.keys, row.values) if type(row) is KVCache else (keys, values)
        return kernels.attend(queries, *buffers, keys.shape[2], scale, mask if isinstance(mask, mx.array) else None)


def _suits_kernel(queries: mx.array, keys: Any, values: Any) -> bool:
    _, _, length, dims = queries.shape
    if not (isinstance(keys, mx.array) and keys.dtype == queries.dtype and kernels.takes(keys.dtype)):
        return False
    is_short = length <= _MAX_QUERIES or length * keys.shape[2] <= _MAX_SCORES
    return is_short and dims == values.shape[3] and dims in (64, 128, 256)

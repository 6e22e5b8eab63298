"""Copies KV between its buffers and the rows of a cache file, with one launch of csrc/rows.cu for all layers."""

import itertools
import math
from collections.abc import Sequence

import mlx.core as mx

from omlx.core.devices.cuda import kernels, nvrtc


class RowCopier:
    """Made for the heads, the width and the type of each buffer. Those are contiguous, and have the same capacity."""

    def __init__(self, columns: Sequence[tuple[int, int, mx.Dtype]]) -> None:
        self._unit = math.gcd(16, *(width * dtype.size for _, width, dtype in columns))
        shapes = [(heads, width * dtype.size // self._unit) for heads, width, dtype in columns]
        *offsets, self._row_units = itertools.accumulate(map(math.prod, shapes), initial=0)
        self._columns = kernels.on_card([n for shape, at in zip(shapes, offsets, strict=True) for n in (*shape, at)])
        # Only the thread that builds a graph may evaluate it, and a model is run by another than its loader.
        mx.eval(self._columns)
        self._kernel = nvrtc.compiled("rows", UNIT=self._unit)

    def gather(self, buffers: list[mx.array], first: int, num_tokens: int) -> mx.array:
        """Return the rows of the buffers' tokens from `first` on, as bytes."""
        return self._launch(buffers, None, first, num_tokens)

    def scatter(self, rows: mx.array, buffers: list[mx.array], first: int, num_tokens: int) -> None:
        """Write rows of bytes into the buffers, from their token `first` on."""
        mx.eval(self._launch(buffers, rows, first, num_tokens))

    def _launch(self, buffers: list[mx.array], rows: mx.array | None, first: int, num_tokens: int) -> mx.array:
        (output,) = kernels.launch(
            self._kernel,
            inputs=[kernels.addresses(buffers), self._columns, self._columns if rows is None else rows],
            shapes=[(num_tokens * self._row_units * self._unit if rows is None else 16,)],
            dtypes=[mx.uint8],
            scalars=[self._row_units, buffers[0].shape[2], first, int(rows is not None)],
            blocks=(num_tokens, len(buffers), 1),
            num_threads=128,
        )
        # MLX cannot see that the kernel uses the buffers, and might free them first.
        result: mx.array = mx.depends(output, buffers)
        return result

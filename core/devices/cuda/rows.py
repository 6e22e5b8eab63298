"""Copies KV between its buffers and the rows of a cache file, with one launch of csrc/rows.cu for all layers."""

import itertools
import math
from collections.abc import Sequence

import mlx.core as mx

from omlx.core.devices.cuda import kernels, nvrtc

_MAX_UNIT = 16


class RowCopier:
    """Made for the heads, the width and the type of each buffer. Those are contiguous, and have the same capacity."""

    def __init__(self, columns: Sequence[tuple[int, int, mx.Dtype]]) -> None:
        self._unit = math.gcd(_MAX_UNIT, *(width * dtype.size for _, width, dtype in columns))
        shapes = [(heads, width * dtype.size // self._unit) for heads, width, dtype in columns]
        *offsets, self._row_units = itertools.accumulate(map(math.prod, shapes), initial=0)
        self._columns = kernels.on_card([n for shape, at in zip(shapes, offsets, strict=True) for n in (*shape, at)])
        # Only the thread that builds a graph may evaluate it, and a model is run by another than its loader.
        mx.eval(self._columns)
        self._kernel = nvrtc.compiled("rows", UNIT=self._unit)

    def gather(self, buffers: list[mx.array], first: int, num_tokens: int) -> mx.array:
        """Return the rows of the buffers' tokens from `first` on, as bytes."""
        # The kernel reads no old rows then, so any array can stand in for them.
        return self._launch(buffers, first, num_tokens, self._columns, is_to_buffers=False)

    def scatter(self, rows: mx.array, buffers: list[mx.array], first: int, num_tokens: int) -> None:
        """Write rows of bytes into the buffers, from their token `first` on."""
        mx.eval(self._launch(buffers, first, num_tokens, rows, is_to_buffers=True))

    def _launch(
        self, buffers: list[mx.array], first: int, num_tokens: int, old_rows: mx.array, is_to_buffers: bool
    ) -> mx.array:
        # A launch needs an output, even one that it does not write.
        num_new_rows = 1 if is_to_buffers else num_tokens
        (new_rows,) = kernels.launch(
            self._kernel,
            inputs=[kernels.addresses(buffers), self._columns, old_rows],
            shapes=[(num_new_rows * self._row_units * self._unit,)],
            dtypes=[mx.uint8],
            scalars=[self._row_units, buffers[0].shape[2], first, int(is_to_buffers)],
            blocks=(num_tokens, len(buffers), 1),
        )
        # MLX cannot see that the kernel uses the buffers, and might free them first.
        result: mx.array = mx.depends(new_rows, buffers)
        return result

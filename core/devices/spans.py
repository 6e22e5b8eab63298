"""Ragged attention with one kernel for a whole batch, which works from a table of spans and writes KV in place.

Slicing and updating each row in MLX would take more operations than the rest of the model.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from omlx.core.devices.attention import Packing, Part, PrefixedCache, RaggedCache, RaggedMask, parts_of, tail_of


class Span(NamedTuple):
    """A stretch of KV, with the run of a step's tokens that attends to it. The kernels declare the same fields.

    `start` is the position of its first key, and `depth` counts the spans before it in its sequences. The last
    `num_new` of its keys are the step's own, and are yet to be written.
    """

    first_token: int
    num_tokens: int
    start: int
    length: int
    capacity: int
    depth: int
    num_new: int


class SpanTable:
    """The spans of a step, which are the same in every layer. Neighbours that share a prefix read it as one span.

    `numbers` has the fields of each span, and then each token's position.
    """

    def __init__(self, rows: Sequence[list[Part]], packing: Packing, writes: bool = True) -> None:
        self.spans: list[Span] = []
        self._places: list[tuple[int, int]] = []
        latest: dict[tuple[int, int], int] = {}
        for row, (parts, first, count) in enumerate(zip(rows, packing.bounds, packing.lengths, strict=False)):
            before, latest, start = latest, {}, 0
            for depth, part in enumerate(parts):
                key = id(part.keys), part.length
                latest[key] = index = before.get(key, len(self.spans))
                if key in before:
                    self.spans[index] = self.spans[index]._replace(num_tokens=self.spans[index].num_tokens + count)
                else:
                    num_new = count if writes and part is parts[-1] else 0
                    self.spans.append(Span(first, count, start, part.length, part.keys.shape[2], depth, num_new))
                    self._places.append((row, depth))
                start += part.length
        self.num_tokens, self.depth = len(packing.positions), max(map(len, rows))
        self.numbers = mx.array([*(number for span in self.spans for number in span), *packing.positions], mx.int32)

    def buffers(self, rows: Sequence[list[Part]]) -> list[mx.array]:
        """Return the keys and the values of each span in one layer."""
        return [array for row, depth in self._places for array in rows[row][depth][:2]]


class InPlaceCache(RaggedCache):
    """The base of a device's cache that has such a kernel."""

    def __init__(self, rows: list[Any]) -> None:
        super().__init__(rows)
        self._tails = [tail_of(row) for row in rows if type(row) in (KVCache, PrefixedCache)]
        # What a kernel has worked out from the buffers. It is dropped when MLX writes them, which may replace them.
        self.bound: dict[str, Any] = {}

    def has_buffers_of(self, dtype: mx.Dtype) -> bool:
        """Whether every row is a full-attention layer whose buffers have been reserved, in this type."""
        keys = self._tails[0].keys if len(self._tails) == len(self.rows) else None
        return keys is not None and keys.dtype == dtype

    @property
    def table(self) -> SpanTable:
        """The step's table. Call `advance` first."""
        table: SpanTable = self.packing.table or SpanTable(list(map(parts_of, self.rows)), self.packing)
        self.packing.table = table
        return table

    def advance(self) -> None:
        """Count the step's tokens as written."""
        for tail, length in zip(self._tails, self.packing.lengths, strict=True):
            tail.offset += length

    def buffers(self) -> list[mx.array]:
        return self.table.buffers(list(map(parts_of, self.rows)))

    def suits_kernel(self, keys: mx.array, values: mx.array) -> bool:
        """Whether the kernel takes the step that has these keys and values."""
        raise NotImplementedError

    def bind_kernel(self, buffers: list[mx.array]) -> Callable[..., mx.array]:
        """Return `attend(queries, keys, values, table, scale, window, sinks)` for this layer's buffers."""
        raise NotImplementedError

    def write(self, keys: mx.array, values: mx.array) -> Callable[..., mx.array]:
        packing = self.packing
        # MLX does not know of the kernel's write, and would skip it if only the KV were evaluated.
        if not (packing.is_evaluated and self.has_buffers_of(keys.dtype) and self.suits_kernel(keys, values)):
            self.bound.clear()
            return super().write(keys, values)
        self.advance()
        if "kernel" not in self.bound:
            self.bound["kernel"] = self.bind_kernel(self.buffers())
        table, kernel = self.table, self.bound["kernel"]

        def attend_in_place(queries: mx.array, scale: float, mask: RaggedMask, sinks: mx.array | None) -> mx.array:
            output = kernel(*map(packing.by_token, (queries, keys, values)), table, scale, mask.window_size, sinks)
            return packing.by_head(output, queries.shape[1])

        return attend_in_place

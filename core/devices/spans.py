"""Ragged attention with one kernel for a whole batch, which works from a table of spans and writes KV in place.

Slicing and updating each row in MLX would take more operations than the rest of the model.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from omlx.core.devices.attention import Packing, Part, PrefixedCache, RaggedCache, RaggedMask, parts_of, tail_of
from omlx.core.devices.windows import WindowCache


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

    `values` has the fields of each span, and then each token's position. Quantised KV has `bits` and a `group_size`.

    The positions are those for RoPE. Attention uses only their distance from a span's start, so a sequence's rotary
    shift moves its own span too. A shared span is moved by the lowest shift, which keeps it wholly in the past.
    """

    def __init__(self, rows: Sequence[list[Part]], packing: Packing, bits: int = 0, group_size: int = 0) -> None:
        self.bits, self.group_size = bits, group_size
        self.spans: list[Span] = []
        self._places: list[tuple[int, int]] = []
        latest: dict[tuple[int, int], int] = {}
        shifts = packing.shifts or [0] * len(rows)
        for row, (parts, first, count) in enumerate(zip(rows, packing.bounds, packing.lengths, strict=False)):
            # A sliding window does not start at the sequence's first token.
            before, latest, start = latest, {}, packing.starts[row] + count - sum(part.length for part in parts)
            for depth, part in enumerate(parts):
                key = id(part.keys), part.length
                latest[key] = index = before.get(key, len(self.spans))
                if key in before:
                    self.spans[index] = self.spans[index]._replace(num_tokens=self.spans[index].num_tokens + count)
                else:
                    num_new, shift = (count, shifts[row]) if part is parts[-1] else (0, min(shifts))
                    sizes = part.length, part.keys.shape[2]
                    self.spans.append(Span(first, count, start + shift, *sizes, depth, num_new))
                    self._places.append((row, depth))
                start += part.length
        self.num_tokens, self.depth = len(packing.positions), max(map(len, rows))
        self.values = [*(number for span in self.spans for number in span), *packing.rotary_positions]

    @functools.cached_property
    def numbers(self) -> mx.array:
        return mx.array(self.values, mx.int32)

    def buffers(self, planes: Sequence[Sequence[list[Part]]]) -> list[mx.array]:
        """Return the keys and the values of each span in one layer. If packed, their scales and their biases follow."""
        return [array for row, depth in self._places for rows in planes for array in rows[row][depth][:2]]


class InPlaceCache(RaggedCache):
    """The base of a device's cache that has such a kernel. `window` and `bits` are zero for a plain layer."""

    # The widths of quantised KV that the kernel reads and writes.
    kv_bits: tuple[int, ...] = ()

    def __init__(self, rows: list[Any]) -> None:
        super().__init__(rows)
        self.window, self.bits = getattr(rows[0], "max_size", 0), getattr(rows[0], "num_bits", 0)
        # A quantised layer has three planes of rows: the packed values, their scales and their biases.
        self._planes = list(zip(*(row.caches for row in rows), strict=True)) if self.bits else [tuple(rows)]
        is_known = type(self._planes[0][0]) in (KVCache, PrefixedCache, WindowCache)
        self._tails = [list(map(tail_of, plane)) for plane in self._planes if is_known]
        # What a kernel has worked out from the buffers. It is dropped when MLX writes them, which may replace them.
        self.bound: dict[str, Any] = {}

    @property
    def dtype(self) -> mx.Dtype | None:
        """The type of the KV, or of its scales. It is None unless the buffers are reserved, and of a known class."""
        keys = self._tails[-1][0].keys if self._tails else None
        return None if keys is None or not keys.size else keys.dtype

    @property
    def table(self) -> SpanTable:
        """The step's table. Call `advance` first."""
        tables: dict[int, SpanTable] = self.packing.tables
        if self.window not in tables:
            packed, scales = self._tails[0][0].keys, self._tails[-1][0].keys
            group_size = self.bits and 32 * packed.shape[3] // (self.bits * scales.shape[3])
            tables[self.window] = SpanTable(list(map(parts_of, self._planes[0])), self.packing, self.bits, group_size)
        return tables[self.window]

    def advance(self) -> None:
        """Count the step's tokens as written."""
        for tails in self._tails:
            for tail, length in zip(tails, self.packing.lengths, strict=True):
                tail.offset += length

    def buffers(self) -> list[mx.array]:
        return self.table.buffers([list(map(parts_of, plane)) for plane in self._planes])

    def suits_kernel(self, keys: mx.array, values: mx.array) -> bool:
        """Whether the kernel takes the step that has these keys and values."""
        raise NotImplementedError

    def bind_kernel(self, buffers: list[mx.array]) -> Callable[..., mx.array]:
        """Return `attend(queries, keys, values, table, scale, window, sinks)` for this layer's buffers."""
        raise NotImplementedError

    def write(self, keys: mx.array, values: mx.array) -> Callable[..., mx.array]:
        packing = self.packing
        is_known = self.bits in (0, *self.kv_bits) and self.dtype and not packing.is_two_way(self.window)
        if not (is_known and self.suits_kernel(keys, values)):
            self.bound.clear()
            return super().write(keys, values)
        self.advance()
        if "kernel" not in self.bound:
            self.bound["kernel"] = self.bind_kernel(self.buffers())
        table, kernel = self.table, self.bound["kernel"]
        attended: list[bool] = []

        def attend_in_place(queries: mx.array, scale: float, mask: RaggedMask, sinks: mx.array | None) -> mx.array:
            inputs, window = map(packing.by_token, (queries, keys, values)), mask.window_size or self.window
            output = kernel(*inputs, table, scale, window, sinks)
            # Later layers may share this KV, and attend to it again.
            if not (packing.is_evaluated or attended):
                self._written_by(output)
            attended.append(True)
            return packing.by_head(output, queries.shape[1])

        return attend_in_place

    def _written_by(self, output: mx.array) -> None:
        """Tell MLX of a kernel's write, which it would skip if only the KV were evaluated."""
        self.bound.clear()
        for tails in self._tails:
            for tail in tails:
                tail.keys, tail.values = mx.depends([tail.keys, tail.values], output)
        if self.packing.start_layer:
            self.packing.start_layer(self._tails[0][0])

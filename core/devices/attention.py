"""Ragged attention: one pass over the weights for several sequences, each of which keeps its own KV.

An mlx-lm attention layer gives its new keys and values to `cache.update_and_fetch`, and what comes back to
`scaled_dot_product_attention`. A `RaggedCache` takes the place of the first and `attend` of the second, so the
projections stay batched while attention runs for each sequence. This module is the portable form, which Metal runs.
"""

import functools
import itertools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import base
from mlx_lm.models.cache import KVCache

from omlx.core.devices.slices import Slices

# Beyond this many queries, copying a shared prefix next to its tail costs less than writing the scores out.
_MAX_SPLIT_QUERIES = 16


@dataclass(eq=False)
class Packing:
    """How one step's tokens lie in the model's input. Sequence i has `lengths[i]` tokens, from position `starts[i]`.

    A lone sequence has the shape [1, tokens]. Several have the shape [tokens, 1], with a position for each token, so
    that none is padded. `is_evaluated` promises that the model's output will be computed, and not only its KV.
    """

    starts: Sequence[int]
    lengths: Sequence[int]
    is_evaluated: bool = False
    force_fused: bool = False
    # What each sequence adds to a position for its RoPE, if any does. After an image, M-RoPE takes some away.
    shifts: Sequence[int] = ()
    # In a lone sequence, the runs of the step's tokens that see each other both ways, as an image's do in Gemma.
    two_way: Sequence[tuple[int, int]] = ()
    only_windows_are_two_way: bool = False
    # The first layer that uses a kernel leaves its SpanTable here, for the others that have the same window.
    tables: dict[int, Any] = field(default_factory=dict)
    # Called with a layer's cache once its kernel is in the graph, so that a GPU need not wait for the whole graph.
    start_layer: Callable[[Any], None] | None = None
    # If the step is sliced, a program that can pause does so when a slice's time is up.
    slices: Slices[Any] | None = None
    # A device sets this if it ran the whole step in one call, which wrote all KV in place.
    is_fused: bool = False

    @functools.cached_property
    def positions(self) -> list[int]:
        return [start + i for start, length in zip(self.starts, self.lengths, strict=True) for i in range(length)]

    @functools.cached_property
    def rotary_positions(self) -> list[int]:
        if not any(self.shifts):
            return self.positions
        rows = zip(self.starts, self.shifts, self.lengths, strict=True)
        return [start + shift + i for start, shift, length in rows for i in range(length)]

    @functools.cached_property
    def offset(self) -> int | mx.array:
        """The offset for RoPE."""
        return self.starts[0] + sum(self.shifts) if len(self.starts) == 1 else mx.array(self.rotary_positions)

    def is_two_way(self, window: int | None) -> bool:
        """Whether some tokens see later ones, in a layer with this sliding window."""
        return bool(self.two_way and (window or not self.only_windows_are_two_way))

    @functools.cached_property
    def bounds(self) -> list[int]:
        """Where each sequence's tokens begin, and where the last one's end."""
        return [0, *itertools.accumulate(self.lengths)]

    def split(self, x: mx.array) -> list[mx.array]:
        """Cut queries, keys or values into one array of [1, heads, length, dims] for each sequence."""
        if len(self.lengths) == 1:
            return [x]
        return [part if len(part) == 1 else part.swapaxes(0, 2) for part in mx.split(x, self.bounds[1:-1])]

    def join(self, parts: list[mx.array]) -> mx.array:
        """Undo `split`."""
        if len(parts) == 1:
            return parts[0]
        return mx.concatenate([part if part.shape[2] == 1 else part.swapaxes(0, 2) for part in parts])

    def by_token(self, x: mx.array) -> mx.array:
        """Reshape queries, keys or values to a row for each head of each token."""
        return (x if x.shape[2] == 1 else x.swapaxes(1, 2)).reshape(-1, x.shape[3])

    def by_head(self, rows: mx.array, num_heads: int) -> mx.array:
        """Undo `by_token`."""
        if len(self.lengths) == 1 and self.lengths[0] > 1:
            return rows.reshape(1, -1, num_heads, rows.shape[-1]).swapaxes(1, 2)
        return rows.reshape(-1, num_heads, 1, rows.shape[-1])


class Part(NamedTuple):
    """A stretch of one layer's KV: the first `length` positions of two buffers of [1, heads, capacity, dims]."""

    keys: mx.array
    values: mx.array
    length: int

    def used(self) -> tuple[mx.array, mx.array]:
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]


class PrefixedCache:
    """A full-attention layer that starts with KV which other sequences share. Only its `tail` is written."""

    def __init__(self, prefix: list[Part], tail: KVCache) -> None:
        self.prefix = prefix
        self.tail = tail

    @property
    def offset(self) -> int:
        return sum(part.length for part in parts_of(self))

    def make_mask(self, *args: Any, **kwargs: Any) -> Any:
        return KVCache.make_mask(self, *args, **kwargs)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        """The result is a lazy copy of the whole KV, which attention leaves unevaluated when it has few queries."""
        parts = [*(part.used() for part in self.prefix), self.tail.update_and_fetch(keys, values)]
        return tuple(mx.concatenate(list(side), axis=2) for side in zip(*parts, strict=True))


def tail_of(cache: KVCache | PrefixedCache) -> KVCache:
    return cache.tail if isinstance(cache, PrefixedCache) else cache


def parts_of(cache: KVCache | PrefixedCache) -> list[Part]:
    return [*getattr(cache, "prefix", ()), Part(*tail_of(cache).state)]


@dataclass(frozen=True)
class RaggedMask:
    """Each sequence's own mask, and the sliding window that they were made for."""

    rows: list[Any]
    window_size: int | None


@dataclass(frozen=True)
class RaggedKV:
    """Stands for a layer's keys, and for its values, between `update_and_fetch` and `attend`."""

    attend: Callable[[mx.array, float, RaggedMask, mx.array | None], mx.array]


class RaggedCache:
    """One attention layer's cache for a batch. `rows` are the sequences' own caches, and `packing` is the step's."""

    packing: Packing

    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows

    @staticmethod
    def takes_chunks(head_size: int, dtype: mx.Dtype) -> bool:
        """Whether a kernel attends to any chunk's KV where it lies, with no copy and no scores written out."""
        return False

    @property
    def offset(self) -> int | mx.array:
        return self.packing.offset

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> RaggedMask:
        if self.packing.is_two_way(window_size):
            causal = self.rows[0].make_mask(length, return_array=True, window_size=window_size)
            return RaggedMask([_looking_ahead(causal, self.packing.two_way) if length > 1 else causal], window_size)
        pairs = zip(self.rows, self.packing.lengths, strict=True)
        return RaggedMask(
            [row.make_mask(n, return_array=False, window_size=window_size) for row, n in pairs], window_size
        )

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[RaggedKV, RaggedKV]:
        kv = RaggedKV(self.write(keys, values))
        return kv, kv

    def write(self, keys: mx.array, values: mx.array) -> Callable[..., mx.array]:
        """Append the step's keys and values to each sequence, and return the function that attends to them all."""
        packing = self.packing
        new = zip(self.rows, packing.split(keys), packing.split(values), strict=True)
        fetched = [row.update_and_fetch(keys, values) for row, keys, values in new]

        def attend_rows(queries: mx.array, scale: float, mask: RaggedMask, sinks: mx.array | None) -> mx.array:
            rows = zip(packing.split(queries), fetched, self.rows, mask.rows, strict=True)
            return packing.join([self.attend_row(q, k, v, row, scale, own, sinks) for q, (k, v), row, own in rows])

        return attend_rows

    def attend_row(
        self, queries: mx.array, keys: Any, values: Any, row: Any, scale: float, mask: Any, sinks: mx.array | None
    ) -> mx.array:
        """Attention for one sequence, with the arguments of mlx-lm's `scaled_dot_product_attention`."""
        if isinstance(row, PrefixedCache) and queries.shape[2] <= _MAX_SPLIT_QUERIES:
            return attend_in_parts(queries, parts_of(row), scale, mask, sinks)
        output: mx.array = base.scaled_dot_product_attention(queries, keys, values, row, scale, mask, sinks)
        return output


def _looking_ahead(causal: mx.array, runs: Sequence[tuple[int, int]]) -> mx.array:
    """Return a step's mask in which the tokens of each run also see the later ones of that run."""
    length, num_keys = causal.shape
    queries, keys = mx.arange(length)[:, None], mx.arange(length - num_keys, length)
    for start, end in runs:
        causal = causal | ((start <= queries) & (queries < keys) & (keys < end))
    return causal


def attend_in_parts(queries: mx.array, parts: list[Part], scale: float, mask: Any, sinks: mx.array | None) -> mx.array:
    """Attend to KV that lies in several buffers. MLX's fused kernel takes only one, so these are plain products."""
    (_, num_heads, length, dims), num_kv_heads = queries.shape, parts[0].keys.shape[1]
    keys, values = zip(*(part.used() for part in parts), strict=True)
    # The heads of a group become rows of one product, which reads their keys once.
    grouped = queries.reshape(1, num_kv_heads, -1, dims)
    # Biases, such as Qwen2's, can add so much to all of a row's scores that 16 bits would lose their differences.
    # So the products take the newest key's score off while they are still in float32.
    level = (grouped * scale) @ keys[-1][:, :, -1:].swapaxes(2, 3)
    scores = mx.concatenate([mx.addmm(level, grouped, each.swapaxes(2, 3), scale, -1) for each in keys], axis=3)
    scores = scores.reshape(1, num_heads, length, -1)
    if mask is not None:
        allowed = mask if isinstance(mask, mx.array) else base.create_causal_mask(length, scores.shape[3] - length)
        scores = mx.where(allowed, scores, mx.finfo(scores.dtype).min)
    if sinks is not None:
        column = sinks.astype(scores.dtype)[:, None, None] - level.reshape(1, num_heads, length, 1)
        scores = mx.concatenate([scores, column], axis=3)
    weights = mx.softmax(scores, axis=3, precise=True).reshape(*grouped.shape[:3], -1)
    shares = mx.split(weights, list(itertools.accumulate(part.length for part in parts)), axis=3)
    return functools.reduce(mx.add, map(mx.matmul, shares, values)).reshape(1, num_heads, length, -1)


def attend(
    queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any, sinks: mx.array | None = None
) -> mx.array:
    """mlx-lm's `scaled_dot_product_attention`, extended to the keys and values of a `RaggedCache`."""
    if isinstance(keys, RaggedKV):
        return keys.attend(queries, scale, mask, sinks)
    output: mx.array = base.scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)
    return output


def install(model: nn.Module) -> None:
    """Make the attention layers of this one model call `attend`."""
    for module in model.modules():
        cls: Any = type(module)
        module.__class__ = _calling_attend(cls)


@functools.cache
def _calling_attend(cls: Any) -> Any:
    """Return a subclass whose `__call__` is the same code, with `attend` in place of mlx-lm's attention function.

    That spares a rewrite of each architecture's attention, and leaves mlx-lm's own classes and modules untouched.
    """
    call, name = cls.__call__, "scaled_dot_product_attention"
    if not isinstance(call, types.FunctionType) or name not in call.__code__.co_names:
        return cls
    if call.__globals__.get(name) is not base.scaled_dot_product_attention:
        return cls
    rebound = types.FunctionType(
        call.__code__, call.__globals__ | {name: attend}, None, call.__defaults__, call.__closure__
    )
    rebound.__kwdefaults__ = call.__kwdefaults__
    return type(cls.__name__, (cls,), {"__call__": rebound})

"""Runs a model on the KV of several sequences at once."""

import contextlib
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, BatchKVCache, CacheList

from omlx.core.cache import layers
from omlx.core.cache.keys import BLOCK
from omlx.core.cache.kv import KV
from omlx.core.cache.layers import KVLayout
from omlx.core.cache.quantized import QuantizedKV
from omlx.core.devices.attention import Packing, Part, PrefixedCache, RaggedCache
from omlx.core.devices.recurrent import PackedState, StackedState
from omlx.core.models.adapter import ModelAdapter
from omlx.core.models.batching import Batching, is_known_to_batch


def forward(
    model: ModelAdapter, kvs: Sequence[KV], tokens: mx.array, packing: Packing, at_once_bytes: int = 0
) -> mx.array:
    """Run the sequences' next tokens, which follow one another in `tokens`, and return a hidden state for each."""
    layout = kvs[0].layout
    if layout.batching == Batching.PADDED and len(kvs) > 1:
        batch = kvs[0].batch
        batch = batch if isinstance(batch, PaddedBatch) and batch.has_room(kvs) else PaddedBatch(kvs)
        cache = batch.layers
    else:
        for kv, length in zip(kvs, packing.lengths, strict=True):
            kv.reserve(length, at_once_bytes)
        cache = _ragged(kvs).layers_for(packing) if layout.batching >= Batching.RAGGED else _alone(*kvs)
    hidden = model.run(tokens[None] if len(kvs) == 1 else tokens[:, None], cache)
    for kv, length in zip(kvs, packing.lengths, strict=True):
        kv.length += length
    return hidden


def evaluate_soon(kvs: Sequence[KV]) -> None:
    """Start evaluating every array of a batch. Some layers keep counters whose lazy graphs would grow for ever."""
    merged = kvs[0].batch.layers if isinstance(kvs[0].batch, PaddedBatch | RaggedBatch) else []
    mx.async_eval(layers.arrays([*merged, *(layer for kv in kvs for layer in kv.layers)]))


def probe(model: ModelAdapter, layout: KVLayout, attention: type[RaggedCache] | None) -> None:
    """Find the best way to batch a model, and set it in its layout. Nothing is evaluated.

    A layer that does anything with its keys but attend to them raises on a RaggedKV, and then the model is padded.
    Without an `attention` class it is padded too.
    """
    if not (layout.can_merge and is_known_to_batch(model.module)):
        return

    def takes(*lengths: int) -> bool:
        shape, packing = (1, -1) if len(lengths) == 1 else (-1, 1), Packing([0] * len(lengths), lengths)
        batch = RaggedBatch([KV(layout) for _ in lengths])
        # A cycle would keep the probe's graph, and through it the weights, alive after an unload.
        for kv in batch.kvs:
            kv.batch = None
        with contextlib.suppress(TypeError, AttributeError, ValueError, IndexError):
            model.run(mx.zeros(sum(lengths), mx.uint32).reshape(shape), batch.layers_for(packing))
            return True
        return False

    layout.batching = Batching.PADDED
    if attention and takes(2):
        layout.batching = Batching.PACKED if takes(2, 1) else Batching.RAGGED if takes(1, 1) else Batching.PADDED
        layout.attention = attention


class RaggedBatch:
    """Sequences whose attention layers stay their own. Only their recurrent state is stacked."""

    def __init__(self, kvs: Sequence[KV]) -> None:
        for kv in kvs:
            kv.leave_batch()
        self.kvs = list(kvs)
        self._attention: list[RaggedCache] = []
        self._stacks: list[tuple[StackedState, Sequence[ArraysCache]]] = []
        self._prefixes: dict[int, list[Part]] = {
            id(tail): kv.prefix_parts(number) for kv in kvs if kv.shared for number, tail in enumerate(kv.tails())
        }
        self.layers = [self._combine(rows) for rows in zip(*(kv.layers for kv in kvs), strict=True)]
        for kv in kvs:
            kv.batch = self

    def layers_for(self, packing: Packing) -> list[Any]:
        for layer in self._attention:
            layer.packing = packing
        if self._stacks and max(packing.lengths) > 1:
            return [_packed(layer, packing) for layer in self.layers]
        return self.layers

    def dissolve(self) -> None:
        """Give each sequence its row of the recurrent state. The rows are views, so nothing is copied."""
        for stack, rows in self._stacks:
            for number, row in enumerate(rows):
                row.cache = [array[number : number + 1] for array in stack.cache]
        for kv in self.kvs:
            kv.batch = None

    def _combine(self, rows: Sequence[Any]) -> Any:
        if type(rows[0]) is CacheList:
            return CacheList(*map(self._combine, zip(*(row.caches for row in rows), strict=True)))
        if type(rows[0]) is not ArraysCache:
            self._attention.append(self.kvs[0].layout.attention(list(map(self._with_prefix, rows))))
            return self._attention[-1]
        if len(rows) == 1:
            return rows[0]
        self._stacks.append((stack := StackedState(rows), rows))
        return stack

    def _with_prefix(self, cache: Any) -> Any:
        if type(cache) is QuantizedKV:
            return cache.with_parts(list(map(self._with_prefix, cache.caches)))
        return PrefixedCache(self._prefixes[id(cache)], cache) if id(cache) in self._prefixes else cache


class PaddedBatch:
    """Sequences whose KV has moved into mlx-lm's batch caches, where each row is padded to the longest."""

    def __init__(self, kvs: Sequence[KV]) -> None:
        for kv in kvs:
            kv.leave_batch()
        self.kvs = list(kvs)
        self.layers: list[Any] = []
        self._capacity = (max(kv.length for kv in kvs) // BLOCK + 1) * BLOCK
        layers.evaluate_in_pieces(map(self._merge, range(len(kvs[0].layers))))
        for kv in kvs:
            kv.batch = self

    def has_room(self, kvs: Sequence[KV]) -> bool:
        """Whether these are the batch's sequences, and its buffers take another token."""
        return self.kvs == list(kvs) and max(kv.length for kv in kvs) < self._capacity

    def dissolve(self) -> None:
        """Copy each row back to its sequence."""
        for kv in self.kvs:
            kv.batch, kv.layers = None, []
        layers.evaluate_in_pieces(map(self._extract, range(len(self.layers))))

    def _merge(self, number: int) -> list[mx.array]:
        rows = [kv.layers[number] for kv in self.kvs]
        self.layers.append(rows[0].merge(rows))
        for kv in self.kvs:
            kv.layers[number] = None
        for leaf in layers.leaves(self.layers[-1:]):
            if type(leaf) is BatchKVCache:
                padding = [(0, 0), (0, 0), (0, self._capacity - leaf.keys.shape[2]), (0, 0)]
                leaf.keys, leaf.values = mx.pad(leaf.keys, padding), mx.pad(leaf.values, padding)
        return layers.arrays(self.layers[-1:])

    def _extract(self, number: int) -> list[mx.array]:
        for row, kv in enumerate(self.kvs):
            kv.layers.append(self.layers[number].extract(row))
        self.layers[number] = None
        return layers.arrays(kv.layers[-1] for kv in self.kvs)


def _alone(kv: KV) -> list[Any]:
    kv.leave_batch()
    return kv.layers


def _ragged(kvs: Sequence[KV]) -> RaggedBatch:
    batch = kvs[0].batch
    return batch if isinstance(batch, RaggedBatch) and batch.kvs == list(kvs) else RaggedBatch(kvs)


def _packed(layer: Any, packing: Packing) -> Any:
    if type(layer) is CacheList:
        return CacheList(*(_packed(each, packing) for each in layer.caches))
    return PackedState(layer, packing) if isinstance(layer, ArraysCache) else layer

"""The KV of one sequence: a prefix that it may share with others, and the layers that are its own."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import mlx.core as mx
import numpy as np

from omlx.core.cache import layers, rows
from omlx.core.cache.files import Tensor
from omlx.core.cache.keys import BLOCK
from omlx.core.cache.layers import DTYPES, KVLayout
from omlx.core.cache.quantized import unpack
from omlx.core.devices.attention import Part
from omlx.core.devices.buffers import host_bytes, host_zeros
from omlx.core.devices.cuda.transfer import Download, downloads
from omlx.core.devices.windows import WindowCache
from omlx.core.models.batching import Batching

# The arrays of the stateful layers, by their names in a checkpoint's file.
State = dict[str, mx.array]

_NOTHING = mx.array([])


def max_waste(num_tokens: int) -> float:
    """Return how many unused tokens a buffer of about this many may keep. More are worth a copy."""
    return BLOCK + num_tokens / 16


@dataclass(eq=False)
class SharedBlock:
    """Full-attention KV from position `start` on, which is never written again. There is a part for each layer.

    A block that `is_outgrown` was made to spare its sequence a copy, and not because another wanted just these tokens.
    """

    start: int
    parts: list[Part]
    is_outgrown: bool = False

    def __post_init__(self) -> None:
        self.nbytes = sum(part.keys.nbytes + part.values.nbytes for part in self.parts)


class Membership(Protocol):
    """The batch that a sequence last ran in, which may hold some of its layers."""

    def dissolve(self) -> None: ...


class KV:
    """The KV of a sequence's first `length` tokens.

    `shared` lists the blocks of its prefix, each with the position up to which this sequence uses it. The
    full-attention layers hold only the tail, which follows the last of these.
    """

    def __init__(self, layout: KVLayout) -> None:
        self.layout = layout
        self.layers = layout.make_layers()
        self.length = 0
        self.shared: list[tuple[SharedBlock, int]] = []
        self.batch: Membership | None = None

    @property
    def num_shared(self) -> int:
        return self.shared[-1][1] if self.shared else 0

    @property
    def own_bytes(self) -> int:
        return sum(array.nbytes for array in layers.arrays(self.layers))

    @property
    def has_only_outgrown(self) -> bool:
        """Whether all its blocks are outgrown ones, and it uses nearly all of each."""
        unused = ((block, block.parts[0].length - (end - block.start)) for block, end in self.shared)
        return all(block.is_outgrown and count <= max_waste(block.parts[0].length) for block, count in unused)

    def leave_batch(self) -> None:
        if self.batch:
            self.batch.dissolve()

    def evaluate(self, share: float = 1.0) -> None:
        """Compute the layers, or only the first `share` of them."""
        self.leave_batch()
        mx.eval(layers.arrays(self.layers[: round(share * len(self.layers))]))

    def tails(self) -> list[Any]:
        """Return the full-attention layers."""
        if self.layout.batching == Batching.PADDED:
            self.leave_batch()
        found = list(layers.leaves(self.layers))
        return [found[number] for number in self.layout.full]

    def tail_buffers(self) -> list[mx.array]:
        """Return each full-attention layer's keys and values."""
        return [side for tail in self.tails() for side in (tail.keys, tail.values)]

    def prefix_parts(self, layer: int) -> list[Part]:
        return [block.parts[layer]._replace(length=end - block.start) for block, end in self.shared]

    def last_full_layer(self) -> list[Part]:
        """Return the last full-attention layer's KV in its parts, unpacked if it is quantised."""
        bits = self.layout.bits
        found = [[*self.prefix_parts(number), Part(*tail.state)] for number, tail in enumerate(self.tails())]
        parts = [unpack(packed, bits) for packed in zip(*found[-3:], strict=True)] if bits else found[-1]
        return [part for part in parts if part.length]

    def last_window(self) -> Part:
        """Return the KV in the last stateful layer, which must be a sliding window."""
        leaf = list(layers.leaves(self.layers))[self.layout.stateful[-1]]
        keys, values = cast(list[mx.array], layers.get_state(leaf))
        return Part(keys, values, keys.shape[2])

    def has_room(self, num_tokens: int) -> bool:
        """Whether the full-attention layers take more tokens without growing."""
        return not self.layout.full or self.length + num_tokens <= self._capacity()

    def reserve(self, num_tokens: int, at_once_bytes: int = 0) -> None:
        """Make room for more tokens, a few layers at a time. mlx-lm would grow all layers again for each chunk.

        A copy of up to `at_once_bytes` is left to the next step, so there is no wait, but its buffers may exist twice.
        """
        if not self.has_room(num_tokens):
            self.leave_batch()
            at_once = (self.length - self.num_shared) * self.layout.token_bytes < at_once_bytes
            copies = self._rebuild_tails(self.num_shared, self.length + num_tokens)
            layers.evaluate_in_pieces([] if at_once else grown for grown in copies)
        if full := [each for each in self._windows if not each.has_room(num_tokens)]:
            self.leave_batch()
            layers.evaluate_in_pieces(each.reserve(num_tokens) for each in full)

    def fork(self, length: int, num_shared: int, capacity: int) -> "KV":
        """Return a new sequence with the first `length` tokens, no state, and room for `capacity` tokens.

        It shares the first `num_shared` of them with this one, and copies the rest.
        """
        if num_shared > self.num_shared:
            self.freeze(num_shared)
        new = self._sharing(num_shared)
        new.length = length
        layers.evaluate_in_pieces(new._rebuild_tails(num_shared, capacity, source=self))
        return new

    def freeze(self, end: int, num_tokens: int = 0) -> None:
        """Turn the tail's tokens before `end` into a shared block. It is outgrown if `num_tokens` need room."""
        self.leave_batch()
        start, capacity, parts = self.num_shared, self._capacity(), []
        must_copy = capacity - end > max_waste(end - start)

        def copies() -> Iterator[list[mx.array]]:
            rebuilt = self._rebuild_tails(end, max(capacity, self.length + num_tokens))
            for tail in self.tails():
                part = Part(tail.keys, tail.values, end - start)
                keys, values = map(mx.contiguous, part.used()) if must_copy else part[:2]
                if self.layout.is_on_host:
                    # The memory model counts one layer for the host's copies.
                    mx.eval(keys, values)
                parts.append(Part(keys, values, part.length))
                yield [*((keys, values) if must_copy else ()), *next(rebuilt)]

        layers.evaluate_in_pieces(copies())
        self.shared.append((SharedBlock(start, parts, is_outgrown=num_tokens > 0), end))

    def grow(self, capacity: int, unshare: bool) -> Iterator[None]:
        """Make room for `capacity` tokens, yielding after each few layers. Nothing else may use the KV meanwhile.

        With `unshare`, the shared prefix is copied into the tail, which attention reads faster as one buffer. No other
        sequence may hold its blocks then, since each of their layers is freed as soon as it is copied.
        """
        if not (unshare or (self.layout.full and self._capacity() < capacity)):
            return
        self.leave_batch()

        def copies() -> Iterator[list[mx.array]]:
            for layer, copied in enumerate(self._rebuild_tails(0 if unshare else self.num_shared, capacity)):
                for block, _ in self.shared if unshare else ():
                    block.parts[layer] = Part(_NOTHING, _NOTHING, 0)
                yield copied

        yield from layers.evaluating_in_pieces(copies())
        self.shared = [] if unshare else self.shared

    def shrink(self, capacity: int) -> None:
        """Give up the room beyond `capacity` tokens, if that is much. The memory manager does not count it."""
        if self.layout.full and self._capacity() - capacity > max_waste(capacity):
            layers.evaluate_in_pieces(self._rebuild_tails(self.num_shared, capacity))

    def cut(self, length: int) -> "KV":
        """Move the full-attention KV of the first tokens into a new sequence that has no state. This one is spent."""
        self.leave_batch()
        new = self._sharing(min(length, self.num_shared))
        if length >= self.num_shared:
            for ours, theirs in zip(self.tails(), new.tails(), strict=True):
                theirs.state = (ours.keys, ours.values, length - self.num_shared)
        self.layers, self.shared, new.length = [], [], length
        return new

    def export_rows(self, start: int, end: int) -> Tensor:
        """Return an evaluated copy of some tokens' full-attention KV, as one row of bytes for each token."""
        shape = (end - start, self.layout.token_bytes)
        if not self.layout.token_bytes:
            return Tensor("U8", shape, memoryview(b""))
        if copier := self.layout.row_copier:
            copies = [copier.gather(*stretch) for stretch in self._stretches(start, end)]
            return Tensor("U8", shape, *_as_bytes([mx.concatenate(copies)]))
        read = self._reader()
        pieces = [side for n, tail in enumerate(self.tails()) for side in self._slices(n, tail, start, end, read)]
        if self.layout.is_on_host:
            return Tensor("U8", shape, rows.gather_on_host(pieces, shape))
        return Tensor("U8", shape, *_as_bytes([rows.gather(pieces, end - start)]))

    def import_rows(self, data: mx.array, num_tokens: int) -> None:
        """Append the rows that `export_rows` gave. Afterwards `data` may be used again."""
        self.reserve(num_tokens)
        if copier := self.layout.row_copier:
            copier.scatter(data, self.tail_buffers(), self.length - self.num_shared, num_tokens)
            self.count_rows(num_tokens)
            return
        if self.layout.token_bytes:
            columns = list(rows.scatter(data, num_tokens, self.layout.columns))
            for tail, keys, values in zip(self.tails(), columns[::2], columns[1::2], strict=True):
                tail.update_and_fetch(keys, values)
            self.evaluate()
        self.length += num_tokens

    def count_rows(self, num_tokens: int) -> None:
        """Append tokens whose KV has been written into the tails in place."""
        for tail in self.tails():
            tail.offset += num_tokens
        self.length += num_tokens

    def state(self) -> State:
        """Return a compact copy of the stateful layers. It costs nothing until it is evaluated."""
        slots = ((n, slot, array) for n, leaf in self._stateful() for slot, array in enumerate(layers.get_state(leaf)))
        return {f"state.{number}.{slot}": mx.contiguous(array) for number, slot, array in slots if array is not None}

    def snapshot(self) -> State:
        state = self.state()
        mx.eval(state)
        return state

    def resume(self, state: State) -> None:
        """Adopt the state that was saved at this sequence's length."""
        for number, leaf in self._stateful():
            # These are new handles, since the layers assign into their arrays in place.
            slots = (copy.copy(state.get(f"state.{number}.{slot}")) for slot in itertools.count())
            layers.set_state(leaf, slots, self.length)

    def compact(self) -> None:
        """Cut the stateful layers down after a chunk, whose arrays they would otherwise keep alive."""
        self.resume(self.state())

    def rewind(self, length: int, state: State | None = None) -> None:
        """Take back the last step's tokens from `length` on. Unless the layout can trim, pass the state at `length`."""
        found, num_tokens = list(layers.leaves(self.layers)), self.length - length
        for number in self.layout.full + ([] if state else self.layout.stateful):
            layers.trim(found[number], num_tokens)
        self.length = length
        if state:
            self.resume(state)

    def _sharing(self, num_shared: int) -> "KV":
        """Return a new sequence that has only the first tokens of the shared prefix."""
        new = KV(self.layout)
        new.shared = [(block, min(end, num_shared)) for block, end in self.shared if block.start < num_shared]
        new.length = num_shared
        return new

    def _stateful(self) -> list[tuple[int, Any]]:
        if self.layout.stateful:
            self.leave_batch()
        found = list(layers.leaves(self.layers))
        return [(number, found[number]) for number in self.layout.stateful]

    @property
    def _windows(self) -> list[WindowCache]:
        return [layer for layer in self.layers if type(layer) is WindowCache]

    def _capacity(self) -> int:
        keys = self.tails()[0].keys
        return self.num_shared + (0 if keys is None else int(keys.shape[2]))

    def _reader(self) -> Callable[[mx.array], Any]:
        """Return the function that gives a buffer of KV in the form that is copied fastest."""
        if not self.layout.is_on_host:
            return lambda buffer: buffer
        # MLX does not know that a step in flight writes the buffers.
        mx.synchronize()
        return host_bytes

    def _stretches(self, start: int, end: int) -> Iterator[tuple[list[mx.array], int, int]]:
        """Yield the buffers that hold tokens from `start` to `end`, each set with its first such and their number."""
        shared = [([side for part in b.parts for side in part[:2]], b.start, last) for b, last in self.shared]
        for buffers, first, last in (*shared, (self.tail_buffers(), self.num_shared, end)):
            if (low := max(start, first)) < (high := min(end, last)):
                yield buffers, low - first, high - low

    def _slices(self, layer: int, tail: Any, start: int, end: int, read: Callable[[mx.array], Any]) -> list[list[Any]]:
        """Return the pieces that hold one layer's keys from `start` to `end`, and those that hold its values."""
        keys, values, first = [], [], 0
        for part in (*self.prefix_parts(layer), Part(*tail.state)):
            if (low := max(start - first, 0)) < (high := min(end - first, part.length)):
                keys.append(read(part.keys)[:, :, low:high])
                values.append(read(part.values)[:, :, low:high])
            first += part.length
        return [keys, values]

    def _rebuild_tails(self, start: int, capacity: int, source: "KV | None" = None) -> Iterator[list[mx.array]]:
        """Give each layer in turn new buffers for the tokens from `start` on, and yield them unevaluated."""
        source, room = source or self, -(-capacity // BLOCK) * BLOCK - self.length
        read, length = self._reader(), self.length - start

        def grow(old: list[Any], heads: int, width: int, dtype: mx.Dtype) -> mx.array:
            if not self.layout.is_on_host:
                return rows.joined([*old, mx.zeros((1, heads, room, width), dtype)])
            new = host_zeros((1, heads, length + room, width), dtype)
            if old:
                np.concatenate(old, axis=2, out=host_bytes(new)[:, :, :length])
            return new

        for layer, (ours, theirs) in enumerate(zip(self.tails(), source.tails(), strict=True)):
            sides = enumerate(source._slices(layer, theirs, start, self.length, read), start=2 * layer)
            grown = [grow(old, *self.layout.columns[column]) for column, old in sides]
            ours.state = (*grown, length)
            yield grown


def export_state(state: State) -> dict[str, Tensor]:
    names = {str(dtype): name for name, dtype in DTYPES.items()}
    pairs = zip(state.items(), _as_bytes(list(state.values())), strict=True)
    return {name: Tensor(names[str(array.dtype)], tuple(array.shape), data) for (name, array), data in pairs}


def import_state(tensors: Mapping[str, Tensor]) -> State:
    state = {name: mx.array(t.flat()).view(DTYPES[t.dtype]).reshape(t.shape) for name, t in tensors.items()}
    mx.eval(state)
    return state


def _as_bytes(arrays: list[mx.array]) -> Sequence[mx.array | Download]:
    """Return copies that another thread may read."""
    data = [mx.contiguous(array).reshape(-1).view(mx.uint8) for array in arrays]
    if mx.cuda.is_available() and data:
        return downloads(data)
    mx.eval(data)
    return data

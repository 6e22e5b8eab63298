"""How much memory a model and its requests take, worked out by arithmetic."""

import bisect
import dataclasses
import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from omlx.core.cache.keys import BLOCK, COPY_BYTES, READ_AHEAD
from omlx.core.models.batching import Batching

MIN_CHUNK = 16
# Many models run their output head on every token of a prompt's last chunk, so that chunk is kept short.
LAST_CHUNK = 32
DRAFT_CHUNK = 256
# The choices for scoring a prompt: the longest chunk, and the rows for the head. The last fits in any chunk's scratch.
SCORING_SHAPES = ((512, 32), (128, 8), (MIN_CHUNK, 1))
# A prompt always gets a checkpoint after the system text, after each of the last two messages, and after the reply.
NUM_CHECKPOINTS = 4

# Sampling holds a few float32 copies of each row's logits.
_LOGIT_BYTES = 24
# Scratch varies with how far the host gets ahead of the device.
_MARGIN = 1.12
# The host waits for the device at this share of the uncorrected estimate, so that even a first chunk stays within it.
_SYNC_SHARE = 0.8
_NUM_NEAREST = 3
# A shorter chunk's scratch says little about a long one's.
_MIN_MEASURED_CHUNK = 64


@dataclass(frozen=True)
class _Measurement:
    """A chunk's measured scratch, as a share of the estimate."""

    chunk: int
    context: int
    share: float


def _no_measurements() -> deque[_Measurement]:
    return deque(maxlen=128)


@dataclass
class MemoryModel:
    """The sizes of a model, in bytes. Scratch is the memory that a step holds only while it runs."""

    weights: int
    # The part of the weights that a model has in common with its adapters: what identifies it, and its size.
    shared: tuple[str, int] = ("", 0)
    # The KV: each token's in the full-attention layers, the fixed and the growing state, and the sliding window.
    token_bytes: int = 0
    recurrent_bytes: int = 0
    growing_bytes: int = 0
    window: int = 0
    window_token_bytes: int = 0
    # Scratch for each token of a chunk, for each pair of such a token and one of its context, and for each token of
    # the context. In a batch, each row after the first needs only `row_scratch` of the last.
    token_scratch: int = 0
    pair_scratch: int = 0
    context_scratch: int = 0
    row_scratch: int = 0
    # The share of `token_scratch` that a long chunk needs. It is less than all where the host waits for each layer.
    chunk_share: float = 1.0
    # A chunk of more than `max_packed_chunk` tokens unpacks some quantised weights, which takes this much.
    unpacking_scratch: int = 0
    max_packed_chunk: int = 0
    # A longer step risks the GPU's watchdog, and keeps a cancelled request running.
    max_chunk_by_context: int = 2048 * 32768
    # Whether attention copies a layer's shared prefix next to its tail for each chunk.
    joins_prefix: bool = True
    # Whether the host copies the full-attention KV, which it does one layer at a time and without temporary arrays.
    copies_on_host: bool = False
    # What `token_scratch` and `pair_scratch` are in a chunk with image tokens that the model's modules must run.
    module_token_scratch: int = 0
    module_pair_scratch: int = 0
    vocab_size: int = 0
    num_layers: int = 1
    layers_in_flight: int = 1
    batching: Batching = Batching.NONE
    # Whether a chunk can be computed a few layers at a time. The ranks of a cluster compute it together.
    can_slice: bool = True
    # Whether a rejected draft token can be taken back without running the accepted ones again.
    can_trim: bool = True
    # The most tokens that a decoding step may run for one request, and what each adds to its time, as a share.
    max_positions: int = 1
    position_cost: float = 0.0
    # Whether the device may spare a long chunk the attention scores that a short one writes out, or can be made to.
    fuses_by_shape: bool = False
    can_force_fusion: bool = False
    _measurements: deque[_Measurement] = field(default_factory=_no_measurements, repr=False)
    _worst_share: float = 1.0

    @functools.cached_property
    def fused(self) -> "MemoryModel":
        """The same model with fused attention forced, where it can be. Its chunks are measured apart."""
        if not self.can_force_fusion:
            return self
        fresh: dict[str, Any] = {"_measurements": _no_measurements(), "_worst_share": 1.0}
        return dataclasses.replace(self, pair_scratch=0, fuses_by_shape=False, can_force_fusion=False, **fresh)

    @functools.cached_property
    def on_modules(self) -> "MemoryModel":
        """The same model in a chunk with image tokens that its modules must run. Such chunks are measured apart."""
        fresh: dict[str, Any] = {"_measurements": _no_measurements(), "_worst_share": 1.0, "can_force_fusion": False}
        token_scratch, pair_scratch = max(self.token_scratch, self.module_token_scratch), self.module_pair_scratch
        return dataclasses.replace(
            self,
            token_scratch=token_scratch,
            chunk_share=1.0,
            pair_scratch=pair_scratch,
            joins_prefix=True,
            copies_on_host=False,
            **fresh,
        )

    def for_chunk(self, force_fused: bool, on_modules: bool) -> "MemoryModel":
        return self.on_modules if on_modules else self.fused if force_fused else self

    def state_bytes(self, length: int) -> int:
        """Return the size of one sequence's stateful layers, which is also the size of a checkpoint."""
        windows = min(self.window, _capacity(length)) * self.window_token_bytes
        return self.recurrent_bytes + windows + _capacity(length) * self.growing_bytes

    def kv_bytes(self, lengths: Sequence[int]) -> int:
        """Return the KV of a batch that shares no prefix, with room for one more token in each row."""
        return sum(_capacity(length) * self.token_bytes + self.state_bytes(length) for length in self._held(lengths))

    def scratch(self, chunk: int, context: int) -> int:
        """Return the scratch of a chunk of prefill. `context` includes the chunk.

        The estimate is corrected by the chunks, no shorter than this one, that were measured at about that context.
        """
        alike = (m for m in reversed(list(self._measurements)) if m.chunk >= chunk and 0.5 <= m.context / context <= 2)
        if self.fuses_by_shape:
            alike = (m for m in alike if _shape(m.chunk, m.context) == _shape(chunk, context))
        near = sorted(alike, key=lambda m: abs(m.context - context))[:_NUM_NEAREST]
        if len(near) < 2 or chunk < _MIN_MEASURED_CHUNK:
            return int(self._worst_share * self._estimate(chunk, context))
        return int(_MARGIN * max(m.share * self._estimate(chunk, max(context, m.context)) for m in near))

    def sync_threshold(self, chunk: int, context: int) -> int:
        """Return the scratch after which the host waits for the GPU.

        It is below `scratch` by the margin, so the peak stays within the estimate, and measuring that peak gives the
        same estimate again.
        """
        return int(min(self.scratch(chunk, context) / _MARGIN, _SYNC_SHARE * self._estimate(chunk, context)))

    def observe(self, chunk: int, context: int, measured: int) -> None:
        if chunk >= _MIN_MEASURED_CHUNK:
            self._measurements.append(_Measurement(chunk, context, measured / self._estimate(chunk, context)))
            self._worst_share = max(self._worst_share, _MARGIN * self._measurements[-1].share)

    def decode_bytes(self, lengths: Sequence[int], num_positions: int = 0) -> int:
        """Return the scratch of decoding: a step in flight and the next being built, or one step of `num_positions`."""
        longest = max(lengths)
        per_token = self.token_scratch + longest * self.pair_scratch + self.vocab_size * _LOGIT_BYTES
        context = longest * (self.context_scratch - self.row_scratch) + sum(self._held(lengths)) * self.row_scratch
        state = sum(map(self.state_bytes, self._held(lengths)))
        return max(2 * len(lengths), num_positions) * per_token + context + 2 * state

    def logits_bytes(self, lengths: Sequence[int]) -> int:
        """Return what a batch holds between its steps, beside the KV: the logits in flight, and the state before."""
        return sum(self.vocab_size * _LOGIT_BYTES + self.state_bytes(length) for length in self._held(lengths))

    def scoring_bytes(self, chunk: int, num_rows: int) -> int:
        """Return the logits of a chunk that is scored `num_rows` at a time. Some models make all of them at once."""
        return (4 * chunk + _LOGIT_BYTES * min(chunk, num_rows)) * self.vocab_size

    def restore_bytes(self, num_tokens: int) -> int:
        """Return the size of the buffers that cache files are read into."""
        return min(READ_AHEAD * BLOCK, _capacity(num_tokens)) * self.token_bytes + self.state_bytes(num_tokens)

    def copy_bytes(self, lengths: Sequence[int]) -> int:
        """Return the extra memory while KV is grown, forked or padded, which happens a few layers at a time."""
        whole = self.kv_bytes(lengths if self.batching == Batching.PADDED else [max(lengths)])
        layer = max(1, whole // self.num_layers)
        if self.copies_on_host:
            # A layer may be larger than the mean.
            return 5 * layer // 4
        piece = min(whole, -(-COPY_BYTES // layer) * layer)
        # Beside its new buffers, a layer that is being copied has temporary slices of its old ones.
        return piece + 3 * min(piece, self.layers_in_flight * layer) // 2

    def file_bytes(self, length: int) -> int:
        """Return the size of one cache file on its way to the disk."""
        return max(BLOCK * self.token_bytes, self.state_bytes(length))

    def transient_bytes(self, length: int) -> int:
        """Return the most that a lone request of this length holds for a moment, with a file on its way to the disk."""
        growing = BLOCK * self.token_bytes + self.copy_bytes([length + 1])
        growing += self.decode_bytes([length], self.max_positions) + self.logits_bytes([length])
        return max(self._estimate(MIN_CHUNK, length), growing, self.restore_bytes(length)) + self.file_bytes(length)

    def min_request_bytes(self, length: int) -> int:
        """Return the least that a request of this length needs, beside the weights. Measurements never change it."""
        return self.kv_bytes([length]) + NUM_CHECKPOINTS * self.state_bytes(length) + self.transient_bytes(length)

    def longest_context(self, capacity: int, limit: int) -> int:
        """Return the longest context, up to `limit`, that fits under the capacity."""
        return bisect.bisect_right(range(1, limit + 1), capacity - self.weights, key=self.min_request_bytes)

    def fit_chunk(self, wanted: int, position: int, room: float) -> int:
        """Return the largest chunk, halving from `wanted`, whose scratch fits the room. It is never under MIN_CHUNK."""
        chunk = wanted
        while chunk > MIN_CHUNK and (
            chunk * (position + chunk) > self.max_chunk_by_context or self.scratch(chunk, position + chunk) > room
        ):
            chunk = max(MIN_CHUNK, 1 << (chunk - 1).bit_length() - 1)
        return chunk

    def with_draft(self, draft: "MemoryModel") -> "MemoryModel":
        """Return the sizes of this model together with its draft model, whose scratch is counted as always held."""
        return dataclasses.replace(
            self,
            weights=self.weights + draft.weights + dataclasses.replace(draft, chunk_share=1)._estimate(DRAFT_CHUNK, 0),
            token_bytes=self.token_bytes + draft.token_bytes,
            context_scratch=self.context_scratch + draft.context_scratch + DRAFT_CHUNK * draft.pair_scratch,
            copies_on_host=self.copies_on_host and draft.copies_on_host,
            growing_bytes=self.growing_bytes + draft.growing_bytes,
            recurrent_bytes=self.recurrent_bytes + draft.state_bytes(draft.window),
        )

    def with_head(self, head: "MemoryModel") -> "MemoryModel":
        """Return the sizes of this model together with its prediction head.

        A head drafts between two steps and attends with one query for each request, so a step's scratch covers that,
        apart from any copy of the model's KV.
        """
        scratch = ("token_scratch", "context_scratch", "row_scratch")
        added = ("weights", "token_bytes", "recurrent_bytes", "num_layers", *scratch)
        return dataclasses.replace(self, **{name: getattr(self, name) + getattr(head, name) for name in added})

    def _held(self, lengths: Sequence[int]) -> Sequence[int]:
        return [max(lengths, default=0)] * len(lengths) if self.batching == Batching.PADDED else lengths

    def _estimate(self, chunk: int, context: int) -> int:
        activations = int(self.token_scratch * max(min(chunk, LAST_CHUNK), chunk * self.chunk_share))
        per_token = self.window_token_bytes + context * self.pair_scratch
        logits = (4 * min(chunk, LAST_CHUNK) + _LOGIT_BYTES) * self.vocab_size
        # A step builds the new state while the old one is still there, and may then copy it to a checkpoint.
        fixed = 2 * self.state_bytes(context) + self.unpacking_scratch * (chunk > self.max_packed_chunk)
        return activations + chunk * per_token + context * self.context_scratch + logits + fixed


def _shape(chunk: int, context: int) -> tuple[bool, bool]:
    """Return what Metal chooses its kernel by. The M5 fuses from 512 queries, older chips a first chunk of 2,048."""
    return chunk >= 512, chunk == context >= 2048


def _capacity(length: int) -> int:
    return (length // BLOCK + 1) * BLOCK

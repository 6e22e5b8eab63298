"""Executes the steps of one loaded model."""

import functools
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import mlx.core as mx

from omlx.core.cache import batch, checkpoints
from omlx.core.cache.counts import Restored
from omlx.core.cache.keys import BLOCK, CacheNamespace, as_tokens
from omlx.core.cache.kv import KV
from omlx.core.cache.pacing import LayerPacer
from omlx.core.cache.prefix_cache import PrefixCache
from omlx.core.cache.sequence import CachedSequence
from omlx.core.devices.attention import Packing
from omlx.core.devices.device import limit_run_ahead
from omlx.core.devices.slices import Slices
from omlx.core.engine.memory_model import LAST_CHUNK
from omlx.core.engine.proposers import Proposer
from omlx.core.engine.request import Model
from omlx.core.engine.sampler import Sampler, SamplerOutput, Slot
from omlx.core.engine.scoring import score
from omlx.core.engine.step import Draft, Encode, Forward, NewRequest, Propose, Release, Restore, RestoreOutput, Row
from omlx.core.errors import ModelUnusable, NotFinite
from omlx.core.models.adapter import DecoderAdapter, ModelAdapter
from omlx.core.models.batching import Batching
from omlx.core.types.images import ImageSpan, without_image_ids
from omlx.core.vision.chunks import ImageChunk, rotary_shift


@dataclass
class _Running:
    """What the runner keeps for a request, from its first Restore to its Release."""

    request: NewRequest
    sequence: CachedSequence
    sampler: Sampler
    restoring: Generator[None, None, Restored] | None
    # The chunk of prefill that it is in the middle of.
    slices: Slices[SamplerOutput] | None = None
    # The image that is being prefilled, and its features.
    image: tuple[ImageSpan, mx.array] | None = None

    def shift(self, position: int) -> int:
        return rotary_shift(images, position) if (images := self.request.prompt.images) else 0

    def run_slice(self, seconds: float) -> SamplerOutput:
        assert self.slices
        self.sequence.is_mid_chunk = True
        if (output := self.slices.run(seconds)) is not None:
            self.slices, self.sequence.is_mid_chunk = None, False
            return output
        output = SamplerOutput(mx.zeros(0), [])
        output.is_mid_chunk = True
        return output


class ModelRunner:
    """Knows requests only from the steps that it is given. If a step raises, the KV of its rows must be discarded."""

    def __init__(
        self, model: Model, adapter: ModelAdapter, cache: PrefixCache, proposers: Sequence[Proposer], is_split: bool
    ) -> None:
        # Other adapters have logits for their hidden states, and no prediction head.
        self._evaluates_hidden = is_split and isinstance(adapter, DecoderAdapter)
        self.cache = cache
        self.proposers = proposers
        self._model, self._adapter = model, adapter
        self._running: dict[str, _Running] = {}
        # The previous step's tokens, which the next step may run before the host has read them.
        self._in_flight: SamplerOutput | None = None
        self._num_steps = 0

    @property
    def namespaces(self) -> list[CacheNamespace]:
        """The namespaces of the model's KV, and of its draft model's or its prediction head's."""
        return [cache.namespace for cache in (self.cache, *(each.cache for each in self.proposers)) if cache]

    def restore(self, step: Restore) -> RestoreOutput | None:
        if step.new:
            self._running[step.request_id] = self._begin(step.request_id, step.new)
        running = self._running[step.request_id]
        if not running.restoring:
            # In a cluster, rank 0 goes on to restore its prediction head, which the other ranks lack.
            return None
        try:
            next(running.restoring)
            return None
        except StopIteration as done:
            running.restoring, restored = None, done.value
        plans = checkpoints.plan(running.request.prompt, restored.num_tokens, restored.num_matched, self.cache.stride)
        return RestoreOutput(restored, plans if self.cache.has_checkpoints else {}, self.cache.namespace.root)

    def take_features(self, step: Encode, features: mx.array) -> None:
        """Keep an image's features for the request's next chunks."""
        assert self._model.vision
        if self._model.vision.processor.config.needs_modules and self.cache.layout.batching < Batching.RAGGED:
            raise ModelUnusable(f"omlx cannot give images to the attention of {self._model.info.name!r}. Send text.")
        self._running[step.request_id].image = step.image, features

    def forward(self, step: Forward) -> SamplerOutput:
        """Start a step. A plain decoding step returns while the device is still running it."""
        if step.slice_seconds is None:
            return self._forward(step)
        running = self._running[step.rows[0].request_id]
        running.slices = running.slices or Slices(functools.partial(self._forward, step))
        return running.run_slice(step.slice_seconds)

    def propose(self, step: Propose) -> list[Draft]:
        drafts: dict[str, Draft] = {}
        for proposer in self.proposers:
            drafts |= proposer.propose([each for each in step.requests if each.request_id not in drafts])
        return [drafts.get(each.request_id, Draft([])) for each in step.requests]

    def release(self, step: Release) -> None:
        if not (running := self._running.get(step.request_id)):
            return
        sequence, running.restoring = running.sequence, None
        if running.slices and not step.keep:
            running.slices.close()
        elif running.slices:
            # The graph of a chunk cannot be taken back, so the rest of it is computed.
            running.run_slice(math.inf)
        elif step.keep:
            is_lagging = sequence.rollback and step.num_computed < sequence.kv.length
            sequence.advance(step.new_tokens, sequence.kv.length if not step.num_computed else step.num_computed)
            if is_lagging and (accepted := sequence.tokens[sequence.length : -1].tolist()):
                # The state went back to before the last pass, and the cache should have the whole reply.
                packing = Packing([sequence.length], [len(accepted)], shifts=[running.shift(sequence.length)])
                batch.forward(self._adapter, [sequence.kv], mx.array(accepted, mx.uint32), packing)
        for proposer in self.proposers:
            proposer.release(step.request_id, step.keep)
        (self.cache.release if step.keep else self.cache.discard)(sequence)
        if step.counts:
            self.cache.record(sequence.tokens, step.counts)
        del self._running[step.request_id]
        self._in_flight = self._in_flight if self._running else None

    def _forward(self, step: Forward, slices: Slices[SamplerOutput] | None = None) -> SamplerOutput:
        sequences = [self._running[row.request_id].sequence for row in step.rows]
        for row, sequence in zip(step.rows, sequences, strict=True):
            sequence.advance(row.new_tokens, row.start)
            if not step.is_prefill:
                self.cache.avoid_long_copy(sequence, row.num_positions)
            if row.draft_tokens and not self._model.memory.can_trim:
                sequence.rollback = row.start, sequence.kv.state()
        previous = self._in_flight if step.rows[0].start == len(sequences[0].tokens) else None
        tokens = previous.tokens if previous else _known_tokens(step.rows, sequences)
        starts, lengths = [row.start for row in step.rows], [row.num_positions for row in step.rows]
        packing = Packing(starts, lengths, is_evaluated=step.samples, force_fused=step.force_fused)
        packing.shifts = [self._running[row.request_id].shift(row.start) for row in step.rows]
        kvs = [sequence.kv for sequence in sequences]
        has_pacer = step.is_prefill and not step.samples and (slices or self.cache.layout.is_paced)
        pacer = LayerPacer(kvs[0].layers, slices) if has_pacer else None
        packing.slices, packing.start_layer = slices, pacer.start_through if pacer else None
        adapter = self._for_chunk(step.rows[0], packing) if step.is_prefill else self._adapter
        hidden = batch.forward(adapter, kvs, tokens, packing, step.at_once_bytes)
        if self._evaluates_hidden:
            # Only rank 0 has a prediction head to read these, but every rank must help to compute them.
            mx.eval(hidden)
        if previous and not packing.is_fused:
            # MLX writes KV in place only if no unfinished step reads it, and otherwise copies it.
            limit_run_ahead(previous.tokens)
        output = self._sample(step, hidden, packing, tokens if previous else None)
        if step.score_rows:
            self._score(step, hidden, output)
        output.can_draft = {each for proposer in self.proposers for each in proposer.observe(step, tokens, hidden)}
        del hidden
        if step.is_prefill or not step.samples:
            self._end_chunk(step.rows[0], packing, pacer)
        else:
            self._in_flight = output
            self._free_leftovers(kvs, packing)
        return output

    def _begin(self, request_id: str, request: NewRequest) -> _Running:
        prompt = as_tokens(request.prompt.tokens)
        tokens = prompt + as_tokens(request.output)
        sequence = self.cache.begin(
            tokens, len(prompt), request.prompt.history_end, request.label, not request.background
        )
        restoring = self._restore(request_id, request, sequence)
        if request.prompt.images and (vision := self._model.vision):
            prompt = as_tokens(without_image_ids(prompt, vision.processor.config.image_token))
        return _Running(request, sequence, Sampler(request.sampling, prompt, self.cache.layout.vocab_size), restoring)

    def _restore(
        self, request_id: str, request: NewRequest, sequence: CachedSequence
    ) -> Generator[None, None, Restored]:
        cache = self.cache
        reusable = sequence.tokens[:1] if request.is_scoring else sequence.tokens
        restored = yield from cache.restore(sequence, cache.match_prefix(reusable, request.allow_truncate))
        for proposer in self.proposers:
            proposer.begin(request_id, request, sequence)
            yield from proposer.restore(request_id)
        return restored

    def _for_chunk(self, row: Row, packing: Packing) -> ModelAdapter:
        """Return the model for a chunk of prefill. An image's features are dropped with the chunk that ends it."""
        running, end = self._running[row.request_id], row.start + row.num_tokens
        if not running.image or running.image[0].start >= end:
            return self._adapter
        assert self._model.vision and isinstance(self._adapter, DecoderAdapter)
        (image, features), config = running.image, self._model.vision.processor.config
        running.image = running.image if end < image.end else None
        return ImageChunk(self._adapter, config, running.request.prompt.images, image, features, packing)

    def _sample(self, step: Forward, hidden: mx.array, packing: Packing, in_flight: mx.array | None) -> SamplerOutput:
        if not step.samples:
            return SamplerOutput(mx.zeros(0), [])
        slots, wanted = [], []
        for number, (row, end) in enumerate(zip(step.rows, packing.bounds[1:], strict=True)):
            running = self._running[row.request_id]
            running.sampler.count(running.sequence.tokens)
            for num_drafts in range(len(row.draft_tokens) + 1):
                uncounted = None
                if running.sampler.params.has_penalty and (num_drafts or in_flight is not None):
                    drafts = row.draft_tokens[:num_drafts]
                    uncounted = mx.array(drafts, mx.uint32) if in_flight is None else in_flight[number : number + 1]
                slots.append(Slot(row.request_id, running.sampler, row.start + row.num_tokens + num_drafts, uncounted))
                wanted.append(end - 1 - len(row.draft_tokens) + num_drafts)
        output = SamplerOutput(
            self._adapter.head(hidden if len(wanted) == len(hidden) else hidden[mx.array(wanted, mx.uint32)]), slots
        )
        if step.is_prefill and not mx.isfinite(output.logits.max()).item():
            output.error = NotFinite(self._model.info.name)
        if any(row.is_constrained for row in step.rows):
            mx.async_eval(output.logits)
        else:
            output.sample({})
        return output

    def _score(self, step: Forward, hidden: mx.array, output: SamplerOutput) -> None:
        (row,) = step.rows
        request = self._running[row.request_id].request
        targets = request.prompt.tokens[row.start + 1 : row.start + row.num_tokens + 1]
        output.scores = score(self._adapter.head, hidden, targets, request.sampling.logprobs or 0, step.score_rows)
        if any(math.isnan(each.value) for each in output.scores):
            output.error = NotFinite(self._model.info.name)

    def _end_chunk(self, row: Row, packing: Packing, pacer: LayerPacer | None) -> None:
        sequence = self._running[row.request_id].sequence
        # A program has run all layers already, and after a short one the state is as it is in decoding.
        if not packing.is_fused or row.num_tokens > LAST_CHUNK:
            sequence.kv.compact()
        if pacer and not packing.is_fused:
            pacer.start_rest()
        sequence.kv.evaluate()
        if row.checkpoint:
            self.cache.checkpoint(sequence, row.checkpoint)
        for proposer in self.proposers:
            proposer.end_chunk(row)

    def _free_leftovers(self, kvs: list[KV], packing: Packing) -> None:
        self._num_steps += 1
        if self._num_steps % BLOCK == 0:
            batch.evaluate_soon(kvs)
            # The pool would never reuse the buffers of unfused attention, which have a new size at each step, or those
            # that the KV has outgrown. A card takes 20 ms to free the latter, so it leaves them to the pool's limit.
            if not packing.is_fused or self.cache.layout.is_on_host:
                mx.clear_cache()


def _known_tokens(rows: Sequence[Row], sequences: Sequence[CachedSequence]) -> mx.array:
    tokens: list[int] = []
    for row, sequence in zip(rows, sequences, strict=True):
        tokens += [*sequence.tokens[row.start : row.start + row.num_tokens], *row.draft_tokens]
    return mx.array(tokens, mx.uint32)

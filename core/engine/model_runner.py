"""Runs one loaded model: a chunk of one prompt, or a token for each row of a batch."""

import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from omlx.core.cache.checkpoints import CheckpointPlan
from omlx.core.cache.counts import Restored
from omlx.core.cache.keys import BLOCK
from omlx.core.cache.kv import KV
from omlx.core.cache.prefix_cache import PrefixCache, PrefixMatch
from omlx.core.cache.sequence import Sequence
from omlx.core.devices import metal
from omlx.core.devices.cuda import await_step
from omlx.core.engine.draft_model import DraftModelProposer
from omlx.core.engine.memory_model import LAST_CHUNK
from omlx.core.engine.request import Request
from omlx.core.engine.sampler import Sampler, SamplerOutput
from omlx.core.engine.scheduler import Batch
from omlx.core.engine.speculator import Speculator
from omlx.core.errors import NotFinite


@dataclass
class _Rows:
    """A batch's KV, and the draw that is still in flight."""

    kv: KV
    draw: SamplerOutput | None = None
    num_steps: int = 0


class ModelRunner:
    """If a method raises, the KV that it worked on is spoilt, and its requests must be dropped."""

    def __init__(
        self, model: nn.Module, cache: PrefixCache, draft: Callable[[Request], DraftModelProposer] | None = None
    ) -> None:
        self.cache = cache
        self._model = model
        self._sequences: dict[Request, Sequence] = {}
        self._restoring: dict[Request, Generator[None, None, Restored]] = {}
        self._samplers: dict[Request, Sampler] = {}
        self._draft = draft
        self._speculators: dict[Request, Speculator] = {}
        self._rows: dict[Batch, _Rows] = {}

    def begin(self, request: Request, plan: PrefixMatch) -> None:
        """`restore` must follow before anything else changes the cache."""
        self._sequences[request] = self.cache.begin(
            request.tokens, request.prompt, request.topic, not request.background
        )
        self._restoring[request] = self.cache.restore(self._sequences[request], request.prompt, plan)

    def restore(self, request: Request) -> Restored | None:
        """Restore one more piece of the prefix. The result comes with the last."""
        try:
            next(self._restoring[request])
        except StopIteration as done:
            del self._restoring[request]
            request.num_computed = self._sequences[request].length
            restored: Restored = done.value
            return restored
        return None

    def expect_branch(self, request: Request, position: int) -> None:
        self.cache.expect_branch(self._sequences[request], position)

    def marks(self, request: Request) -> dict[int, CheckpointPlan]:
        """The checkpoints that the request is yet to get."""
        return self._sequences[request].marks

    def next_chunk(self, request: Request, max_tokens: int) -> int:
        """How many tokens to prefill next. Chunks end on checkpoints."""
        remaining = request.num_remaining
        # A prompt that is sent again runs only its last token, which rounds differently alone than in a chunk.
        if request.max_tokens and remaining > (1 if request.sampling.is_seeded else LAST_CHUNK):
            remaining -= 1
        mark = self._sequences[request].next_mark() or len(request.tokens)
        return min(max_tokens, remaining, mark - request.num_computed)

    def forcing_fusion(self) -> AbstractContextManager[None]:
        return metal.forcing_fusion(self._model)

    def prefill(self, request: Request, num_tokens: int) -> None:
        """Run a chunk. The prompt's last one also gives the request its next token."""
        sequence, end = self._sequences[request], request.num_computed + num_tokens
        tokens = mx.array(request.tokens[request.num_computed : end].tolist(), mx.uint32)
        logits = self._model(tokens[None], cache=sequence.kv.layers)
        sequence.kv.advance(num_tokens)
        sequence.kv.compact()
        if request.max_tokens and end == len(request.tokens):
            sampler = self._samplers[request] = Sampler(request, logits.shape[-1])
            if not mx.isfinite(logits[:, -1].max()).item():
                request.outcome = NotFinite(request.model.info.name)
            SamplerOutput(logits[:, -1], [sampler], [end]).deliver()
            if (max_positions := request.model.memory.max_positions) > 1:
                draft = self._draft(request) if self._draft else None
                self._speculators[request] = Speculator(self._model, sampler, max_positions, draft)
        del logits
        sequence.kv.evaluate()
        request.num_computed = end
        if mark := sequence.marks.pop(end, None):
            self.cache.checkpoint(sequence, mark)

    def join(self, request: Request, batch: Batch) -> None:
        """Make a prefilled request the last row of the batch, which must be settled."""
        sequence = self._sequences[request]
        if batch in self._rows:
            self._rows[batch].kv.join(sequence.kv)
            sequence.kv, sequence.row = self._rows[batch].kv, len(batch.requests)
        else:
            self._rows[batch] = _Rows(sequence.kv)

    def must_grow(self, batch: Batch) -> bool:
        return self._rows[batch].kv.spare() == 0

    def grow(self, batch: Batch) -> None:
        self._rows[batch].kv.grow()

    def decode(self, batch: Batch) -> None:
        """Run a step. A lone request's may check several guessed tokens."""
        rows, request = self._rows[batch], batch.requests[0]
        speculator = self._speculators.get(request) if len(batch.requests) == 1 else None
        if speculator and (request.num_remaining > 1 or speculator.should_speculate()):
            self._deliver(rows)
            if request.is_over or speculator.step(rows.kv):
                return
        was_busy, started = rows.draw is not None, time.perf_counter()
        self._step(batch)
        if speculator:
            (speculator.stepped if was_busy else speculator.refilled)(time.perf_counter() - started)

    def sync(self, batch: Batch) -> None:
        """Deliver the draw in flight, so that rows can join or leave."""
        if rows := self._rows.get(batch):
            self._deliver(rows)
            if len(batch.requests) == 1 and (speculator := self._speculators.get(batch.requests[0])):
                speculator.catch_up(rows.kv)

    def leave(self, batch: Batch, leaving: list[Request]) -> None:
        """Give some rows of a settled batch KV of their own."""
        parts = self._rows[batch].kv.split([batch.requests.index(request) for request in leaving])
        for request, part in zip(leaving, parts, strict=True):
            self._sequences[request].kv, self._sequences[request].row = part, 0
        staying = [request for request in batch.requests if request not in leaving]
        for row, request in enumerate(staying):
            self._sequences[request].row = row
        if not staying:
            del self._rows[batch]

    def release(self, request: Request) -> None:
        """Hand a lone request's KV to the cache."""
        self.cache.release(self._sequences[request])
        self._forget(request, keep_draft=True)

    def drop(self, request: Request, batch: Batch | None = None) -> None:
        """Forget a request, and its batch's KV."""
        if sequence := self._forget(request, keep_draft=False):
            self.cache.discard(sequence)
        if batch:
            self._rows.pop(batch, None)

    def _step(self, batch: Batch) -> None:
        """Build the next step while the last one runs, and deliver that one's tokens while this one does."""
        rows, requests = self._rows[batch], batch.requests
        previous = rows.draw
        if previous and all(request.num_output + 1 >= request.max_tokens for request in requests):
            self._deliver(rows)
            return
        rows.kv.reserve(1)
        tokens = previous.tokens if previous else mx.array([request.tokens[-1] for request in requests], mx.uint32)
        logits = self._model(tokens[:, None], cache=rows.kv.layers)[:, -1]
        if previous:
            await_step(previous.tokens)
        if previous and any(request.is_constrained for request in requests):
            # A grammar needs the last token before it can mask the next.
            mx.async_eval(logits)
            previous.deliver()
        samplers = [self._samplers[request] for request in requests]
        for row, sampler in enumerate(samplers):
            sampler.observe(tokens, row)
        rows.draw = SamplerOutput(logits, samplers, [length + 1 for length in rows.kv.lengths])
        if previous:
            previous.deliver()
        self._advance(batch)

    def _deliver(self, rows: _Rows) -> None:
        if rows.draw:
            rows.draw.deliver()
            rows.draw = None

    def _advance(self, batch: Batch) -> None:
        rows = self._rows[batch]
        rows.kv.advance(1)
        for request in batch.requests:
            request.num_computed += 1
        rows.num_steps += 1
        if rows.num_steps % BLOCK == 0:
            # Some layers keep counters that no output depends on, whose lazy graphs would grow for ever.
            rows.kv.evaluate(wait=False)
            # Unfused attention frees buffers of a new size at each step, which the pool would never reuse.
            mx.clear_cache()

    def _forget(self, request: Request, keep_draft: bool) -> Sequence | None:
        if (speculator := self._speculators.pop(request, None)) and speculator.draft:
            speculator.draft.close(keep_draft)
        self._restoring.pop(request, None)
        self._samplers.pop(request, None)
        return self._sequences.pop(request, None)

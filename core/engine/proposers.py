"""Proposers of draft tokens: the interface, n-gram lookup and a draft model."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

import mlx.core as mx

from omlx.core.cache import batch, checkpoints
from omlx.core.cache.checkpoints import CheckpointPlan
from omlx.core.cache.kv import KV
from omlx.core.cache.prefix_cache import PrefixCache
from omlx.core.cache.sequence import CachedSequence
from omlx.core.devices.attention import Packing
from omlx.core.devices.device import limit_run_ahead
from omlx.core.engine.speculation import ngram_draft
from omlx.core.engine.step import Draft, DraftRequest, Forward, NewRequest, Row
from omlx.core.models.adapter import ModelAdapter
from omlx.core.models.batching import Batching

# One step of a prediction head: from a token and a hidden state for each request, to the next of both.
Guess = Callable[[mx.array, mx.array], tuple[mx.array, mx.array]]


class Proposer:
    """A source of draft tokens. The runner asks its proposers in order, and takes the first draft for each request."""

    # Where the proposer keeps KV of its own, if it has any.
    cache: PrefixCache | None = None

    def begin(self, request_id: str, request: NewRequest, target: CachedSequence) -> None:
        """Start following a request whose prefix has been restored. `target` is its sequence in the main model."""

    def restore(self, request_id: str) -> Iterator[None]:
        """Restore whatever the proposer needs before the request's prefill, yielding between pieces."""
        return iter(())

    def observe(self, step: Forward, tokens: mx.array, hidden: mx.array) -> set[str]:
        """See a step's tokens and hidden states, and return the requests for which a draft is sure to be ready."""
        return set()

    def end_chunk(self, row: Row) -> None:
        """Do the work for a chunk of prefill that was observed. The main model's KV has been evaluated by now."""

    def propose(self, requests: Sequence[DraftRequest]) -> dict[str, Draft]:
        """Return a draft for any of the requests."""
        raise NotImplementedError

    def release(self, request_id: str, keep: bool) -> None:
        """Stop following a request. Any KV goes to the cache if it is to be kept."""


def split_by_row(step: Forward, hidden: mx.array) -> Iterator[tuple[Row, mx.array]]:
    """Pair each row of a step with its hidden states. Nothing is evaluated."""
    ends = itertools.accumulate(row.num_positions for row in step.rows)
    return ((row, hidden[end - row.num_positions : end]) for row, end in zip(step.rows, ends, strict=True))


def draft_in_turn(
    requests: Sequence[DraftRequest], guess: Guess, states: list[mx.array], token_cost: float
) -> dict[str, Draft]:
    """Draft with a prediction head, from each request's newest token and the hidden state before it."""
    tokens, hidden = mx.array([each.tokens[-1] for each in requests], mx.uint32), mx.concatenate(states)
    guesses = []
    for _ in range(max(each.limit for each in requests)):
        previous, (tokens, hidden) = tokens, guess(tokens, hidden)
        guesses.append(tokens)
        mx.async_eval(tokens)
        limit_run_ahead(previous)
    rows = cast(list[list[int]], mx.stack(guesses, axis=1).tolist())
    return {each.request_id: Draft(row[: each.limit], token_cost) for each, row in zip(requests, rows, strict=True)}


class NgramProposer(Proposer):
    """Drafts what followed the last few tokens earlier in the prompt or the reply."""

    def propose(self, requests: Sequence[DraftRequest]) -> dict[str, Draft]:
        return {each.request_id: Draft(tokens) for each in requests if (tokens := ngram_draft(each.tokens, each.limit))}


@dataclass
class _Drafted:
    """A request as the draft model sees it. The draft's own sequence is made when the request starts to decode."""

    request: NewRequest
    target: CachedSequence
    sequence: CachedSequence
    restoring: Iterator[None] | None = None
    checkpoints: dict[int, CheckpointPlan] = field(default_factory=dict)

    @property
    def num_unread(self) -> int:
        return len(self.sequence.tokens) - self.sequence.length


class DraftModelProposer(Proposer):
    """Drafts with a small model, whose KV goes through the prefix cache like any other.

    It reads a long prompt `chunk` tokens at a time, between the main model's decoding steps. Both models have
    embeddings for `vocab_size` tokens, however each is padded.
    """

    cache: PrefixCache

    def __init__(self, model: ModelAdapter, cache: PrefixCache, vocab_size: int, token_cost: float, chunk: int) -> None:
        self.cache = cache
        self._model, self._vocab_size, self._token_cost, self._chunk = model, vocab_size, token_cost, chunk
        self._requests: dict[str, _Drafted] = {}

    def begin(self, request_id: str, request: NewRequest, target: CachedSequence) -> None:
        sequence = self.cache.begin(target.tokens[:], target.num_prompt, target.history_end, target.label, eager=True)
        drafted = self._requests[request_id] = _Drafted(request, target, sequence)
        drafted.restoring = self._restore(drafted)

    def restore(self, request_id: str) -> Iterator[None]:
        """Read a repeatable request's prompt now. The number of pieces depends on the cache, and must not show."""
        drafted = self._requests[request_id]
        while drafted.request.sampling.is_repeatable and not drafted.request.background and self._is_behind(drafted):
            self._read_piece(drafted)
            yield

    def observe(self, step: Forward, tokens: mx.array, hidden: mx.array) -> set[str]:
        rows = {row.request_id: self._requests[row.request_id] for row in step.rows if not step.is_prefill}
        for each in rows.values():
            each.sequence.tokens += each.target.tokens[len(each.sequence.tokens) :]
        if behind := next((each for each in rows.values() if self._is_behind(each)), None):
            self._read_piece(behind)
        return {request_id for request_id, each in rows.items() if not self._is_behind(each)}

    def propose(self, requests: Sequence[DraftRequest]) -> dict[str, Draft]:
        ready = [each for each in requests if not self._is_behind(self._requests[each.request_id])]
        groups = [ready] if ready and self.cache.layout.batching == Batching.PACKED else [[each] for each in ready]
        return {request_id: draft for group in groups for request_id, draft in self._draft(group).items()}

    def release(self, request_id: str, keep: bool) -> None:
        if drafted := self._requests.pop(request_id, None):
            drafted.restoring = None
            (self.cache.release if keep else self.cache.discard)(drafted.sequence)

    def _draft(self, requests: list[DraftRequest]) -> dict[str, Draft]:
        sequences = [self._requests[each.request_id].sequence for each in requests]
        num_drafts = max(each.limit for each in requests)
        for each, sequence in zip(requests, sequences, strict=True):
            sequence.tokens += each.tokens[len(sequence.tokens) :]
            self.cache.avoid_long_copy(sequence, len(sequence.tokens) - sequence.length + num_drafts - 1)
        unread = [sequence.tokens[sequence.length :].tolist() for sequence in sequences]
        kvs, tokens = [sequence.kv for sequence in sequences], [token for each in unread for token in each]
        drafts = [self._next_tokens(kvs, self._known(tokens), list(map(len, unread)))]
        known = [(kv.length, kv.state()) for kv in kvs]
        for _ in range(num_drafts - 1):
            mx.async_eval(drafts[-1])
            drafts.append(self._next_tokens(kvs, drafts[-1], [1] * len(kvs)))
            limit_run_ahead(drafts[-2])
        rows = cast(list[list[int]], mx.stack(drafts, axis=1).tolist())
        for kv, (length, state) in zip(kvs, known, strict=True):
            kv.rewind(length, state)
        return {
            each.request_id: Draft(row[: each.limit], self._token_cost)
            for each, row in zip(requests, rows, strict=True)
        }

    def _next_tokens(self, kvs: list[KV], tokens: mx.array, lengths: list[int]) -> mx.array:
        packing = Packing([kv.length for kv in kvs], lengths, is_evaluated=True)
        hidden = batch.forward(self._model, kvs, tokens, packing)
        last = hidden if len(hidden) == len(kvs) else hidden[mx.array(packing.bounds[1:], mx.uint32) - 1]
        return mx.argmax(self._model.head(last)[:, : self._vocab_size], axis=-1)

    def _is_behind(self, drafted: _Drafted) -> bool:
        # A sequence that has read nothing has no recurrent state, so it cannot be batched with one that has.
        most_unread = self._chunk if drafted.sequence.length else 1
        return bool(drafted.restoring or drafted.checkpoints) or drafted.num_unread > most_unread

    def _restore(self, drafted: _Drafted) -> Iterator[None]:
        sequence = drafted.sequence
        yield from self.cache.look_up(sequence.tokens)
        restored = yield from self.cache.restore(sequence, self.cache.match_prefix(sequence.tokens))
        if self.cache.has_checkpoints:
            plans = checkpoints.plan(drafted.request.prompt, sequence.length, restored.num_matched, self.cache.stride)
            drafted.checkpoints = {at: plan for at, plan in plans.items() if at < len(sequence.tokens)}

    def _read_piece(self, drafted: _Drafted) -> None:
        """Restore or compute one more piece of a request's context. The last token is left for `propose`."""
        if drafted.restoring:
            drafted.restoring = None if next(drafted.restoring, True) else drafted.restoring
            return
        sequence, start = drafted.sequence, drafted.sequence.length
        end = min(start + self._chunk, len(sequence.tokens) - 1, *drafted.checkpoints)
        tokens = self._known(sequence.tokens[start:end].tolist())
        batch.forward(self._model, [sequence.kv], tokens, Packing([start], [end - start]))
        sequence.kv.compact()
        sequence.kv.evaluate()
        if plan := drafted.checkpoints.pop(end, None):
            self.cache.checkpoint(sequence, plan)

    def _known(self, tokens: list[int]) -> mx.array:
        """Return the tokens, with the draft model's last in place of any that it lacks, such as an image's."""
        return mx.minimum(mx.array(tokens, mx.uint32), self._vocab_size - 1)

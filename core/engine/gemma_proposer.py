"""Drafts with Gemma 4's assistant, which reads the model's KV and so has nothing to prime or to cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from omlx.core.cache.sequence import CachedSequence
from omlx.core.devices.attention import Part, RaggedKV, attend_in_parts
from omlx.core.engine.proposers import Proposer, draft_in_turn, split_by_row
from omlx.core.engine.step import Draft, DraftRequest, Forward, NewRequest
from omlx.core.models.adapter import ModelAdapter
from omlx.core.models.gemma_assistant import GemmaAssistant


@dataclass(frozen=True)
class _LatestRow:
    """The model's hidden states from position `start` on."""

    start: int
    hidden: mx.array


class GemmaAssistantProposer(Proposer):
    """Every guess is made from one position: that of the newest token, which the model has not run yet."""

    def __init__(self, assistant: GemmaAssistant, model: ModelAdapter, token_cost: float) -> None:
        self._assistant, self._model, self._token_cost = assistant, model, token_cost
        self._targets: dict[str, CachedSequence] = {}
        self._latest: dict[str, _LatestRow] = {}

    def begin(self, request_id: str, request: NewRequest, target: CachedSequence) -> None:
        self._targets[request_id] = target

    def observe(self, step: Forward, tokens: mx.array, hidden: mx.array) -> set[str]:
        if not step.samples:
            return set()
        self._latest |= {row.request_id: _LatestRow(row.start, states) for row, states in split_by_row(step, hidden)}
        return {row.request_id for row in step.rows}

    def propose(self, requests: Sequence[DraftRequest]) -> dict[str, Draft]:
        if not requests:
            return {}
        kvs, states = [], []
        for each in requests:
            target, latest, length = self._targets[each.request_id], self._latest[each.request_id], len(each.tokens) - 1
            # The model's next step would drop the KV of rejected draft tokens anyway.
            target.advance([], length)
            kvs.append(target.kv)
            states.append(latest.hidden[length - 1 - latest.start][None])
        shared = {
            "full_attention": _readable([kv.last_full_layer() for kv in kvs]),
            "sliding_attention": _readable([[kv.last_window()] for kv in kvs]),
        }
        positions = mx.array([kv.length for kv in kvs])

        def guess(tokens: mx.array, hidden: mx.array) -> tuple[mx.array, mx.array]:
            return self._assistant(self._model.embed(tokens), hidden, shared, positions)

        return draft_in_turn(requests, guess, states, self._token_cost)

    def release(self, request_id: str, keep: bool) -> None:
        self._targets.pop(request_id, None)
        self._latest.pop(request_id, None)


def _readable(rows: list[list[Part]]) -> tuple[RaggedKV, RaggedKV]:
    """Return stand-ins for a layer's keys and values, with which each row's query attends to that row's parts."""

    def attend(queries: mx.array, scale: float, mask: object, sinks: mx.array | None) -> mx.array:
        pairs = zip(mx.split(queries, len(rows)), rows, strict=True)
        return mx.concatenate([attend_in_parts(query, parts, scale, None, sinks) for query, parts in pairs])

    return RaggedKV(attend), RaggedKV(attend)

"""Checks several guessed tokens of a lone request in one pass.

Each position is sampled as it would have been anyway, with its own noise, and a guess stands while it equals the
sample. So speculation changes no output, at any temperature, beyond rounding.

A pass rounds differently from a plain step. So for a request that must be repeatable, nothing that differs between two
runs, such as the clock or what was cached, decides when a pass is made or how wide it is.
"""

import time

import mlx.core as mx
import mlx.nn as nn

from omlx.core.cache.keys import BLOCK
from omlx.core.cache.kv import KV
from omlx.core.engine.draft_model import DraftModelProposer
from omlx.core.engine.request import Model
from omlx.core.engine.sampler import Sampler, SamplerOutput
from omlx.core.engine.speculation import STALL_STEPS, Costs, NgramProposer, SpeculationController


class Speculator:
    """State cannot be rewound by a few tokens, so after a wrong guess the KV lags, and the next pass makes that up."""

    def __init__(
        self, model: nn.Module, sampler: Sampler, max_positions: int, draft: DraftModelProposer | None
    ) -> None:
        self._controller = SpeculationController(max_positions - 1)
        self.draft = draft
        self._model = model
        self._sampler = sampler
        self._request = sampler.request
        self._max_positions = max_positions
        self._has_stalled = False
        self._proposer = NgramProposer(self._request.tokens)
        self._costs = _costs(self._request.model) if self._request.sampling.is_repeatable else None

    def stepped(self, seconds: float) -> None:
        """Note a plain step."""
        self._controller.stepped(1 if self._costs else seconds)

    def refilled(self, seconds: float) -> None:
        """Note a plain step that was built while the device stood idle. If `step` caused that, speculation pays."""
        if self._has_stalled:
            self._controller.stalled(STALL_STEPS if self._costs else seconds)
        self._has_stalled = False

    def should_speculate(self) -> bool:
        """Whether to wait for the token in flight and then call `step`."""
        return self._controller.allows and (self._is_draft_ready() or bool(self._proposer.propose(1)))

    def step(self, kv: KV) -> bool:
        """Give the request at least one token. False if a plain step would do as well, and nothing was run."""
        request, started, self._has_stalled = self._request, time.perf_counter(), True
        pending = request.tokens[request.num_computed :].tolist()
        kv.reserve(len(pending))
        # The buffers reach at least to the end of the block. How much further depends on who had them before.
        to_block_end = len(pending) + -len(request.tokens) % BLOCK
        room = min(self._max_positions, to_block_end) - len(pending)
        limit = min(self._controller.width, room, request.max_tokens - request.num_output - 1)
        draft_tokens, num_from_draft = self._propose(limit)
        if not draft_tokens and len(pending) == 1:
            return False
        before, state = request.num_computed, kv.state()
        logits = self._model(mx.array([pending + draft_tokens], mx.uint32), cache=kv.layers)[0, len(pending) - 1 :]
        kv.advance(len(pending) + len(draft_tokens))
        num_accepted = self._verify(logits, draft_tokens)
        if num_accepted < len(draft_tokens):
            kv.rewind(before if state else before + len(pending) + num_accepted, state)
        request.num_computed = kv.lengths[0]
        request.num_drafted += len(draft_tokens)
        request.num_accepted += num_accepted
        modelled = self._costs and self._costs.of_pass(len(pending) + len(draft_tokens), num_from_draft)
        self._controller.checked(len(draft_tokens), num_accepted, modelled or time.perf_counter() - started)
        return True

    def catch_up(self, kv: KV) -> None:
        """Feed all but the last token, as a plain step expects."""
        request = self._request
        if lagging := request.tokens[request.num_computed : -1].tolist():
            self._model(mx.array([lagging], mx.uint32), cache=kv.layers)
            kv.advance(len(lagging))
            request.num_computed += len(lagging)

    def _is_draft_ready(self) -> bool:
        """A draft reads the prompt a piece at each step, unless the number of pieces must not show in the reply."""
        while self.draft and not self.draft.catch_up():
            if not self._costs:
                return False
        return self.draft is not None

    def _propose(self, limit: int) -> tuple[list[int], int]:
        """The guesses, and how many of them the draft model made."""
        if limit < 1 or not self._controller.allows:
            return [], 0
        if (draft_tokens := self._proposer.propose(limit)) or not (self.draft and self._is_draft_ready()):
            return draft_tokens, 0
        draft_tokens = self.draft.propose(limit)
        return draft_tokens, len(draft_tokens)

    def _verify(self, logits: mx.array, draft_tokens: list[int]) -> int:
        """Deliver samples up to the first that is not its guess, and count the guesses that held."""
        request, sampler, first = self._request, self._sampler, len(self._request.tokens)
        draw = (
            None
            if sampler.is_sequential
            else SamplerOutput(logits, [sampler] * len(logits), range(first, first + len(logits)))
        )
        for row, guess in enumerate([*draft_tokens, None]):
            if draw:
                draw.deliver_row(row)
            else:
                sampler.observe(mx.array([request.tokens[-1]]), 0)
                SamplerOutput(logits[row : row + 1], [sampler], [first + row]).deliver()
            if request.is_over or request.tokens[-1] != guess:
                break
        return row


def _costs(model: Model) -> Costs:
    memory = model.memory
    if not model.draft:
        return Costs(memory.position_cost)
    draft = model.draft.memory
    # A step's time goes with the bytes of its weights or, where the host is the limit, with its layers.
    return Costs(memory.position_cost, max(draft.weights / memory.weights, 0.5 * draft.num_layers / memory.num_layers))

"""Checks several guessed tokens of a lone request in one pass.

Each position is sampled as it would have been anyway, with its own noise, and a guess stands while it equals the
sample. So speculation changes no output, at any temperature, beyond rounding.
"""

import time

import mlx.core as mx
import mlx.nn as nn

from omlx.core.cache.layers import KV
from omlx.core.engine.draft import Draft
from omlx.core.engine.sampling import Draw, Sampler
from omlx.core.engine.speculation import Lookup, Pacer


class Speculator:
    """State cannot be rewound by a few tokens, so after a wrong guess the KV lags, and the next pass makes that up."""

    def __init__(self, model: nn.Module, sampler: Sampler, max_positions: int, draft: Draft | None) -> None:
        self.pacer = Pacer(max_positions - 1)
        self.draft = draft
        self._model = model
        self._sampler = sampler
        self._request = sampler.request
        self._max_positions = max_positions
        self._lookup = Lookup(self._request.tokens)

    def is_hopeful(self) -> bool:
        """Whether to wait for the token in flight and then call `step`."""
        return self.pacer.allows and bool((self.draft and self.draft.catch_up()) or self._lookup.propose(1))

    def step(self, kv: KV) -> bool:
        """Give the request at least one token. False if a plain step would do as well, and nothing was run."""
        request, started = self._request, time.perf_counter()
        pending = request.tokens[request.num_computed :].tolist()
        kv.reserve(len(pending))
        room = min(self._max_positions, kv.spare()) - len(pending)
        guesses = self._guess(min(self.pacer.width, room, request.max_tokens - request.num_output - 1))
        if not guesses and len(pending) == 1:
            return False
        before, state = request.num_computed, kv.state()
        logits = self._model(mx.array([pending + guesses], mx.uint32), cache=kv.layers)[0, len(pending) - 1 :]
        kv.advance(len(pending) + len(guesses))
        num_accepted = self._verify(logits, guesses)
        if num_accepted < len(guesses):
            kv.rewind(before if state else before + len(pending) + num_accepted, state)
        request.num_computed = kv.lengths[0]
        request.num_drafted += len(guesses)
        request.num_accepted += num_accepted
        self.pacer.checked(len(guesses), num_accepted, time.perf_counter() - started)
        return True

    def catch_up(self, kv: KV) -> None:
        """Feed all but the last token, as a plain step expects."""
        request = self._request
        if lagging := request.tokens[request.num_computed : -1].tolist():
            self._model(mx.array([lagging], mx.uint32), cache=kv.layers)
            kv.advance(len(lagging))
            request.num_computed += len(lagging)

    def _guess(self, limit: int) -> list[int]:
        if limit < 1 or not self.pacer.allows:
            return []
        return self._lookup.propose(limit) or (self.draft.propose(limit) if self.draft else [])

    def _verify(self, logits: mx.array, guesses: list[int]) -> int:
        """Deliver samples up to the first that is not its guess, and count the guesses that held."""
        request, sampler, first = self._request, self._sampler, len(self._request.tokens)
        draw = (
            None if sampler.is_sequential else Draw(logits, [sampler] * len(logits), range(first, first + len(logits)))
        )
        for row, guess in enumerate([*guesses, None]):
            if draw:
                draw.deliver_row(row)
            else:
                sampler.observe(mx.array([request.tokens[-1]]), 0)
                Draw(logits[row : row + 1], [sampler], [first + row]).deliver()
            if request.is_over or request.tokens[-1] != guess:
                break
        return row

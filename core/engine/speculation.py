"""When to speculate, and how many draft tokens to ask for.

Each position of a pass is sampled as it would have been anyway, with its own noise, and a draft token is accepted while
it equals the sample. So speculation changes no output, at any temperature, beyond rounding.

A pass rounds differently from a plain step. So for a lone request that must be repeatable, costs come from a formula.
Nothing that differs between two runs, such as the clock or the cache, then decides when a pass is made.
"""

import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import cycle, islice, takewhile
from weakref import WeakKeyDictionary

from omlx.core.cache.keys import BLOCK, TOKEN_BYTES, Tokens
from omlx.core.engine.request import Request
from omlx.core.engine.step import Row
from omlx.core.types.images import is_image_id

# A longer match is likelier to be the passage that is being copied.
_NGRAM_LENGTHS = (3, 6, 16)
_FIRST_WIDTH = 4
# The share of decoding's time that failed speculation may cost.
_ALLOWANCE = 0.007
# The next four are in plain steps. This is what a pass loses by waiting for the token in flight.
_STALL = 0.3
# One wait that finds nothing to draft must not turn speculation off just before a copied passage.
_OVERDRAFT = 0.5
# About what a short pass loses if its drafts are wrong.
_SAVINGS = 1.0
# The most that one pass may gain or lose, since a kernel's compiling says nothing about the next pass.
_MAX_BALANCE = 12


def ngram_draft(tokens: Tokens, limit: int, lengths: Sequence[int] = _NGRAM_LENGTHS) -> list[int]:
    """Find the latest earlier place where the last few tokens occur, and return what followed them there.

    If that runs into the end of the text, the text is repeating itself, and the draft goes on repeating it.
    """
    data, end = tokens.tobytes(), 0
    for length in lengths:
        suffix, stop = data[-length * TOKEN_BYTES :], len(data) - TOKEN_BYTES
        # The bytes may also match across the borders of tokens.
        while (start := data.rfind(suffix, 0, stop)) > 0 and start % TOKEN_BYTES:
            stop = start + len(suffix) - 1
        if start < 0:
            break
        end = start // TOKEN_BYTES + length
    following = islice(cycle(tokens[end : end + limit]), limit) if end else ()
    return list(takewhile(lambda token: not is_image_id(token), following))


class SpeculationController:
    """Turns speculation off for one request while it has cost more time than it saved. Time is in plain steps."""

    def __init__(self) -> None:
        self.width = _FIRST_WIDTH
        self._balance = 0.0
        self._was_copying = False

    @property
    def allows(self) -> bool:
        return self._balance >= -_OVERDRAFT

    @property
    def ngram_lengths(self) -> Sequence[int]:
        """The lengths of match that are worth a pass.

        In prose the shortest is usually chance. It is tried just after copying, or once its loss has been saved up.
        """
        return _NGRAM_LENGTHS if self._was_copying or self._balance >= _SAVINGS else _NGRAM_LENGTHS[1:]

    def credit(self, steps: float) -> None:
        self._balance = min(_MAX_BALANCE, self._balance + max(-_MAX_BALANCE, steps))

    def adapt_width(self, num_drafted: int, num_accepted: int) -> None:
        if num_drafted:
            self._was_copying = num_accepted > 1
            self.width = min(BLOCK, 2 * self.width) if num_accepted == num_drafted else max(2, num_accepted + 1)


_controllers: WeakKeyDictionary[Request, SpeculationController] = WeakKeyDictionary()


class BatchSpeculation:
    """Chooses the requests of a batch that speculate, and charges each for the time that this costs the batch."""

    def __init__(self) -> None:
        self._plain_seconds: deque[float] = deque(maxlen=7)
        self._num_rows = 0
        # The requests for whose sake the next step will not overlap the previous one.
        self._stalled_by: set[Request] = set()

    def choose(self, requests: list[Request]) -> dict[Request, int]:
        """Return the requests that should get draft tokens now, with the most that each may have."""
        if len(self._plain_seconds) < 2 or len(requests) != self._num_rows:
            return {}
        chosen = {
            request: limit
            for request in requests
            if _controller(request).allows
            and (limit := _limit(request)) > 0
            and (request.can_draft or ngram_draft(request.tokens, 1, _controller(request).ngram_lengths))
        }
        self._stalled_by |= chosen.keys()
        return chosen

    def record(self, rows: Mapping[Request, tuple[Row, int]], seconds: float, was_overlapped: bool) -> None:
        """Account for a step, given each request's row and the number of its draft tokens that were accepted."""
        if len(rows) != self._num_rows:
            self._num_rows = len(rows)
            self._plain_seconds.clear()
        extra = {request: row.num_positions - 1 for request, (row, _) in rows.items() if row.num_positions > 1}
        payers = extra or ({} if was_overlapped else dict.fromkeys(self._stalled_by & rows.keys(), 1))
        if not was_overlapped:
            self._stalled_by = set(extra)
        if not payers:
            self._plain_seconds.append(seconds)
            for request in rows:
                _controller(request).credit(_ALLOWANCE / len(rows))
            return
        loss = self._loss(rows, seconds)
        for request, share in payers.items():
            row, num_accepted = rows[request]
            # A plain step gives every row a token, so one row's extra token is worth only a part of a step.
            _controller(request).credit(num_accepted / len(rows) - loss * share / sum(payers.values()))
            _controller(request).adapt_width(len(row.draft_tokens), num_accepted)

    def _loss(self, rows: Mapping[Request, tuple[Row, int]], seconds: float) -> float:
        """Return how much longer a step took than a plain one, in plain steps."""
        if self._plain_seconds and not (len(rows) == 1 and next(iter(rows)).sampling.is_repeatable):
            return seconds / statistics.median_low(self._plain_seconds) - 1
        return _STALL + sum(
            (row.num_positions - 1) * request.model.memory.position_cost
            + (len(row.draft_tokens) * request.draft.token_cost if request.draft else 0)
            for request, (row, _) in rows.items()
        )


def _controller(request: Request) -> SpeculationController:
    return _controllers.setdefault(request, SpeculationController())


def _limit(request: Request) -> int:
    """Return the most draft tokens for a request's next row. They never make its KV buffers grow."""
    room = request.model.memory.max_positions - request.num_remaining
    return min(
        _controller(request).width, room, -len(request.tokens) % BLOCK, request.max_tokens - request.num_output - 1
    )

"""Replies from omlx's engine and from stock mlx-lm, and how far two of them differ."""

import math
import queue
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

from omlx.core.config.settings import Settings
from omlx.core.engine.request import Request
from omlx.core.service.service import Service
from omlx.core.types.conversation import Conversation, Message
from omlx.core.types.events import Event, Failed, Logprob, Token
from omlx.core.types.requests import Caller, GenerateRequest

_NUM_TOP = 5
_PATIENCE_SECONDS = 300


@dataclass
class RecordedReply:
    """`widest` is the most requests that shared a batch with this one."""

    request: Request
    logprobs: list[Logprob]
    widest: int = 0


class Asker:
    """Puts greedy questions to one model, through the same service as the server does."""

    def __init__(self, service: Service, folder: Path) -> None:
        self.loop = service.engine.loop
        self._service = service
        self._folder = folder

    def ask(self, *texts: str, max_tokens: int = 12, **sampling: Any) -> RecordedReply:
        """The user and the assistant take turns."""
        return self.ask_together([texts], max_tokens, **sampling)[0]

    def ask_together(
        self, conversations: Sequence[Sequence[str]], max_tokens: int, **sampling: Any
    ) -> list[RecordedReply]:
        endings: queue.SimpleQueue[Event] = queue.SimpleQueue()
        answers = [self._prepare(texts, max_tokens, sampling, endings) for texts in conversations]
        # They all arrive between the same two steps.
        self._service.engine.call(lambda loop: loop.scheduler.waiting.extend(each.request for each in answers)).result()
        for _ in answers:
            if isinstance(ending := endings.get(timeout=_PATIENCE_SECONDS), Failed):
                raise ending.error
        return answers

    def _prepare(
        self, texts: Sequence[str], max_tokens: int, sampling: Mapping[str, Any], endings: queue.SimpleQueue[Event]
    ) -> RecordedReply:
        messages = (Message("assistant" if number % 2 else "user", text) for number, text in enumerate(texts))
        sampling = {"temperature": 0, "logprobs": _NUM_TOP, "ignore_eos": True, **sampling}
        query = GenerateRequest(str(self._folder), Conversation(tuple(messages)), max_tokens, sampling)
        answer = RecordedReply(self._service.prepare(query, Caller("self-test", is_owner=True))[1][0], [])

        def emit(event: Event) -> None:
            if not isinstance(event, Token):
                endings.put(event)
            elif event.logprob:
                answer.logprobs.append(event.logprob)
                batches = (batch.requests for batch in self.loop.scheduler.batches if answer.request in batch.requests)
                answer.widest = max(answer.widest, *map(len, batches), 1)

        answer.request.emit = emit
        return answer


@contextmanager
def engine(folder: Path, **settings: Any) -> Iterator[Asker]:
    service = Service(Settings(**settings))
    try:
        yield Asker(service, folder)
    finally:
        service.stop()


def stock_reply(model: nn.Module, like: RecordedReply) -> list[Logprob]:
    """What mlx-lm's own modules and loop answer to the same prompt."""
    prompt, found = mx.array(like.request.prompt.tokens), []
    for token, row in generate_step(prompt, model, max_tokens=len(like.logprobs)):
        values: list[float] = row.tolist()
        top = sorted(enumerate(values), key=lambda pair: -pair[1])[:_NUM_TOP]
        found.append(Logprob(token, values[token], tuple(top)))
    return found


def stock_speed(folder: Path, like: RecordedReply) -> float:
    """The tokens per second at which mlx-lm's own loop decodes as long a reply."""
    steps = generate_step(
        mx.array(like.request.prompt.tokens), load_model(folder)[0], max_tokens=like.request.num_output
    )
    first, *later = (time.perf_counter() for _ in steps)
    return len(later) / (later[-1] - first)


def difference(ours: Sequence[Logprob], theirs: Sequence[Logprob]) -> float:
    """The largest gap between the log-probabilities of two replies.

    Rounding may turn a near tie the other way. The contexts differ after that, so the comparison ends there.
    """
    if len(ours) != len(theirs):
        return math.inf
    gaps = []
    for one, other in zip(ours, theirs, strict=True):
        known = dict(other.top)
        gaps += [abs(value - known[token]) for token, value in one.top if token in known] or [math.inf]
        gaps.append(abs(one.value - other.value))
        if one.token != other.token:
            break
    return max(gaps) if gaps and not any(map(math.isnan, gaps)) else math.inf

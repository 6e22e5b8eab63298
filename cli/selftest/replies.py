"""Replies from omlx's engine and from stock mlx-lm, and how far two of them differ."""

import asyncio
import math
import time
from collections.abc import Iterator, Sequence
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
from omlx.core.types.events import Logprob, Token
from omlx.core.types.requests import Caller, GenerateRequest

_NUM_TOP = 5
_PATIENCE_SECONDS = 300


@dataclass
class RecordedReply:
    request: Request
    logprobs: list[Logprob]


class Asker:
    """Puts greedy questions to one model, through the same service as the server does."""

    def __init__(self, service: Service, folder: Path) -> None:
        self._service = service
        self._folder = folder

    def status(self) -> dict[str, Any]:
        return self._service.admin.status()

    def ask(self, *texts: str, max_tokens: int = 12, **sampling: Any) -> RecordedReply:
        """The user and the assistant take turns in `texts`."""
        return self.ask_together([texts], max_tokens, **sampling)[0]

    def ask_together(
        self, conversations: Sequence[Sequence[str]], max_tokens: int, **sampling: Any
    ) -> list[RecordedReply]:
        sampling = {"temperature": 0, "logprobs": _NUM_TOP, "ignore_eos": True, **sampling}
        queries = [
            GenerateRequest(str(self._folder), _conversation(texts), max_tokens, sampling) for texts in conversations
        ]
        generation = self._service.generate(queries, Caller("self-test", is_owner=True))
        replies = [RecordedReply(request, []) for request in generation.requests]

        async def record() -> None:
            async for news in generation.events():
                if news and isinstance(news[1], Token) and news[1].logprob:
                    replies[news[0]].logprobs.append(news[1].logprob)

        asyncio.run(asyncio.wait_for(record(), _PATIENCE_SECONDS))
        return replies


def _conversation(texts: Sequence[str]) -> Conversation:
    return Conversation(
        tuple(Message("assistant" if number % 2 else "user", text) for number, text in enumerate(texts))
    )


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

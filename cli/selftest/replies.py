"""Gets replies from omlx's engine and from stock mlx-lm, and measures how much two replies differ."""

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

from omlx.core.config.settings import Settings
from omlx.core.engine.request import Request
from omlx.core.service.service import Service
from omlx.core.types.conversation import Conversation, Message
from omlx.core.types.events import Logprob, Token
from omlx.core.types.requests import Caller, GenerateRequest

_NUM_TOP = 5
_TIMEOUT_SECONDS = 300


@dataclass
class RecordedReply:
    request: Request
    logprobs: list[Logprob]


class EngineUnderTest:
    """Sends greedy requests to one model, through the same service that the server uses."""

    def __init__(self, service: Service, folder: Path) -> None:
        self._service = service
        self._folder = folder

    def status(self) -> dict[str, Any]:
        return self._service.admin.status()

    def ask(self, *texts: str, max_tokens: int = 12, **sampling: Any) -> RecordedReply:
        """Return the reply to a conversation in which `texts` alternate between the user and the assistant."""
        return self.ask_together([texts], max_tokens, **sampling)[0]

    def ask_together(
        self, conversations: Sequence[Sequence[str]], max_tokens: int, **sampling: Any
    ) -> list[RecordedReply]:
        sampling = {"temperature": 0, "logprobs": _NUM_TOP, "ignore_eos": True, **sampling}
        requests = [
            GenerateRequest(str(self._folder), _conversation(texts), max_tokens, sampling) for texts in conversations
        ]
        generation = self._service.generate(requests, Caller("self-test", is_owner=True))
        replies = [RecordedReply(request, []) for request in generation.requests]

        async def record() -> None:
            async for item in generation.events():
                match item:
                    case (choice, Token(logprob=Logprob() as logprob)):
                        replies[choice].logprobs.append(logprob)

        asyncio.run(asyncio.wait_for(record(), _TIMEOUT_SECONDS))
        return replies


def _conversation(texts: Sequence[str]) -> Conversation:
    return Conversation(
        tuple(Message("assistant" if number % 2 else "user", text) for number, text in enumerate(texts))
    )


@contextmanager
def engine(folder: Path, **settings: Any) -> Iterator[EngineUnderTest]:
    service = Service(Settings(**settings))
    try:
        yield EngineUnderTest(service, folder)
    finally:
        service.stop()


def stock_reply(model: nn.Module, reference: RecordedReply) -> list[Logprob]:
    """Return the log-probabilities of mlx-lm's own reply to the reference's prompt."""
    prompt, logprobs = mx.array(reference.request.prompt.tokens), []
    for token, row in generate_step(prompt, model, max_tokens=len(reference.logprobs)):
        values: list[float] = row.tolist()
        top = sorted(enumerate(values), key=lambda pair: -pair[1])[:_NUM_TOP]
        logprobs.append(Logprob(token, values[token], tuple(top)))
    return logprobs


def stock_speed(model: nn.Module, reference: RecordedReply) -> float:
    """Return the tokens per second at which mlx-lm's own loop decodes a reply as long as the reference."""
    steps = generate_step(mx.array(reference.request.prompt.tokens), model, max_tokens=reference.request.num_output)
    first, *later = (time.perf_counter() for _ in steps)
    return len(later) / (later[-1] - first)


def difference(ours: Sequence[Logprob], theirs: Sequence[Logprob]) -> float:
    """Return the largest gap between the log-probabilities of two replies.

    Rounding may break a near tie differently. The contexts differ after that, so the comparison ends there.
    """
    if len(ours) != len(theirs):
        return math.inf
    gaps = []
    for one, other in zip(ours, theirs, strict=True):
        other_top = dict(other.top)
        gaps += [abs(value - other_top[token]) for token, value in one.top if token in other_top] or [math.inf]
        gaps.append(abs(one.value - other.value))
        if one.token != other.token:
            break
    return max(gaps) if gaps and not any(map(math.isnan, gaps)) else math.inf

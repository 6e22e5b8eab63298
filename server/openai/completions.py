"""POST /v1/completions: raw text in and out, with no template."""

import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from omlx.core.errors import InvalidRequest
from omlx.core.types.deltas import Text
from omlx.core.types.events import Finished, Token
from omlx.core.types.requests import GenerateRequest
from omlx.server.openai.common import MAX_CHOICES, CompletionFields, error_body, logprob_body, usage_body
from omlx.server.schema import caller_of, read_body
from omlx.server.streaming import Frame, ResponseContext, respond

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(CompletionFields):
    prompt: str | list[int] | list[str] | list[list[int]]
    echo: bool | None = None
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    suffix: str | None = None
    best_of: int | None = None

    def queries(self) -> list[GenerateRequest]:
        num_choices, prompts = self.n or 1, self._prompts()
        self.refuse("suffix", "Put the model's own fill-in-the-middle tokens in the prompt.")
        if self.best_of not in (None, 1, num_choices):
            self.refuse("best_of", "Ask for n choices with logprobs, and pick one.")
        if self.echo and self.logprobs is not None:
            raise InvalidRequest("echo: omlx has no log-probabilities for a prompt. Drop echo or logprobs.", "echo")
        if len(prompts) * num_choices > MAX_CHOICES:
            raise InvalidRequest(f"prompt: a request may have {MAX_CHOICES} choices in all. Split it.", "prompt")
        max_tokens, sampling = self.max_tokens or _DEFAULT_MAX_TOKENS, self.sampling(self.logprobs)
        shared = max_tokens, sampling, self.stops(), num_choices, self.no_store
        return [GenerateRequest(self.model or "", prompt, *shared) for prompt in prompts]

    def _prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else [*self.prompt]


async def create(http: Request) -> Response:
    caller = caller_of(http)
    body = await read_body(http, CompletionRequest)
    return await respond(http, caller, body.queries(), functools.partial(CompletionWriter, body), bool(body.stream))


@dataclass
class _TextChoice:
    """`offset` is where the next token starts, in characters from the start of the prompt."""

    offset: int
    text: list[str] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    finished: Finished | None = None


class CompletionWriter:
    def __init__(self, request: CompletionRequest, accepted: ResponseContext) -> None:
        self._request = request
        self._chat = accepted.chat
        self._prompts = [prompt.text or accepted.chat.decode(prompt.tokens) for prompt in accepted.prompts]
        self._choices = [_TextChoice(len(prompt)) for prompt in self._prompts]
        self._head = {
            "id": f"cmpl-{accepted.id}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": accepted.model,
        }

    def start(self) -> Iterator[Frame]:
        for number, prompt in enumerate(self._prompts if self._request.echo else ()):
            self._choices[number].text.append(prompt)
            yield self._chunk(number, prompt)

    def token(self, choice: int, event: Token) -> Iterator[Frame]:
        state = self._choices[choice]
        state.text.append("".join(delta.text for delta in event.deltas if isinstance(delta, Text)))
        logprobs = []
        if event.logprob:
            logprobs.append(logprob_body(self._chat, event.logprob) | {"offset": state.offset})
            # A byte of the form 10xxxxxx starts no character.
            state.offset += sum(byte >> 6 != 0b10 for byte in self._chat.token_bytes(event.logprob.token))
        state.logprobs += logprobs
        yield self._chunk(choice, state.text[-1], logprobs)

    def finish(self, choice: int, event: Finished) -> Iterator[Frame]:
        self._choices[choice].finished = event
        yield self._chunk(choice, "")

    def heartbeat(self) -> Iterator[Frame]:
        yield self._chunk(next(number for number, choice in enumerate(self._choices) if not choice.finished), "")

    def end(self) -> Iterator[Frame]:
        if self._request.streams_usage:
            yield {**self._head, "choices": [], "usage": self._usage()}
        yield "[DONE]"

    def fail(self, error: Exception) -> Iterator[Frame]:
        yield error_body(error)

    def body(self) -> dict[str, Any]:
        choices = [self._choice(number, "".join(c.text), c.logprobs) for number, c in enumerate(self._choices)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def _chunk(self, number: int, text: str, logprobs: list[dict[str, Any]] | None = None) -> Frame:
        return {**self._head, "choices": [self._choice(number, text, logprobs or [])]}

    def _choice(self, number: int, text: str, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
        finished = self._choices[number].finished
        columns = None if self._request.logprobs is None else _columns(logprobs)
        return {"index": number, "text": text, "logprobs": columns, "finish_reason": finished and finished.reason}

    def _usage(self) -> dict[str, Any]:
        return usage_body([choice.finished.usage for choice in self._choices if choice.finished], self._request.n or 1)


def _columns(logprobs: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "tokens": [entry["token"] for entry in logprobs],
        "token_logprobs": [entry["logprob"] for entry in logprobs],
        "top_logprobs": [{top["token"]: top["logprob"] for top in (*e["top_logprobs"], e)} for e in logprobs],
        "text_offset": [entry["offset"] for entry in logprobs],
    }

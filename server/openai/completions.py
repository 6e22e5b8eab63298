"""POST /v1/completions, which continues raw text without a chat template."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from omlx.core.errors import InvalidRequest
from omlx.core.service.generation import Generation
from omlx.core.types.events import Text, Token
from omlx.core.types.requests import GenerateRequest
from omlx.server.openai.common import MAX_CHOICES, ChoiceSerializer, CompletionFields, NumLogprobs, logprob_body
from omlx.server.schema import get_caller, read_body
from omlx.server.streaming import Frame, respond

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(CompletionFields):
    prompt: str | list[int] | list[str] | list[list[int]]
    echo: bool | None = None
    logprobs: NumLogprobs | None = None
    suffix: str | None = None
    best_of: int | None = None

    def to_requests(self) -> list[GenerateRequest]:
        num_choices, prompts = self.n or 1, self._prompts()
        self.reject_if_set("suffix", "Put the model's own fill-in-the-middle tokens in the prompt.")
        if self.best_of not in (None, 1, num_choices):
            self.reject_if_set("best_of", "Ask for n choices with logprobs, and pick one.")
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
    caller = get_caller(http)
    body = await read_body(http, CompletionRequest)
    return await respond(
        http, caller, body.to_requests(), functools.partial(CompletionSerializer, body), bool(body.stream)
    )


@dataclass
class _TextChoice:
    """The output of one choice so far. `offset` is the next token's position, in characters from the prompt's start."""

    offset: int
    text: list[str] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list)


class CompletionSerializer(ChoiceSerializer):
    id_prefix = "cmpl-"
    chunk_object = body_object = "text_completion"

    def __init__(self, body: CompletionRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        self._body = body
        self._prompts = [prompt.text or self._handle.chat.decode(prompt.tokens) for prompt in generation.prompts]
        self._choices = [_TextChoice(len(prompt)) for prompt in self._prompts]

    def start(self) -> Iterator[Frame]:
        for choice, prompt in enumerate(self._prompts if self._body.echo else ()):
            self._choices[choice].text.append(prompt)
            yield self._chunk(choice, text=prompt)

    def token(self, choice: int, event: Token) -> Iterator[Frame]:
        state = self._choices[choice]
        state.text.append("".join(delta.text for delta in event.deltas if isinstance(delta, Text)))
        logprobs = []
        if event.logprob:
            logprobs.append(logprob_body(self._handle, event.logprob) | {"offset": state.offset})
            # In UTF-8, a byte of the form 10xxxxxx continues a character.
            state.offset += sum(byte >> 6 != 0b10 for byte in self._handle.chat.token_bytes(event.logprob.token))
        state.logprobs += logprobs
        yield self._chunk(choice, **self._text_fields(state.text[-1], logprobs))

    def _empty_delta(self) -> dict[str, Any]:
        return self._text_fields("", [])

    def _content(self, choice: int) -> dict[str, Any]:
        return self._text_fields("".join(self._choices[choice].text), self._choices[choice].logprobs)

    def _text_fields(self, text: str, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
        return {"text": text, "logprobs": None if self._body.logprobs is None else _columns(logprobs)}


def _columns(logprobs: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "tokens": [entry["token"] for entry in logprobs],
        "token_logprobs": [entry["logprob"] for entry in logprobs],
        "top_logprobs": [{top["token"]: top["logprob"] for top in (*e["top_logprobs"], e)} for e in logprobs],
        "text_offset": [entry["offset"] for entry in logprobs],
    }

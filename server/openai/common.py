"""What OpenAI's protocols share: errors, sampling fields and usage."""

from typing import Annotated, Any

from pydantic import Field, StringConstraints

from omlx.core.engine.events import Usage
from omlx.core.errors import ContextOverflow, InvalidRequest, ModelNotFound
from omlx.server.wire import Body, message_of, status_of

MAX_CHOICES = 128

TokenId = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}$")]
Stop = Annotated[str, StringConstraints(max_length=1024)]


class StreamOptions(Body):
    include_usage: bool | None = None


class Generation(Body):
    """The fields of Chat Completions and Completions alike, with those that local servers add."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=64)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = None

    def sampling(self, logprobs: int | None) -> dict[str, Any]:
        names = ("seed", "temperature", "top_p", "top_k", "min_p")
        penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
        bias = {int(token): value for token, value in (self.logit_bias or {}).items()}
        return {
            **{name: getattr(self, name) for name in (*names, *penalties)},
            "logit_bias": bias,
            "logprobs": logprobs,
        }

    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


def error_body(error: Exception) -> dict[str, Any]:
    message, code = message_of(error), None
    if isinstance(error, ContextOverflow):
        # Agents look for these words, and compact when they find them.
        code = "context_length_exceeded"
        message = (
            f"This model's maximum context length is {error.limit} tokens. However, your messages resulted in "
            f"{error.num_tokens} tokens, which leaves no room for a reply. {error.advice}"
        )
    elif isinstance(error, ModelNotFound):
        code = "model_not_found"
    return {
        "error": {
            "message": message,
            "type": "invalid_request_error" if status_of(error) < 500 else "server_error",
            "param": error.field if isinstance(error, InvalidRequest) else None,
            "code": code,
        }
    }


def usage_body(choices: list[Usage]) -> dict[str, Any]:
    """The prompt counts once. Its figures are those of the choice that answered first."""
    first = min(choices, key=lambda usage: usage.time_to_first_token)
    num_output = sum(usage.output_tokens for usage in choices)
    return {
        "prompt_tokens": first.prompt_tokens,
        "completion_tokens": num_output,
        "total_tokens": first.prompt_tokens + num_output,
        "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in choices)},
        "time_to_first_token": round(first.time_to_first_token, 4),
        "prompt_tokens_per_second": round(first.prefill_tokens_per_second, 2),
        "generation_tokens_per_second": round(first.decode_tokens_per_second, 2),
    }

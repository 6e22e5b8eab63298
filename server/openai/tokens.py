"""POST /tokenize and /detokenize. Neither loads a model's weights."""

from typing import Annotated

from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from omlx.core.errors import InvalidRequest
from omlx.core.service.handle import ModelHandle
from omlx.core.types.conversation import Conversation
from omlx.server.openai.chat_schema import ChatMessage, ChatRequest
from omlx.server.schema import Body, Json, is_owner, read_body, service_of


class Tokenize(ChatRequest):
    """Raw text, which vLLM calls `prompt` and llama.cpp `content`, or a request of Chat Completions."""

    messages: list[ChatMessage] = Field(default=[])
    prompt: str | None = None
    content: str | None = None

    def source(self) -> Conversation | str:
        given = [text for text in (self.prompt, self.content) if text is not None]
        if len(given) + bool(self.messages) != 1:
            raise InvalidRequest("Send either prompt or messages.", "prompt")
        if given and self.add_special_tokens is False:
            raise InvalidRequest("add_special_tokens: raw text always gets them. Leave it out.", "add_special_tokens")
        return given[0] if given else self.conversation()


class Detokenize(Body):
    model: str | None = None
    tokens: Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=2**21)]


async def tokenize(http: Request) -> Json:
    body = await read_body(http, Tokenize)
    handle, tokens = await run_in_threadpool(lambda: tokens_of(http, body.model, body.source()))
    return Json({"tokens": tokens, "count": len(tokens), "max_model_len": handle.model.window})


async def detokenize(http: Request) -> Json:
    body = await read_body(http, Detokenize)
    text = await run_in_threadpool(_decode, http, body)
    return Json({"prompt": text, "content": text})


def tokens_of(http: Request, model: str | None, source: Conversation | str) -> tuple[ModelHandle, list[int]]:
    """The prompt that a request would be given, whether or not it fits the window."""
    service = service_of(http)
    handle = service.registry.open(model or "", is_owner(http))
    return handle, service.prompt(handle, source).tokens


def _decode(http: Request, body: Detokenize) -> str:
    chat = service_of(http).registry.open(body.model or "", is_owner(http)).chat
    if (largest := max(body.tokens, default=0)) >= chat.vocab_size:
        problem = f"tokens: {largest} is not a token of this model, whose ids are 0 to {chat.vocab_size - 1}."
        raise InvalidRequest(problem, "tokens")
    return chat.decode(body.tokens)

"""POST /v1/embeddings, as OpenAI defines it, with `truncate`."""

import base64
import contextlib
import threading
from array import array
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from omlx.core.embeddings.encoder_text import Tokens
from omlx.core.errors import InvalidRequest
from omlx.core.service.embedding import EmbeddingRun
from omlx.core.service.handle import ModelHandle
from omlx.server.schema import Body, Json, is_owner, read_body, service_of
from omlx.server.streaming import CLIENT_CLOSED, unless_disconnected

MAX_INPUTS = 2048
MAX_TOKENS = 2**22
_SEND_TEXT = "Send text instead: in LangChain, set check_embedding_ctx_length=False."

# Gives the model and its inputs, which are tokenised as they are read.
Prepare = Callable[[], tuple[ModelHandle, Iterable[Tokens]]]


class EmbeddingBody(Body):
    """What the requests to embed and to rerank share."""

    model: str | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: int | None = None

    def open(self, http: Request, kind: Literal["embedding", "reranker"]) -> ModelHandle:
        self.refuse("truncate_prompt_tokens", "Set `truncate` to cut inputs at the model's limit.")
        return service_of(http).registry.open(self.model or "", is_owner(http), kind)


class Embed(EmbeddingBody):
    input: str | list[str] | list[int] | list[list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    own_token_ids: bool | None = None

    def items(self) -> list[Any]:
        """Either all texts or all lists of token ids."""
        if not self.input and self.input != "":
            raise InvalidRequest("input: The list is empty. Send at least one text.", "input")
        items = [self.input] if isinstance(self.input, str) or isinstance(self.input[0], int) else self.input
        if len(items) > MAX_INPUTS:
            raise InvalidRequest(f"input: {len(items)} inputs are too many. Send {MAX_INPUTS} at a time.", "input")
        return list(items)

    def vector(self, row: Any) -> list[float] | str:
        if self.dimensions:
            if self.dimensions > len(row):
                raise InvalidRequest(f"dimensions: This model has only {len(row)}. Ask for no more.", "dimensions")
            row = row[: self.dimensions]
            row = row / max(np.linalg.norm(row), 1e-12)
        if self.encoding_format == "base64":
            return base64.b64encode(row.astype("<f4").tobytes()).decode()
        return list(row.tolist())


async def create(http: Request) -> Response:
    body = await read_body(http, Embed)

    def reply(vectors: list[Any]) -> dict[str, Any]:
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        return {"object": "list", "data": data}

    return await respond(http, lambda: _prepare(http, body), "input", body.vector, reply)


async def respond(
    http: Request,
    prepare: Prepare,
    field: str,
    convert: Callable[[Any], Any],
    reply: Callable[[list[Any]], dict[str, Any]],
) -> Response:
    """Tokenise and run the inputs unless the client goes. `reply` is given each input's converted row, in order."""
    body: dict[str, Any] = {}
    is_over = threading.Event()

    async def collect() -> None:
        encoding = await run_in_threadpool(_tokenise, http, prepare, field, is_over)
        values: list[Any] = [None] * encoding.num_inputs
        async with contextlib.aclosing(encoding.rows()) as rows:
            async for index, row in rows:
                values[index] = convert(row)
        usage = {"prompt_tokens": encoding.num_tokens, "total_tokens": encoding.num_tokens}
        body.update(reply(values), model=encoding.name, usage=usage)

    try:
        is_done = await unless_disconnected(http, collect())
    finally:
        is_over.set()
    return await run_in_threadpool(Json, body) if is_done else Response(None, CLIENT_CLOSED)


def _tokenise(http: Request, prepare: Prepare, field: str, is_over: threading.Event) -> EmbeddingRun:
    (handle, unread), inputs, num_tokens = prepare(), [], 0
    for tokens in unread:
        if is_over.is_set():
            break
        if (num_tokens := num_tokens + len(tokens)) > MAX_TOKENS:
            raise InvalidRequest(f"{field}: A request may hold {MAX_TOKENS:,} tokens in all. Split it.", field)
        inputs.append(tokens)
    return service_of(http).embed(handle, inputs, field)


def _prepare(http: Request, body: Embed) -> tuple[ModelHandle, Iterable[Tokens]]:
    items, handle = body.items(), body.open(http, "embedding")
    if isinstance(items[0], str):
        return handle, handle.text.inputs(items, truncate=bool(body.truncate))
    if not (body.own_token_ids or all(handle.text.is_framed(ids) for ids in items if ids)):
        raise InvalidRequest(
            f"input: These token ids lack the special tokens of {handle.info.name}, so they are probably another "
            f"tokenizer's, and would mean other words. {_SEND_TEXT} If they are its own, set own_token_ids to true.",
            "input",
        )
    return handle, _from_ids(items, handle, bool(body.truncate))


def _from_ids(items: list[list[int]], handle: ModelHandle, truncate: bool) -> list[Tokens]:
    """The ids are the whole input: no special token is added."""
    size, limit = handle.info.config.get("vocab_size", 0), handle.text.max_length
    for index, ids in enumerate(items):
        if not ids:
            raise InvalidRequest(f"Input {index} is empty.", "input")
        if min(ids) < 0 or max(ids) >= size:
            problem = f"Input {index} has an id that is not a token of this model, whose ids are 0 to {size - 1}."
            raise InvalidRequest(f"{problem} {_SEND_TEXT}", "input")
        if len(ids) > limit and not truncate:
            problem = f"Input {index} has {len(ids)} tokens, and {handle.info.name} reads at most {limit}."
            raise InvalidRequest(f"{problem} Split it, or set `truncate` to drop its end.", "input")
    return [Tokens(array("i", ids[:limit]), bytes(min(len(ids), limit))) for ids in items]

"""Runs a request for an HTTP client. A protocol supplies a serializer, and a plain reply is its collected stream."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import orjson
from sse_starlette import EventSourceResponse
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from omlx.core.errors import Unavailable
from omlx.core.service.generation import Generation
from omlx.core.service.service import Service
from omlx.core.types.events import Finished, Token
from omlx.core.types.prompt import Prompt
from omlx.core.types.requests import Caller, GenerateRequest
from omlx.server.middleware import reserve_queue_slots
from omlx.server.schema import Json, service_of

if TYPE_CHECKING:
    from omlx.core.tokenization.chat_model import ChatModel

HEARTBEAT_SECONDS = 5.0
# Nobody reads it: the client has gone.
CLIENT_CLOSED = 499

# The data of one server-sent event. One with a "type" is sent under that name.
Frame = dict[str, Any] | str
# The frames of each event. A group must be read before the next is asked for, since that is when its writer acts.
Frames = AsyncGenerator[Iterable[Frame], None]


@dataclass(frozen=True)
class ResponseContext:
    """What a writer knows before the first token. There is a prompt for each choice."""

    id: str
    model: str
    chat: "ChatModel"
    prompts: list[Prompt]


class ResponseSerializer(Protocol):
    """Turns events into one protocol's frames, and remembers enough to give the plain reply."""

    def start(self) -> Iterable[Frame]: ...
    def token(self, choice: int, event: Token) -> Iterable[Frame]: ...
    def finish(self, choice: int, event: Finished) -> Iterable[Frame]: ...
    def heartbeat(self) -> Iterable[Frame]: ...
    def end(self) -> Iterable[Frame]: ...
    def fail(self, error: Exception) -> Iterable[Frame]: ...
    def body(self) -> dict[str, Any]: ...


async def respond(
    http: HttpRequest,
    caller: Caller,
    queries: Sequence[GenerateRequest],
    make_writer: Callable[[ResponseContext], ResponseSerializer],
    stream: bool,
) -> Response:
    frames, writer = await begin(http, caller, queries, make_writer, stream)
    return await deliver(http, frames, writer, stream)


async def begin(
    http: HttpRequest,
    caller: Caller,
    queries: Sequence[GenerateRequest],
    make_writer: Callable[[ResponseContext], ResponseSerializer],
    stream: bool,
) -> tuple[Frames, ResponseSerializer]:
    """The queries' choices are numbered in one row. Whatever can be refused is, before any header."""
    service = service_of(http)
    if problem := service.problem:
        raise Unavailable(problem)
    reserve_queue_slots(http, sum(query.num_choices for query in queries))
    generation, writer = await run_in_threadpool(_prepare, service, queries, caller, make_writer)
    return _frames(generation, writer, stream), writer


async def deliver(
    http: HttpRequest, frames: Frames, writer: ResponseSerializer, stream: bool, ping: float = 0
) -> Response:
    """`ping` is the seconds between comments, for a stream that can wait on other things than the engine."""
    if stream:
        return EventSourceResponse(_encoded(frames, writer), ping=ping)
    return Json(writer.body()) if await unless_disconnected(http, _exhaust(frames)) else Response(None, CLIENT_CLOSED)


async def unless_disconnected(http: HttpRequest, work: Awaitable[Any]) -> bool:
    """Await the work, or cancel it when the client goes. True if it was done. The body must have been read."""
    working, listening = asyncio.ensure_future(work), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            return False
        working.result()
        return True
    finally:
        working.cancel()
        listening.cancel()


def _prepare(
    service: Service,
    queries: Sequence[GenerateRequest],
    caller: Caller,
    make_writer: Callable[[ResponseContext], ResponseSerializer],
) -> tuple[Generation, ResponseSerializer]:
    generation = service.generate(queries, caller)
    handle = generation.handle
    return generation, make_writer(ResponseContext(generation.id, handle.info.name, handle.chat, generation.prompts))


async def _frames(generation: Generation, writer: ResponseSerializer, stream: bool) -> Frames:
    yield writer.start()
    async with contextlib.aclosing(generation.events(HEARTBEAT_SECONDS)) as events:
        async for news in events:
            if news is None:
                yield writer.heartbeat() if stream else ()
            elif isinstance(news[1], Token):
                yield writer.token(news[0], news[1])
            else:
                yield writer.finish(news[0], news[1])
    yield writer.end()


async def _exhaust(frames: Frames) -> None:
    async for group in frames:
        list(group)


async def _encoded(frames: Frames, writer: ResponseSerializer) -> AsyncIterator[bytes]:
    async with contextlib.aclosing(frames):
        try:
            async for group in frames:
                if data := b"".join(map(_encode, group)):
                    yield data
        except Exception as error:  # noqa: BLE001 (the headers are gone, so the failure goes in the stream)
            yield b"".join(map(_encode, writer.fail(error)))


def _encode(frame: Frame) -> bytes:
    if isinstance(frame, str):
        return b"data: %b\n\n" % frame.encode()
    name = b"event: %b\n" % frame["type"].encode() if "type" in frame else b""
    return b"%bdata: %b\n\n" % (name, orjson.dumps(frame))

"""Prepared requests, run in the engine and read as an asynchronous stream of events."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator

from omlx.core.engine.engine import Engine
from omlx.core.engine.request import Request
from omlx.core.errors import Unavailable
from omlx.core.service.handle import ModelHandle
from omlx.core.types.events import Event, Failed, Finished, Token


class Generation:
    """The choices of one reply, with an engine request for each. Nothing runs until `events` is read."""

    def __init__(self, engine: Engine, handle: ModelHandle, requests: list[Request]) -> None:
        self.id = requests[0].id
        self.handle = handle
        self.prompts = [request.prompt for request in requests]
        self._engine = engine
        self.requests = requests

    async def events(self, heartbeat: float | None = None) -> AsyncGenerator[tuple[int, Token | Finished] | None, None]:
        """Yield each event with the number of its choice, and None after each `heartbeat` seconds of silence.

        A request's failure is raised. Closing the generator aborts whatever still runs.
        """
        loop, num_open = asyncio.get_running_loop(), len(self.requests)
        inbox: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()

        def emit(choice: int, event: Event) -> None:
            # The event loop closes first when the server is forced to exit.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(inbox.put_nowait, (choice, event))

        try:
            for choice, request in enumerate(self.requests):
                self._engine.submit(request, functools.partial(emit, choice))
            while num_open:
                try:
                    async with asyncio.timeout(heartbeat):
                        choice, event = await inbox.get()
                except TimeoutError:
                    yield None
                    continue
                if isinstance(event, Failed):
                    raise event.error
                if isinstance(event, Finished) and event.reason == "cancelled":
                    raise Unavailable("The request was cancelled on the server.")
                num_open -= isinstance(event, Finished)
                yield choice, event
        finally:
            # An engine that is stopping ends its requests by itself.
            with contextlib.suppress(Unavailable):
                for request in self.requests if num_open else ():
                    self._engine.abort(request.id)

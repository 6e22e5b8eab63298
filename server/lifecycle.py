"""The identity of a server process, and the rules for when it stops."""

import contextlib
import math
import os
import time
from typing import Any, Literal

import psutil
from starlette.types import ASGIApp, Receive, Scope, Send

from omlx.core import VERSION
from omlx.core.config.settings import Settings
from omlx.server.client import address

Mode = Literal["serve", "background", "launch", "local"]

# How long a graceful stop waits for running requests.
DRAIN_SECONDS = 30.0
# A command needs this long between starting an engine, loading its model and sending the prompt.
_MIN_KEEPALIVE = 2.0


class Lifecycle:
    """Tracks a server's activity and stop requests. `mode` says how it was started, which decides when it expires."""

    def __init__(self, mode: Mode, settings: Settings, url: str | None = None) -> None:
        self.mode = mode
        self.keepalive = settings.keepalive
        self.url = url
        self.num_active = 0
        self.is_retiring = False
        self.last_active = self._started = time.monotonic()
        self._build = address.build_id()
        self._deadline: float | None = None
        self._agents: list[psutil.Process] = []

    def describe(self) -> dict[str, Any]:
        uptime = time.monotonic() - self._started
        identity = {"version": VERSION, "build": self._build, "pid": os.getpid(), "mode": self.mode}
        return {**identity, "url": self.url, "uptime": uptime}

    def retire(self) -> None:
        """Stop once idle. Until then the server keeps answering requests, including `omlx ps` and `omlx stop`."""
        self.is_retiring = True

    def hold(self, pid: int) -> None:
        """Keep a server in `launch` mode running until this process has exited, for whatever reason."""
        with contextlib.suppress(psutil.Error):
            self._agents = [*filter(_is_alive, self._agents), psutil.Process(pid)]

    def stop(self, no_deadline: bool = False) -> None:
        """Stop accepting requests. Running requests get DRAIN_SECONDS to finish, unless `no_deadline` is set."""
        deadline = math.inf if no_deadline else time.monotonic() + DRAIN_SECONDS
        self._deadline = min(deadline, self._deadline or math.inf)

    def stop_now(self) -> None:
        self._deadline = time.monotonic()

    @property
    def is_stopping(self) -> bool:
        return self._deadline is not None

    @property
    def is_overdue(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline

    @property
    def has_expired(self) -> bool:
        idle = 0 if self.num_active else time.monotonic() - self.last_active
        if self.is_retiring:
            return idle > _MIN_KEEPALIVE
        if self.mode == "launch":
            return idle > 0 and not any(map(_is_alive, self._agents))
        return self.mode == "background" and idle > max(self.keepalive, _MIN_KEEPALIVE)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except OSError:  # The check needs a file descriptor, and none may be free.
        return True


class ActivityMiddleware:
    """Counts the POST requests in progress. GET requests only monitor an engine, so they do not keep it alive."""

    def __init__(self, app: ASGIApp, lifecycle: Lifecycle) -> None:
        self._app = app
        self._lifecycle = lifecycle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        self._lifecycle.num_active += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._lifecycle.num_active -= 1
            self._lifecycle.last_active = time.monotonic()

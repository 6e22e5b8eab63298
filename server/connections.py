"""Closes idle and stalled TCP connections, so that they cannot use up the process's file descriptors."""

import asyncio
import contextlib
import logging
import resource
import time
from collections.abc import Iterable
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from omlx.core.errors import is_shortage

log = logging.getLogger(__name__)

# Well above the 5 s for which clients reuse an idle connection, so that none sends on one that is being closed.
IDLE_SECONDS = 75
UNREAD_SECONDS = 300
_WARNING_INTERVAL_SECONDS = 10


class TrackedConnection(H11Protocol):
    """An HTTP connection that records how long it has been idle, or blocked on a client that does not read.

    Once connections hold half of the file descriptors, each new connection closes the one that has been idle longest.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.idle_since = time.monotonic()
        self.unread_since: float | None = None
        if len(self.connections) > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 > 0:
            idle = [each for each in _tcp_connections(self.connections) if each.is_idle and each is not self]
            if idle:
                min(idle, key=lambda each: each.idle_since).transport.abort()

    def on_response_complete(self) -> None:
        self.idle_since = time.monotonic()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self.unread_since = time.monotonic()
        super().pause_writing()

    def resume_writing(self) -> None:
        self.unread_since = None
        super().resume_writing()

    @property
    def is_idle(self) -> bool:
        """Whether no request is in progress. A request begins only when all its headers have arrived."""
        is_between = self.cycle is None or self.cycle.response_complete
        return is_between and not self.transport.is_closing() and not self.transport.get_write_buffer_size()


def close_stalled(connections: Iterable[object]) -> None:
    """Close connections that are idle or unread for too long.

    uvicorn's own timeout covers only the silence after a response, and a single byte cancels it.
    """
    now = time.monotonic()
    for each in _tcp_connections(connections):
        is_unread = each.unread_since is not None and now - each.unread_since > UNREAD_SECONDS
        if is_unread or (now - each.idle_since > IDLE_SECONDS and each.is_idle):
            each.transport.abort()


def raise_descriptor_limit() -> None:
    """Raise the soft limit on open files to the hard limit. Call this after importing mlx-lm, which lowers it."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def throttle_shortage_logs(loop: asyncio.AbstractEventLoop) -> None:
    """Log a shortage of descriptors or memory as an occasional warning.

    By default, asyncio logs a traceback for each connection that it cannot accept, thousands of times a second.
    """
    quiet_until = 0.0

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        nonlocal quiet_until
        if not ((error := context.get("exception")) and is_shortage(error)):
            loop.default_exception_handler(context)
        elif time.monotonic() > quiet_until:
            quiet_until = time.monotonic() + _WARNING_INTERVAL_SECONDS
            log.warning("New connections must wait: %s", error)

    loop.set_exception_handler(handle)


def _tcp_connections(connections: Iterable[object]) -> list[TrackedConnection]:
    """Return the TCP connections. The Unix socket is exempt, since `omlx run | less` may read nothing for hours."""
    return [each for each in connections if isinstance(each, TrackedConnection) and each.server and each.server[1]]

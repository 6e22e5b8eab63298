"""Runs the app under uvicorn. On a stop, it drains the running requests and saves the cache."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import uvicorn
from sse_starlette.sse import AppStatus

from omlx.core.config.settings import Settings
from omlx.core.distributed.launcher import Cluster
from omlx.core.service.service import Service
from omlx.server import connections
from omlx.server.app import create_app
from omlx.server.client import address
from omlx.server.client.http import Client
from omlx.server.lifecycle import Lifecycle
from omlx.server.mcp import routes as mcp

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
# How long to wait for clients to read their last bytes after the engine has stopped.
_SHUTDOWN_GRACE_SECONDS = 2.0


class Server:
    """The engine, the MCP client and the HTTP app of one process. `encoding` is that of the MCP config file."""

    def __init__(
        self, settings: Settings, lifecycle: Lifecycle, cluster: Cluster | None = None, encoding: str | None = None
    ) -> None:
        self.lifecycle = lifecycle
        # Read the MCP config first, so that an error in it leaves no engine thread running.
        self._mcp_client = mcp.create_client(settings, lifecycle, encoding)
        self.service = Service(settings, cluster)
        app = create_app(self.service, lifecycle)
        app.state.mcp_client = self._mcp_client
        config = uvicorn.Config(
            app,
            lifespan="off",
            log_config=None,
            access_log=False,
            ws="none",
            proxy_headers=False,
            http=connections.TrackedConnection,
            timeout_keep_alive=connections.IDLE_SECONDS,
        )
        self._uvicorn = _Uvicorn(config)
        # Otherwise sse-starlette would cut every open stream as soon as a shutdown begins.
        AppStatus.disable_automatic_graceful_drain()

    def run(self, listeners: list[socket.socket]) -> str | None:
        """Serve until stopped. Return the engine's error message if an engine failure ended the server."""
        connections.raise_descriptor_limit()
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, self._on_signal)
        try:
            asyncio.run(self._serve_with_tools(listeners))
        finally:
            failure = self.service.stop()
        return failure

    async def _serve_with_tools(self, listeners: list[socket.socket]) -> None:
        async with self._mcp_client.running() if self._mcp_client else contextlib.nullcontext():
            await self._serve(listeners)

    async def _serve(self, listeners: list[socket.socket]) -> None:
        lifecycle = self.lifecycle
        # Start-up does not count as idle time.
        lifecycle.last_active = time.monotonic()
        serving = asyncio.create_task(self._uvicorn.serve(listeners))
        connections.throttle_shortage_logs(asyncio.get_running_loop())
        while not (serving.done() or lifecycle.is_overdue or self.service.has_failed()):
            connections.close_stalled(self._uvicorn.server_state.connections)
            if lifecycle.has_expired:
                lifecycle.stop(no_deadline=True)
            self._uvicorn.should_exit |= self._uvicorn.started and lifecycle.is_stopping
            await asyncio.wait([serving], timeout=_TICK_SECONDS)
        self._uvicorn.should_exit = True
        await asyncio.to_thread(self.service.stop)
        await asyncio.wait([serving], timeout=_SHUTDOWN_GRACE_SECONDS)
        self._uvicorn.force_exit = True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """Drain on the first signal, cancel the running requests on the second, and exit at once on the third."""
        if self.lifecycle.is_overdue:
            os._exit(128 + number)
        if self.lifecycle.is_stopping:
            self.lifecycle.stop_now()
            return
        if self.lifecycle.num_active:
            log.info("Stopping once the running requests end. Interrupt again to cancel them.")
        self.lifecycle.stop()


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to Server. uvicorn would raise them again on exit, before the cache is saved."""
        yield


@contextlib.contextmanager
def in_process(settings: Settings) -> Iterator[Client]:
    """Run an engine on a thread of this process, and yield a client for its private socket."""
    server = Server(settings, Lifecycle("local", settings))
    # The default temporary folder of macOS makes a socket's path too long.
    with tempfile.TemporaryDirectory(prefix="omlx-", dir="/tmp") as folder:
        path = Path(folder, "engine.sock")
        thread = threading.Thread(target=server.run, args=([address.listen(path)],), daemon=True)
        thread.start()
        try:
            yield Client(path)
        finally:
            server.lifecycle.stop_now()
            thread.join()

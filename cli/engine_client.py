"""An engine for one command: the running one, a new one in the background, or one in this process."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

from omlx.cli.options import current_choices
from omlx.cli.output import note
from omlx.cli.resolve import ensure_draft
from omlx.core import fs, paths
from omlx.core.config.settings import Settings
from omlx.core.errors import OmlxError
from omlx.core.models.info import ModelInfo
from omlx.core.units import format_size
from omlx.server.client import daemon
from omlx.server.client.http import Client, Unreachable

T = TypeVar("T")

# An engine may be replaced or expire between two calls. Another is then started, but not for ever.
_NUM_TRIES = 4
_POLL_SECONDS = 1.0
_MAKE_ROOM = "Close other programs, or see what it holds with `omlx ps`."

local_option = click.option("--local", is_flag=True, help="Run in this process, and leave no engine behind.")


class EngineClient:
    def __init__(self, settings: Settings, client: Client | None) -> None:
        self._settings = settings
        self._is_local = client is not None
        self._client = client

    def load(self, info: ModelInfo) -> Any:
        keepalive = self._settings.keepalive
        body = {"model": str(info.path), "kind": info.kind, "keepalive": 1e12 if math.isinf(keepalive) else keepalive}
        loaded, draft = self.post("/omlx/load", body), self._settings.draft_model
        wants_draft = draft and info.kind == "chat" and not self._settings.no_speculation
        if wants_draft and not (loaded["was_loaded"] or loaded["has_draft"]):
            note(f"{draft} does not draft for {info.name}. A draft model must be another with the same tokenizer.")
        return loaded

    def post(self, route: str, body: dict[str, Any]) -> Any:
        with self._telling_of_a_wait():
            return self._retrying(lambda client: client.post(route, body))

    def stream(self, route: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        def begin(client: Client) -> tuple[dict[str, Any], Iterator[dict[str, Any]]]:
            chunks = client.stream(route, body)
            return next(chunks), chunks

        first, rest = self._retrying(begin)
        yield first
        with self._telling_of_a_wait(first["id"]):
            yield from rest

    @contextlib.contextmanager
    def _telling_of_a_wait(self, reply_id: str | None = None) -> Iterator[None]:
        """Meanwhile, say once that the reply, or else the engine, waits for memory, if it does."""
        done = threading.Event()

        def is_waiting(status: dict[str, Any]) -> bool:
            # A request that is queued behind one that waits for memory waits for it too.
            queued = tuple(request["id"] for request in status["requests"] if request["phase"] == "queue")
            return bool(status["batch"]["waits_for_memory"]) and (reply_id is None or reply_id.endswith(queued))

        def watch() -> None:
            while not done.wait(_POLL_SECONDS):
                with contextlib.suppress(OmlxError):
                    if self._client and is_waiting(status := self._client.get("/omlx/status")) and not done.is_set():
                        ceiling = format_size(status["memory"]["ceiling"])
                        note(f"Waiting for memory: omlx may use {ceiling} now. {_MAKE_ROOM}")
                        return

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _retrying(self, call: Callable[[Client], T]) -> T:
        for _ in range(1 if self._is_local else _NUM_TRIES):
            if self._client is None:
                self._client = daemon.connect(current_choices(), note)
            try:
                return call(self._client)
            except Unreachable:
                self._client = self._client if self._is_local else None
        raise OmlxError(f"The engine keeps stopping before it answers. Its log is {paths.log_file()}.")


@contextlib.contextmanager
def connection(settings: Settings, local: bool = False) -> Iterator[EngineClient]:
    warn_if_slow()
    ensure_draft(settings)
    if not local:
        yield EngineClient(settings, None)
        return
    from omlx.server import logs, runtime

    logs.configure("warning" if settings.log_level == "info" else settings.log_level, to_file=False, to_terminal=True)
    with runtime.in_process(settings) as client:
        yield EngineClient(settings, client)


def warn_if_slow() -> None:
    """Say once, for each install, that the CPU's fast path is missing."""
    from omlx.core.devices.cpu import blas
    from omlx.server.client.address import build

    if not (advice := blas.missing()):
        return
    from omlx.core.devices import host

    told = paths.state_dir() / "told-slow"
    with contextlib.suppress(OSError):
        if host.device_kind() != "cpu" or (told.exists() and told.read_text() == build()):
            return
        fs.make_private(told.parent)
        told.write_text(build())
    note(advice)

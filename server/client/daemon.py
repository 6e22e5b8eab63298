"""Finds, starts or takes over from the background engine. Any number of commands may do so at once."""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

import orjson

from omlx.core import VERSION, fs, paths
from omlx.core.config import settings
from omlx.core.config.settings import RawSetting
from omlx.core.errors import OmlxError
from omlx.server.client import address
from omlx.server.client.http import Client, Unreachable

# A server whose last agent has just ended still answers for a moment.
_CLOSING_SECONDS = 0.2
_NUM_TRIES = 10


def running() -> tuple[Client, dict[str, Any]] | None:
    """The engine and who it is. An engine that is still starting is waited for."""
    _refuse_if_suspended()
    client = Client(address.socket_path())
    try:
        return client, client.get("/omlx/identity")
    except Unreachable:
        return None


def connect(chosen: Mapping[str, RawSetting], tell: Callable[[str], None], for_agent: bool = False) -> Client:
    """An engine of this version with these settings. `tell` is given the reason for any wait."""
    if (found := running()) and not _mismatch(found[1], chosen, for_agent):
        return found[0]
    with starting():
        if found := running():
            if not (reason := _mismatch(found[1], chosen, for_agent)):
                return found[0]
            tell(f"Restarting the background engine once it is idle, since {reason}.")
            request_stop(found[0], when_idle=True)
        with await_exit() as engine_lock:
            log_start = _spawn(chosen, engine_lock, for_agent)
        if found := running():
            return found[0]
    raise OmlxError(f"The engine did not start: {_last_stderr_line(log_start)} Its log is {paths.log_file()}.")


def hold(chosen: Mapping[str, RawSetting], tell: Callable[[str], None]) -> tuple[Client, str, str | None]:
    """A server with a port, its URL, and its key if it was started for agents. Such a one outlasts this process."""
    for _ in range(_NUM_TRIES):
        client = connect(chosen, tell, for_agent=True)
        with contextlib.suppress(Unreachable):
            if (held := client.post("/omlx/hold", {"pid": os.getpid()}))["url"]:
                return client, held["url"], held["key"]
        time.sleep(_CLOSING_SECONDS)
    raise OmlxError(f"The server keeps stopping before it answers. Its log is {paths.log_file()}.")


@contextlib.contextmanager
def take_over(tell: Callable[[str], None]) -> Iterator[list[socket.socket]]:
    """The engine's socket, once a background engine has drained. None while another server has it."""
    with contextlib.ExitStack() as held:
        with starting():
            found, listeners = running(), []
            if found and found[1]["mode"] != "background":
                other = f"Another `omlx {found[1]['mode']}` runs at {found[1]['url']}"
                tell(f"{other}. `omlx run` and `omlx stop` will use that one.")
            else:
                if found:
                    tell("Taking over from the background engine once it is idle.")
                    request_stop(found[0], when_idle=True)
                engine_lock = held.enter_context(await_exit())
                held.callback(engine_lock.truncate, 0)
                with contextlib.suppress(OSError):
                    os.write(engine_lock.fileno(), b"%d" % os.getpid())
                listeners.append(held.enter_context(address.listen(address.socket_path())))
        yield listeners


def stop() -> bool:
    """Stop the engine, and wait until it has gone. False if there was none."""
    # Asked before the lock too, since a command that waits to replace a busy engine holds that.
    if first := running():
        request_stop(first[0], when_idle=False)
    with starting():
        if last := running():
            request_stop(last[0], when_idle=False)
        await_exit().close()
    return bool(first or last)


def request_stop(client: Client, when_idle: bool) -> None:
    with contextlib.suppress(Unreachable):
        client.post("/omlx/stop", {"when_idle": when_idle})


def starting() -> BinaryIO:
    """Hold this while starting or replacing an engine."""
    held = address.lock("start", wait=True)
    assert held
    return held


def await_exit() -> BinaryIO:
    """Wait until no engine lives, and take its lock. A server in a terminal then writes its process id there."""
    held = address.lock("engine", wait=True)
    assert held
    held.truncate(0)
    return held


def _refuse_if_suspended() -> None:
    """After Ctrl-Z a server's socket still takes connections, and never answers them."""
    try:
        pid = int((paths.state_dir() / "engine.lock").read_bytes())
    except (OSError, ValueError):
        return
    import psutil

    with contextlib.suppress(psutil.Error):
        if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
            raise OmlxError(f"`omlx serve` is suspended. Resume it with `fg` in its terminal, or `kill -CONT {pid}`.")


def _mismatch(identity: Mapping[str, Any], chosen: Mapping[str, RawSetting], for_agent: bool) -> str | None:
    """Why a background engine will not do. Raises if a server will not, since that is never replaced."""
    wanted = settings.of_engine(settings.resolve(chosen))
    differing = [name for name, value in wanted.items() if identity["settings"].get(name) != value]
    if identity["mode"] == "background":
        if for_agent:
            return "an agent needs a port"
        if identity["problem"] or identity["build"] != address.build():
            return "it has stopped working" if identity["problem"] else "it is another version"
        if differing:
            return f"it runs with another value for {settings.flag(differing[0])}"
        # Or a stream of new commands could keep the one that waits for it waiting for ever.
        return "another command is replacing it" if identity.get("retiring") else None
    server = f"`omlx {identity['mode']}`"
    fix = "Restart it to match." if for_agent else "Restart it to match, or pass --local."
    if identity["version"] != VERSION:
        raise OmlxError(f"{server} {identity['version']} is running, and this is omlx {VERSION}. {fix}")
    # The server's own flags outrank the config file that it read too.
    for name in differing:
        if name in chosen and chosen[name].source in (settings.flag(name), settings.variable(name)):
            raise OmlxError(f"{server} is running with another value for {chosen[name].source}. {fix}")
    return None


def _spawn(chosen: Mapping[str, RawSetting], engine_lock: BinaryIO, for_agent: bool) -> int:
    """The engine inherits its lock and its socket, so connecting waits for it and fails if it dies.

    The result is where its part of the log begins.
    """
    import secrets
    import subprocess

    fs.make_private(paths.log_file().parent)
    resolved = settings.resolve(chosen)
    names = (name for name in chosen if name not in settings.OF_THE_LISTENER)
    flags = {name: settings.absolute_texts(name, chosen[name]) for name in names}
    home = {"OMLX_HOME": str(paths.state_dir().parent)} if os.environ.get("OMLX_HOME") else {}
    agent = [str(os.getpid())] if for_agent else []
    # Other users can read a process's arguments, but not its environment.
    key = {settings.variable("api_key"): resolved.api_key or secrets.token_hex(24)} if for_agent else {}
    with address.listen(address.socket_path()) as listener, paths.log_file().open("ab") as log:
        inherited, log_start = (listener.fileno(), engine_lock.fileno()), log.tell()
        subprocess.Popen(
            [sys.executable, "-P", "-m", "omlx.server", str(listener.fileno()), orjson.dumps(flags), *agent],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=os.environ | home | key,
            pass_fds=inherited,
            start_new_session=True,
        )
    return log_start


def _last_stderr_line(log_start: int) -> str:
    lines = paths.log_file().read_bytes()[log_start:].decode(errors="replace").strip().splitlines()
    return f"{lines[-1].rstrip('.')}." if lines else "it gave no reason."

"""Finds, starts, replaces and stops the background engine. Any number of commands may do so concurrently."""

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
from omlx.core.text import last_line
from omlx.server.client import address
from omlx.server.client.http import Client, Unreachable

# A server still answers for a moment after its last agent has exited.
_RETRY_SECONDS = 0.2
_NUM_TRIES = 10


def running() -> tuple[Client, dict[str, Any]] | None:
    """Return a client for the running engine and the engine's identity, or None. Waits for one that is starting."""
    _check_not_suspended()
    client = Client(address.socket_path())
    try:
        return client, client.get("/omlx/identity")
    except Unreachable:
        return None


def connect(raw_settings: Mapping[str, RawSetting], notify: Callable[[str], None], for_agent: bool = False) -> Client:
    """Return a client for an engine with this version and these settings, starting or replacing one if necessary.

    `notify` receives the reason for any wait. With `for_agent`, the engine must also have a TCP port.
    """
    if (found := running()) and not _restart_reason(found[1], raw_settings, for_agent):
        return found[0]
    with address.lock("start"):
        if found := running():
            if not (reason := _restart_reason(found[1], raw_settings, for_agent)):
                return found[0]
            notify(f"Restarting the background engine once it is idle, since {reason}.")
            _request_stop(found[0], when_idle=True)
        with _wait_for_exit() as engine_lock:
            log_start = _spawn(raw_settings, engine_lock, for_agent)
        if found := running():
            return found[0]
    reason = last_line(paths.log_file().read_bytes()[log_start:].decode(errors="replace")) or "it gave no reason"
    raise OmlxError(f"The engine did not start: {reason.rstrip('.')}. Its log is {paths.log_file()}.")


def hold(raw_settings: Mapping[str, RawSetting], notify: Callable[[str], None]) -> tuple[Client, str, str | None]:
    """Keep a server with a TCP port running for as long as this process lives.

    Returns a client, the server's URL, and its API key if the server was started for agents.
    """
    for _ in range(_NUM_TRIES):
        client = connect(raw_settings, notify, for_agent=True)
        with contextlib.suppress(Unreachable):
            if (reply := client.post("/omlx/hold", {"pid": os.getpid()}))["url"]:
                return client, reply["url"], reply["key"]
        time.sleep(_RETRY_SECONDS)
    raise OmlxError(f"The server keeps stopping before it answers. Its log is {paths.log_file()}.")


@contextlib.contextmanager
def take_over(notify: Callable[[str], None]) -> Iterator[list[socket.socket]]:
    """Wait for any background engine to drain, and yield its socket in a list. Yields [] if another server has it."""
    with contextlib.ExitStack() as stack:
        with address.lock("start"):
            found, listeners = running(), []
            if found and found[1]["mode"] != "background":
                other = f"Another `omlx {found[1]['mode']}` runs at {found[1]['url']}"
                notify(f"{other}. `omlx run` and `omlx stop` will use that one.")
            else:
                if found:
                    notify("Taking over from the background engine once it is idle.")
                    _request_stop(found[0], when_idle=True)
                engine_lock = stack.enter_context(_wait_for_exit())
                stack.callback(engine_lock.truncate, 0)
                with contextlib.suppress(OSError):
                    os.write(engine_lock.fileno(), b"%d" % os.getpid())
                listeners.append(stack.enter_context(address.listen(address.socket_path())))
        yield listeners


def stop() -> bool:
    """Stop the engine and wait for it to exit. Return False if none was running."""
    # Also ask before taking the lock, which a command may hold while it waits to replace a busy engine.
    if first := running():
        _request_stop(first[0], when_idle=False)
    with address.lock("start"):
        if last := running():
            _request_stop(last[0], when_idle=False)
        _wait_for_exit().close()
    return bool(first or last)


def _request_stop(client: Client, when_idle: bool) -> None:
    with contextlib.suppress(Unreachable):
        client.post("/omlx/stop", {"when_idle": when_idle})


def _wait_for_exit() -> BinaryIO:
    """Wait until no engine is running, and return the engine lock. `omlx serve` writes its pid into that file."""
    engine_lock = address.lock("engine")
    engine_lock.truncate(0)
    return engine_lock


def _check_not_suspended() -> None:
    """Raise OmlxError if the server was suspended with Ctrl-Z, since its socket would accept and never answer."""
    try:
        pid = int((paths.state_dir() / "engine.lock").read_bytes())
    except (OSError, ValueError):
        return
    import psutil

    with contextlib.suppress(psutil.Error):
        if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
            raise OmlxError(f"`omlx serve` is suspended. Resume it with `fg` in its terminal, or `kill -CONT {pid}`.")


def _restart_reason(identity: Mapping[str, Any], raw_settings: Mapping[str, RawSetting], for_agent: bool) -> str | None:
    """Return why a background engine must be restarted, or None if it is usable.

    Any other server is never replaced, so a mismatch with one raises OmlxError.
    """
    wanted = settings.engine_settings(settings.resolve(raw_settings))
    differing = [name for name, value in wanted.items() if identity["settings"].get(name) != value]
    if identity["mode"] == "background":
        if for_agent:
            return "an agent needs a port"
        if identity["problem"] or identity["build"] != address.build_id():
            return "it has stopped working" if identity["problem"] else "it is another version"
        if differing:
            return f"it runs with another value for {settings.flag(differing[0])}"
        # Otherwise new commands could keep a retiring engine busy, and its replacement would never start.
        return "another command is replacing it" if identity.get("retiring") else None
    server = f"`omlx {identity['mode']}`"
    fix = "Restart it to match." if for_agent else "Restart it to match, or pass --local."
    if identity["version"] != VERSION:
        raise OmlxError(f"{server} {identity['version']} is running, and this is omlx {VERSION}. {fix}")
    # Only a flag or a variable is a conflict. The server read the same config file, and its own flags override that.
    for name in differing:
        if name in raw_settings and raw_settings[name].source in (settings.flag(name), settings.variable(name)):
            raise OmlxError(f"{server} is running with another value for {raw_settings[name].source}. {fix}")
    return None


def _spawn(raw_settings: Mapping[str, RawSetting], engine_lock: BinaryIO, for_agent: bool) -> int:
    """Start a background engine, and return the offset in the log at which its output begins.

    The engine inherits the lock and the listening socket, so a connection waits while it starts and fails if it dies.
    """
    import secrets
    import subprocess

    fs.make_private(paths.log_file().parent)
    resolved = settings.resolve(raw_settings)
    names = (name for name in raw_settings if name not in settings.SERVER_ONLY)
    flags = {name: settings.absolute_texts(name, raw_settings[name]) for name in names}
    home = {"OMLX_HOME": str(paths.state_dir().parent)} if os.environ.get("OMLX_HOME") else {}
    agent = [str(os.getpid())] if for_agent else []
    # The key goes in the environment, since other users can read a process's arguments.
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

"""The process of another rank, as rank 0 sees it. `__main__.py` is the other end of its pipes."""

import contextlib
import logging
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import orjson

from omlx.core.distributed import heartbeat
from omlx.core.distributed.hostfile import Host
from omlx.core.errors import OmlxError

log = logging.getLogger(__name__)

# A rank prints this and its process id once it has imported MLX.
START_SECONDS = 120
READY = b"omlx rank ready "
# How long to wait for the rest of stderr after a rank exits.
STDERR_SECONDS = 0.5
# An older line on stderr is unlikely to be the reason for an exit.
_RECENT_SECONDS = 6.0
# An unplugged cable closes no connection, so ssh must probe for it.
_SSH = ("ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=10", "-oServerAliveInterval=2", "-oServerAliveCountMax=3")


class RankProcess:
    """A rank that runs as a child process, through ssh if its host is remote.

    `on_failure` is called with a message if the rank fails or freezes. The rank exits when its stdin closes or falls
    silent, so it does not outlive this process.
    """

    def __init__(self, rank: int, host: Host, config: object, on_failure: Callable[[str], None]) -> None:
        self.name = f"Rank {rank} on {host.ssh}"
        self._host, self._on_failure = host, on_failure
        self._pid: int | None = None
        self._stderr_line, self._stderr_at = "", 0.0
        command = [sys.executable, "-P", "-m", "omlx.core.distributed"]
        try:
            self._popen = _spawn(host, command, subprocess.PIPE)
        except OSError as error:
            raise OmlxError(f"{self.name} cannot be started: {error}. Install an ssh client.") from None
        assert self._popen.stdin and self._popen.stdout and self._popen.stderr
        self._stdin, self._stdout, self._stderr = self._popen.stdin, self._popen.stdout, self._popen.stderr
        threading.Thread(target=self._watch_exit, name=f"omlx-rank-{rank}", daemon=True).start()
        with contextlib.suppress(BrokenPipeError):
            self._stdin.write(orjson.dumps(config) + b"\n")

    def wait_until_ready(self) -> bool:
        """Wait until the rank can join the group. Returns False if it exited first, or took too long."""

        def give_up() -> None:
            self._on_failure(f"{self.name} did not start within {START_SECONDS} s.")
            self._popen.kill()

        (timer := threading.Timer(START_SECONDS, give_up)).start()
        try:
            # A login shell may print lines of its own first.
            found = next(filter(None, (re.search(READY + rb"(\d+)$", line) for line in self._stdout)), None)
        finally:
            timer.cancel()
        if found:
            self._pid = int(found[1])
        return bool(found)

    def start_heartbeat(self) -> None:
        """Start sending heartbeats. The first one tells the rank to join the group."""
        heartbeat.start_sending(self._stdin.write)

    def watch_heartbeat(self) -> None:
        """Report and kill the rank if its heartbeats stop. It sends none until it has joined the group."""

        def watch() -> None:
            if heartbeat.wait_for_silence(self._stdout.fileno()) and self._popen.returncode is None:
                self._on_failure(f"{self.name} has not answered for {heartbeat.TIMEOUT_SECONDS} s.")
                self._kill_frozen()

        threading.Thread(target=watch, name="omlx-watchdog", daemon=True).start()

    def wait(self, seconds: float) -> None:
        """Wait up to `seconds` for the rank to exit."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(seconds)

    def close(self) -> None:
        """End the rank at once."""
        self._stdin.close()
        self._popen.kill()
        self._popen.wait()

    def _kill_frozen(self) -> None:
        if not self._host.is_local:
            # Killing ssh only closes the rank's stdin, which a frozen process does not notice.
            with contextlib.suppress(OSError):
                _spawn(self._host, ["kill", "-KILL", str(self._pid)], subprocess.DEVNULL)
        self._popen.kill()

    def _log_stderr(self) -> None:
        for line in self._stderr:
            if text := line.decode(errors="replace").strip():
                self._stderr_line, self._stderr_at = text.rstrip("."), time.monotonic()
                level = logging.WARNING if text.startswith("WARNING ") else logging.DEBUG
                log.log(level, "%s: %s", self.name, text.removeprefix("WARNING "))

    def _watch_exit(self) -> None:
        reader = threading.Thread(target=self._log_stderr, daemon=True)
        reader.start()
        code = self._popen.wait()
        # A child of ssh, such as a control master, may hold the pipe open for much longer.
        reader.join(STDERR_SECONDS)
        if code < 0:
            self._on_failure(f"{self.name} was killed by {signal.Signals(-code).name}.")
        elif code and time.monotonic() - self._stderr_at < _RECENT_SECONDS:
            self._on_failure(f"{self.name} failed: {self._stderr_line}.")
        elif code:
            self._on_failure(f"{self.name} ended with status {code} and no message. It may have run out of memory.")


def _spawn(host: Host, command: list[str], streams: int) -> subprocess.Popen[bytes]:
    """Start a command on a host."""
    # A new session keeps Ctrl-C from reaching it, so that rank 0 can first tell every rank to save its cache.
    return subprocess.Popen(
        command if host.is_local else [*_SSH, "--", host.ssh, shlex.join(command)],
        stdin=streams,
        stdout=streams,
        stderr=streams,
        bufsize=0,
        start_new_session=True,
    )

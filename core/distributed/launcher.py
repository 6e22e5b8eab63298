"""Starts the other ranks, joins them, and watches them. MLX is imported only once this rank has its config."""

import contextlib
import logging
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import orjson

from omlx.core import devices
from omlx.core.config.settings import Settings
from omlx.core.devices.host import device_kind
from omlx.core.distributed import hostfile
from omlx.core.distributed.hostfile import Host, RankConfig
from omlx.core.errors import Fatal, OmlxError
from omlx.core.models.info import ModelInfo

if TYPE_CHECKING:
    from omlx.core.distributed.communicator import Communicator
    from omlx.core.engine.worker import Worker

log = logging.getLogger(__name__)

READY = b"omlx rank ready\n"
# A pulled cable closes no connection, so ssh is what notices it.
_SSH = ("ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=10", "-oServerAliveInterval=2", "-oServerAliveCountMax=3")
# After a loss, how long the server gets to answer its requests and to exit by itself.
_LAST_SECONDS = 6.0
_LAST_WORDS_SECONDS = 0.5
_SAVING_SECONDS = 60.0


def is_enabled(settings: Settings) -> bool:
    return bool(settings.hostfile or settings.hosts) or hostfile.launched_rank() is not None


def check_model(model: str | None) -> None:
    if not model:
        raise OmlxError("Name the model to split over the machines, as in `omlx serve qwen --hosts A,B`.")


def join(config: RankConfig, when_imported: Callable[[], None] = lambda: None) -> "Communicator":
    with config.taken():
        devices.prepare()
        from omlx.core.distributed import communicator, worker  # noqa: F401 (the other ranks would spin during the import)

        when_imported()
        return communicator.Communicator(config.backend)


def follow(comm: "Communicator", info: ModelInfo, settings: Settings) -> None:
    """Be a rank other than 0 until rank 0 stops."""
    from omlx.core.distributed.worker import RankWorker

    try:
        RankWorker(comm, info, settings).follow()
    except Fatal as error:
        raise OmlxError(str(error)) from error


def start(
    info: ModelInfo, settings: Settings, flags: Mapping[str, tuple[str, ...]]
) -> contextlib.AbstractContextManager["Cluster"]:
    """Be rank 0. `flags` are the settings that the others get. Raises OmlxError, also at the end if a rank was lost."""
    if info.kind != "chat":
        raise OmlxError(f"Only a chat model can be split, and {info.name!r} is none. Serve it on one machine.")
    return Cluster(info).running(settings, flags)


class Cluster:
    """Rank 0's hold on the others. `loss` says why the cluster cannot go on, once that is so."""

    comm: "Communicator"

    def __init__(self, info: ModelInfo) -> None:
        self.info = info
        self.loss: str | None = None
        self._processes: list[_Process] = []
        self._is_stopping = False
        self._lock = threading.Lock()

    def make_worker(self, settings: Settings, wake: Callable[[], None]) -> "Worker":
        from omlx.core.distributed.worker import RankWorker

        return RankWorker(self.comm, self.info, settings, wake)

    def lose(self, cause: str) -> str:
        """Note a failure that rank 0 saw. Gives the message for it."""
        return self._await_loss() or self._lose(cause)

    @contextlib.contextmanager
    def running(self, settings: Settings, flags: Mapping[str, tuple[str, ...]]) -> Iterator["Cluster"]:
        try:
            self._start(settings, flags)
            yield self
            if self.loss:
                raise OmlxError(self.loss)
            self._is_stopping = True
            for process in self._processes:
                process.await_exit(_SAVING_SECONDS)
        except Fatal as error:
            raise OmlxError(self.lose(str(error))) from error
        finally:
            self._is_stopping = True
            for process in self._processes:
                process.end()

    def _start(self, settings: Settings, flags: Mapping[str, tuple[str, ...]]) -> None:
        if hostfile.launched_rank() is not None:
            self.comm = join(RankConfig())
            return
        hosts = hostfile.read(settings)
        rank_configs = hostfile.rank_configs(
            hosts, "nccl" if device_kind() == "cuda" else "ring", settings.cluster_port
        )
        about = {"folder": str(self.info.path), "name": self.info.name, "flags": flags}
        for rank in range(1, len(rank_configs)):
            self._processes.append(_Process(rank, hosts.hosts[rank], self._on_exit))
            self._processes[-1].send({"config": rank_configs[rank], **about})
        try:
            self.comm = join(rank_configs[0], self._await_others)
        except OmlxError as error:
            raise OmlxError(self._await_loss() or str(error)) from None

    def _await_others(self) -> None:
        """MLX gives up on a rank that is much later than the rest, so all set out together."""
        for process in self._processes:
            if not process.is_ready():
                raise OmlxError(self.lose(f"{process.name} did not start."))
        for process in self._processes:
            process.keep_alive()

    def _await_loss(self) -> str | None:
        """A rank's own exit tells more than the broken link does, so that gets a moment to arrive."""
        deadline = time.monotonic() + 2 * _LAST_WORDS_SECONDS * bool(self._processes)
        while not self.loss and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.loss

    def _on_exit(self, cause: str) -> None:
        if not self._is_stopping:
            self._lose(cause)

    def _lose(self, cause: str) -> str:
        with self._lock:
            if not self.loss:
                self.loss = f"{cause} The cluster cannot go on: mend that, and start omlx again."
                threading.Thread(target=_exit_late, args=(self.loss,), daemon=True).start()
            return self.loss


class _Process:
    """Another rank. It ends when its standard input does, or falls silent, so it cannot outlive this process."""

    def __init__(self, rank: int, host: Host, on_exit: Callable[[str], None]) -> None:
        self.name = f"Rank {rank} on {host.ssh}"
        self._last_stderr_line, self._spoke_at = "", 0.0
        command = [sys.executable, "-P", "-m", "omlx.core.distributed"]
        try:
            # In a session of its own, so that Ctrl-C reaches rank 0 alone, which then has all save their caches.
            self._popen = subprocess.Popen(
                command if host.is_local else [*_SSH, "--", host.ssh, shlex.join(command)],
                **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),  # type: ignore[call-overload]
                bufsize=0,
                start_new_session=True,
            )
        except OSError as error:
            raise OmlxError(f"{self.name} cannot be started: {error}. Install an ssh client.") from None
        threading.Thread(target=self._watch, args=(on_exit,), name=f"omlx-rank-{rank}", daemon=True).start()

    def send(self, message: object) -> None:
        with contextlib.suppress(BrokenPipeError, ValueError):
            self._popen.stdin.write(orjson.dumps(message) + b"\n")

    def keep_alive(self) -> None:
        """The first sign of life is also the word to join."""

        def beat() -> None:
            while self._popen.returncode is None:
                time.sleep(1)
                self.send(None)

        self.send(None)
        threading.Thread(target=beat, daemon=True).start()

    def is_ready(self) -> bool:
        """A login shell may print lines of its own first."""
        return any(line.endswith(READY) for line in self._popen.stdout)

    def await_exit(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(seconds)

    def end(self) -> None:
        self._popen.stdin.close()
        self._popen.kill()
        self._popen.wait()

    def _listen(self) -> None:
        for line in self._popen.stderr:
            if text := line.decode(errors="replace").strip():
                self._last_stderr_line, self._spoke_at = text.rstrip("."), time.monotonic()
                level = logging.WARNING if text.startswith("WARNING ") else logging.DEBUG
                log.log(level, "%s: %s", self.name, text.removeprefix("WARNING "))

    def _watch(self, on_exit: Callable[[str], None]) -> None:
        listener = threading.Thread(target=self._listen, daemon=True)
        listener.start()
        code = self._popen.wait()
        # A helper of ssh may hold the pipe open for much longer.
        listener.join(_LAST_WORDS_SECONDS)
        if code < 0:
            on_exit(f"{self.name} was killed by {signal.Signals(-code).name}.")
        elif code and time.monotonic() - self._spoke_at < _LAST_SECONDS:
            on_exit(f"{self.name} failed: {self._last_stderr_line}.")
        elif code:
            on_exit(f"{self.name} ended with status {code} and no message. It may have run out of memory.")


def _exit_late(loss: str) -> None:
    """A collective may wait for a lost rank without end, and its thread would keep the process alive."""
    time.sleep(_LAST_SECONDS)
    with contextlib.suppress(OSError):
        print(f"Error: {loss}", file=sys.stderr, flush=True)
    os._exit(1)

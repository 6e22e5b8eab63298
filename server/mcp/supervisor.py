"""Runs an MCP server, and kills its process group when the server or omlx exits: `supervisor.py OMLX_PID COMMAND...`.

The SDK starts this script as the leader of a process group. The SDK itself kills that group only if the server is slow
to exit, and cannot do so at all if omlx is killed.
"""

import contextlib
import os
import signal
import subprocess
import sys

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1.0


def main(parent: int, command: list[str]) -> None:
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}")
    # Only the server may hold the pipes, so that it and omlx each see EOF when the other closes them.
    os.close(0)
    os.close(1)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while child.poll() is None and os.getppid() == parent:
        _wait(child, _POLL_SECONDS)
    os.killpg(os.getpid(), signal.SIGTERM)
    _wait(child, _GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


def _wait(child: subprocess.Popen[bytes], seconds: float) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

"""Heartbeats and timeouts, which detect a rank that has stopped answering.

Silence is measured by counting short waits, and never by the clock. If the watcher itself is suspended, or another
thread holds the GIL, the whole pause counts as one wait, so the watcher does not blame a rank for its own stall.
"""

import contextlib
import os
import select
import threading
import time
from collections.abc import Callable

TIMEOUT_SECONDS = 20


def start_sending(write: Callable[[bytes], object]) -> None:
    """Write an empty line now and then every second, on a thread, until the pipe closes."""

    def send() -> None:
        with contextlib.suppress(OSError, ValueError):
            while True:
                write(b"\n")
                time.sleep(1)

    threading.Thread(target=send, name="omlx-heartbeat", daemon=True).start()


def wait_for_silence(pipe: int, grace_seconds: int = 0) -> bool:
    """Read heartbeats until they stop. Returns True if they timed out, and False if the pipe closed."""
    seconds = 0
    while seconds < TIMEOUT_SECONDS + grace_seconds:
        if not select.select([pipe], [], [], 1)[0]:
            seconds += 1
        elif os.read(pipe, 4096):
            seconds = 0
        else:
            return False
    return True


def wait_for_stall(pending: Callable[[], object], grace_seconds: int = 0) -> None:
    """Return once an operation has timed out. `pending` identifies the one in progress, or returns None."""
    previous, seconds = None, 0
    while seconds < TIMEOUT_SECONDS + grace_seconds:
        time.sleep(1)
        current = pending()
        previous, seconds = current, seconds + 1 if current is not None and current == previous else 0

"""Runs a long step a slice at a time, so that other steps can run in between."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

from greenlet import getcurrent, greenlet

T = TypeVar("T")


class Slices(Generic[T]):
    """A call that runs on its caller's thread, and that pauses itself when a slice's `seconds` are up, at `deadline`.

    The pauses fall inside a model's own code, since building a whole graph takes up to 40 ms. A generator cannot be
    suspended there, and MLX lets only the thread that builds a graph evaluate it. So this is a greenlet.
    """

    def __init__(self, function: Callable[["Slices[T]"], T]) -> None:
        self.seconds = self.deadline = 0.0
        self._greenlet, self._caller = greenlet(lambda: function(self)), getcurrent()

    def run(self, seconds: float) -> T | None:
        """Run the next slice. Returns the function's result, or None if it has paused."""
        self.seconds, self.deadline = seconds, time.monotonic() + seconds
        result: T | None = self._greenlet.switch()
        return result

    def pause(self) -> None:
        self._caller.switch(None)

    def close(self) -> None:
        """Abandon the call. The garbage collector would never free a paused one."""
        self._greenlet.throw()

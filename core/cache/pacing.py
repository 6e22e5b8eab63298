"""Runs a chunk's layers one after another. That bounds the scratch on a GPU, and lets other steps run in between."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import mlx.core as mx
from greenlet import getcurrent, greenlet

from omlx.core.cache.layers import arrays, leaves

T = TypeVar("T")

# Two layers are in flight, and a recurrent layer or a mixture needs about twice the scratch of a plain one.
LAYERS_OF_SCRATCH = 4


class Slices(Generic[T]):
    """A call that runs a slice at a time, on the caller's thread. It is suspended only in `pause_if_due`.

    The pauses fall inside a model's own code, since building a whole graph takes up to 40 ms. A generator cannot be
    suspended there, and MLX lets only the thread that builds a graph evaluate it. So this is a greenlet.
    """

    def __init__(self, function: Callable[["Slices[T]"], T]) -> None:
        self._greenlet = greenlet(lambda: function(self))
        self._caller, self._deadline = getcurrent(), 0.0

    def run(self, seconds: float) -> T | None:
        """Go on for about so long. Returns the function's result, or None if it has yet to end."""
        # The layers that are in flight at the deadline take the rest of the time.
        self._deadline = time.monotonic() + seconds / 2
        result: T | None = self._greenlet.switch()
        return result

    def pause_if_due(self, in_flight: list[mx.array]) -> None:
        if time.monotonic() > self._deadline:
            mx.eval(in_flight)
            self._caller.switch(None)

    def close(self) -> None:
        """Abandon the call. The garbage collector would never free a suspended one."""
        self._greenlet.throw()


class LayerPacer:
    """Starts each of a sequence's layers, and waits for the one before it. MLX would run half a model ahead."""

    def __init__(self, layers: Sequence[Any], slices: Slices[Any] | None = None) -> None:
        self.num_started = 0
        self._layers, self._slices = layers, slices
        self._numbers = {id(leaf): number for number, layer in enumerate(layers) for leaf in leaves([layer])}
        self._latest: list[mx.array] = []

    def start_through(self, cache: Any) -> None:
        """Start the layers up to the one that has this cache. The graph of the later ones need not exist yet."""
        self._start_first(self._numbers[id(cache)] + 1)

    def start_rest(self) -> None:
        self._start_first(len(self._layers))

    def _start_first(self, count: int) -> None:
        while self.num_started < count:
            previous, self._latest = self._latest, arrays([self._layers[self.num_started]])
            self.num_started += 1
            mx.async_eval(self._latest)
            mx.eval(self._latest if mx.get_active_memory() > mx.get_memory_limit() else previous)
            if self._slices:
                self._slices.pause_if_due(self._latest)

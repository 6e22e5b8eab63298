"""Runs a chunk's layers on a GPU one after another, so that it holds the scratch of only a few."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from omlx.core.cache.layers import arrays, leaves

# The layers whose scratch is held at one time: two that have been started, and one that MLX has yet to free.
NUM_IN_FLIGHT = 3


class LayerPacer:
    """Starts each of a sequence's layers, and waits for the one before it. MLX would run half a model ahead."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.num_started = 0
        self._layers = layers
        self._numbers = {id(leaf): number for number, layer in enumerate(layers) for leaf in leaves([layer])}
        self._previous: list[mx.array] = []

    def start_through(self, cache: Any) -> None:
        """Start the layers up to the one that has this cache. The graph of the later ones need not exist yet."""
        self.start_first(self._numbers[id(cache)] + 1)

    def start_first(self, count: int) -> None:
        while self.num_started < count:
            current = arrays([self._layers[self.num_started]])
            mx.async_eval(current)
            mx.eval(current if mx.get_active_memory() > mx.get_memory_limit() else self._previous)
            self._previous, self.num_started = current, self.num_started + 1

"""Runs a chunk's layers one after another. That bounds the scratch on a GPU, and lets other steps run in between."""

import time
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from omlx.core.cache.layers import arrays, leaves
from omlx.core.devices.slices import Slices

# Two layers are in flight, and a recurrent layer or a mixture needs about twice the scratch of a plain one.
LAYERS_OF_SCRATCH = 4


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
            # The two layers that may be in flight get the second half of a slice.
            if self._slices and self._slices.deadline - time.monotonic() < self._slices.seconds / 2:
                mx.eval(self._latest)
                self._slices.pause()

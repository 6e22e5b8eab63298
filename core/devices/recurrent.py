"""Lets Qwen3.5's recurrent layers take a step whose sequences have different numbers of tokens."""

import functools
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5, qwen3_next
from mlx_lm.models.cache import ArraysCache

from omlx.core.devices import layers
from omlx.core.devices.attention import Packing

_RECURRENT = (qwen3_5.GatedDeltaNet, qwen3_next.Qwen3NextGatedDeltaNet, layers.GatedDeltaNet)


@dataclass(frozen=True)
class PackedState:
    """A recurrent layer's state, with a row for each sequence, in a step whose input has a row for each token.

    Only the layers that `install` has changed can read it. Any other raises, and so cannot compute a wrong result.
    """

    state: ArraysCache
    packing: Packing

    def make_mask(self, length: int) -> None:
        return None


def install(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, _RECURRENT):
            cls: Any = type(module)
            module.__class__ = _unpacking(cls)


@functools.cache
def _unpacking(cls: Any) -> Any:
    def call(layer: nn.Module, x: mx.array, mask: mx.array | None = None, cache: Any = None) -> Any:
        if not isinstance(cache, PackedState):
            return cls.__call__(layer, x, mask, cache)
        state, lengths, longest = cache.state, cache.packing.lengths, max(cache.packing.lengths)
        if min(lengths) == longest:
            return cls.__call__(layer, x.reshape(len(lengths), longest, -1), None, state).reshape(x.shape)
        # A recurrence needs its tokens in order, so for this layer the sequences are padded on the right.
        padded = mx.array(cache.packing.bounds[:-1])[:, None] + mx.arange(longest)
        real = mx.array([row * longest + i for row, length in enumerate(lengths) for i in range(length)])
        state.prepare(lengths=lengths)
        output = cls.__call__(layer, x[mx.minimum(padded, len(x) - 1), 0], state.make_mask(longest), state)
        state.finalize()
        return output.flatten(0, 1)[real][:, None]

    return type(cls.__name__, (cls,), {"__call__": call})

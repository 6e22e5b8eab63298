"""Fits a loaded model to the CPU."""

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from omlx.core.engine.devices import blas

PREFILL_CHUNK = 256


def tune(model: nn.Module, capacity: int) -> str:
    """Make `model` fast on the CPU, and name the numerics chosen."""
    weights = dict(tree_flatten(model.parameters()))
    if not blas.load() or 8 * sum(weight.size for weight in weights.values()) > capacity:
        return "stock"
    model.set_dtype(mx.float32)
    return "float32"

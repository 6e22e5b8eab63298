"""Reads a model's large tensors onto a CUDA card in pieces.

MLX sends a tensor in one copy from pageable memory, and the driver holds up every other thread's steps meanwhile.
That is a tenth of a second for a large embedding.
"""

import functools
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.utils import _get_classes
from numpy.typing import NDArray

from omlx.core.devices.cuda.transfer import Upload
from omlx.core.models import files
from omlx.core.models.info import ModelInfo
from omlx.core.models.loader import load_lazily, read_tensors
from omlx.core.units import MB

MIN_BYTES = 16 * MB
_NUM_READERS = 4

Weights = dict[str, mx.array]


def load_with_large_tensors(info: ModelInfo, trust_remote_code: bool) -> nn.Module:
    """Build a model whose large tensors are on the card. The others are read when they are evaluated."""
    return load_lazily(info, trust_remote_code, functools.partial(_uploading_classes, files.shards(info.path)))


def _uploading_classes(shards: list[Path], config: dict[str, Any]) -> tuple[Any, Any]:
    """Return mlx-lm's classes for a model. Its `sanitize` is replaced, as the only hook that is given the weights."""
    model_class, args_class = _get_classes(config)

    def build(args: Any) -> Any:
        def sanitize(_: Weights) -> Weights:
            # This function holds the model in a cycle, which an unload would not free.
            del model.sanitize
            return _read(shards, model.sanitize if hasattr(model, "sanitize") else dict)

        model = model_class(args)
        model.sanitize = sanitize
        return model

    return build, args_class


def _read(shards: list[Path], sanitize: Callable[[Weights], Weights]) -> Weights:
    """Return the sanitised weights. The large ones that are as a shard has them, under whatever name, are uploaded."""
    stored = {shard: read_tensors([shard]) for shard in shards}
    places = {
        _graph(stored[shard][name]): (shard, start)
        for shard in shards
        for name, (start, end) in files.tensor_spans(shard).items()
        if end - start >= MIN_BYTES
    }
    weights = sanitize({name: array for tensors in stored.values() for name, array in tensors.items()})
    large = {name: array for name, array in weights.items() if array.nbytes >= MIN_BYTES}
    graphs = {name: graph for name, array in large.items() if (graph := _graph(array)) in places}
    copies = {graph: mx.zeros_like(weights[name]) for name, graph in graphs.items()}
    with ThreadPoolExecutor(_NUM_READERS, "omlx-weights") as readers:
        for reading in [readers.submit(_fill, Upload(copy), *places[graph]) for graph, copy in copies.items()]:
            reading.result()
    return weights | {name: copies[graph] for name, graph in graphs.items()}


def _graph(array: mx.array) -> str:
    """Return a lazy array's operations, with their addresses. Unlike its `id`, this changes with `*=` and the like."""
    mx.export_to_dot(text := io.StringIO(), array)
    return text.getvalue()


def _fill(upload: Upload, shard: Path, offset: int) -> None:
    def read(staging: NDArray[np.uint8], send: Callable[[int], object]) -> None:
        for start in range(0, upload.nbytes, len(staging)):
            piece = staging[: upload.nbytes - start]
            if file.readinto(piece.data) < len(piece):
                raise EOFError(f"{shard.name} ends within a tensor")
            send(start)

    with shard.open("rb") as file:
        file.seek(offset)
        upload(read)

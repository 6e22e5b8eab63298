"""Reads a model's large tensors without pausing other models' streams.

On CUDA, MLX sends a tensor in one copy from pageable memory, and the driver holds up every other thread's steps
meanwhile. On the CPU it reads one with up to four threads, which leaves a small machine no core. Either takes a
tenth of a second or more for a large embedding.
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

from omlx.core.devices.buffers import Bytes, host_bytes, host_zeros
from omlx.core.devices.cpu import blas
from omlx.core.devices.cuda.transfer import Upload
from omlx.core.models import files
from omlx.core.models.info import ModelInfo
from omlx.core.models.loader import load_lazily, read_tensors
from omlx.core.units import MB

MIN_BYTES = 16 * MB
# MLX counts an axis in 32 bits, and the host's buffer starts as one row of bytes.
_MAX_HOST_BYTES = 2**31 - MB
_NUM_READERS = 4

Weights = dict[str, mx.array]


def load_with_large_tensors(info: ModelInfo, trust_remote_code: bool, on_card: bool) -> nn.Module:
    """Build a model whose large tensors have been read. The others are read when they are evaluated."""
    classes = functools.partial(_reading_classes, files.shards(info.path), on_card)
    return load_lazily(info, trust_remote_code, classes)


def _reading_classes(shards: list[Path], on_card: bool, config: dict[str, Any]) -> tuple[Any, Any]:
    """Return mlx-lm's classes for a model. Its `sanitize` is replaced, as the only hook that is given the weights."""
    model_class, args_class = _get_classes(config)

    def build(args: Any) -> Any:
        def sanitize(_: Weights) -> Weights:
            # This function holds the model in a cycle, which an unload would not free.
            del model.sanitize
            return _read(shards, on_card, model.sanitize if hasattr(model, "sanitize") else dict)

        model = model_class(args)
        model.sanitize = sanitize
        return model

    return build, args_class


def _read(shards: list[Path], on_card: bool, sanitize: Callable[[Weights], Weights]) -> Weights:
    """Return the sanitised weights. The large ones that are as a shard has them, under whatever name, are read."""
    stored = {shard: read_tensors([shard]) for shard in shards}
    places = {
        _graph(stored[shard][name]): (shard, start)
        for shard in shards
        for name, (start, end) in files.tensor_spans(shard).items()
        if end - start >= MIN_BYTES and (on_card or end - start <= _MAX_HOST_BYTES)
    }
    weights = sanitize({name: array for tensors in stored.values() for name, array in tensors.items()})
    large = {name: array for name, array in weights.items() if array.nbytes >= MIN_BYTES}
    graphs = {name: graph for name, array in large.items() if (graph := _graph(array)) in places}
    zeros, num_readers = (mx.zeros, _NUM_READERS) if on_card else (host_zeros, max(1, blas.num_threads() // 2))
    copies = {graph: zeros(weights[name].shape, weights[name].dtype) for name, graph in graphs.items()}
    with ThreadPoolExecutor(num_readers, "omlx-weights") as readers:
        targets = (Upload(copy) if on_card else host_bytes(copy).reshape(-1) for copy in copies.values())
        for reading in [readers.submit(_fill, to, *places[graph]) for graph, to in zip(copies, targets, strict=True)]:
            reading.result()
    return weights | {name: copies[graph] for name, graph in graphs.items()}


def _graph(array: mx.array) -> str:
    """Return a lazy array's operations, with their addresses. Unlike its `id`, this changes with `*=` and the like."""
    mx.export_to_dot(text := io.StringIO(), array)
    return text.getvalue()


def _fill(target: Upload | Bytes, shard: Path, offset: int) -> None:
    def read(staging: Bytes, send: Callable[[int], object]) -> None:
        for start in range(0, target.nbytes, len(staging)):
            piece = staging[: target.nbytes - start]
            if file.readinto(piece.data) < len(piece):
                raise EOFError(f"{shard.name} ends within a tensor")
            send(start)

    with shard.open("rb") as file:
        file.seek(offset)
        read(target, lambda start: None) if isinstance(target, np.ndarray) else target(read)

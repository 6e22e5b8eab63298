"""Reads a model's large tensors onto a CUDA card in pieces.

MLX sends a tensor in one copy from pageable memory, and the driver holds up every other thread's steps meanwhile.
That is a tenth of a second for a large embedding.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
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


def load_with_large_tensors(info: ModelInfo, trust_remote_code: bool) -> nn.Module:
    """Build a model whose large tensors are on the card. The others are read when they are evaluated."""
    return load_lazily(info, trust_remote_code, functools.partial(_uploading_classes, files.shards(info.path)))


def _uploading_classes(shards: list[Path], config: dict[str, Any]) -> tuple[Any, Any]:
    """Return mlx-lm's classes, but for a model whose `sanitize` also uploads the large tensors that it keeps."""
    model_class, args_class = _get_classes(config)

    def build(args: Any) -> Any:
        def sanitize(_: object) -> dict[str, mx.array]:
            # Nothing may hold the model in a cycle, or an unload would not free it.
            del model.sanitize
            stored = read_tensors(shards)
            wanted: dict[str, mx.array] = getattr(model, "sanitize", dict)(dict(stored))
            return wanted | _upload(shards, stored, wanted)

        model = model_class(args)
        model.sanitize = sanitize
        return model

    return build, args_class


def _upload(
    shards: Iterable[Path], stored: Mapping[str, mx.array], wanted: Mapping[str, mx.array]
) -> dict[str, mx.array]:
    """Return evaluated copies of the large arrays in `wanted` that are tensors of `stored`, under whatever name.

    `stored` has the shards' lazy tensors. An array that is computed from those is left for MLX to read.
    """
    places = {id(stored[name]): (shard, at) for shard in shards for name, (at, _) in files.tensor_spans(shard).items()}
    large = {name: array for name, array in wanted.items() if array.nbytes >= MIN_BYTES and id(array) in places}
    copies = {place: mx.zeros_like(array) for array in large.values() for place in [places[id(array)]]}
    with ThreadPoolExecutor(_NUM_READERS, "omlx-weights") as readers:
        for reading in [readers.submit(_fill, Upload(copy), *place) for place, copy in copies.items()]:
            reading.result()
    return {name: copies[places[id(array)]] for name, array in large.items()}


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

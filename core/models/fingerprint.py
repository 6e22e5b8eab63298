"""A digest of what a model computes with, for the KV cache's key. Names, places and dates are no part of it."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from omlx.core import fs, paths
from omlx.core.errors import ModelUnusable, Unavailable
from omlx.core.models import files
from omlx.core.models.info import ModelInfo
from omlx.core.units import MB

# File times tick coarsely (2 s on FAT), so a file this fresh could change again and keep its stat.
_SETTLED_NS = 2 * 10**9


def fingerprint(info: ModelInfo) -> str:
    """Reads the weights in full the first time, and afterwards only when a file's stat has changed."""
    digest = xxhash.xxh3_128(json.dumps(info.config, sort_keys=True).encode())
    for file in _covered(info):
        try:
            digest.update(_file_digest(file).encode())
        except OSError as error:
            raise ModelUnusable(f"Cannot read {file.name} of model {info.name!r}: {error.strerror}.") from None
    return digest.hexdigest()


@contextlib.contextmanager
def while_unchanged(info: ModelInfo) -> Iterator[str]:
    """Gives the fingerprint of the files that the block then reads.

    Raises Unavailable if they change meanwhile, or no longer have the shape that `info` describes.
    """

    def stamp() -> object:
        return fs.stamp([info.path / "config.json", *_covered(info)])

    changed = Unavailable(f"The files of model {info.name!r} changed while the request waited. Send it again.")
    before, config = stamp(), files.read_object(info.path / "config.json")
    if json.dumps(config) != json.dumps(info.config) or files.size_of(files.shards(info.path)) != info.weight_bytes:
        raise changed
    try:
        yield fingerprint(info)
    finally:
        if stamp() != before:
            raise changed


def _covered(info: ModelInfo) -> list[Path]:
    code = sorted(info.path.glob("*.py")) if "model_file" in info.config else []
    return [*files.shards(info.path), *code, *info.path.glob("hf_quant_config.json")]


def _file_digest(file: Path) -> str:
    memo = paths.state_dir() / "digests" / xxhash.xxh3_128_hexdigest(os.fsencode(file.resolve()))
    started, stat = time.time_ns(), file.stat()
    stamp = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
    if remembered := _recall(memo, stamp):
        return remembered
    digest = xxhash.xxh3_128()
    with file.open("rb", buffering=0) as stream:
        while block := stream.read(MB):
            digest.update(block)
    if started - stat.st_ctime_ns > _SETTLED_NS:
        _remember(memo, stamp, digest.hexdigest())
    return digest.hexdigest()


def _record(stamp: str, digest: str) -> str:
    """The second word vouches for the first, and ties it to one state of the file."""
    return f"{digest} {xxhash.xxh3_128_hexdigest(f'{stamp} {digest}'.encode())}"


def _recall(memo: Path, stamp: str) -> str | None:
    try:
        text = memo.read_text(encoding="ascii")
    except (OSError, ValueError):
        return None
    digest = text.partition(" ")[0]
    return digest if text == _record(stamp, digest) else None


def _remember(memo: Path, stamp: str, digest: str) -> None:
    with contextlib.suppress(OSError):
        fs.make_private(paths.state_dir())
        fs.make_private(memo.parent)
        fs.write_atomically(memo, _record(stamp, digest).encode())

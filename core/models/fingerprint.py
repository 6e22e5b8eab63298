"""A digest of what a model computes with, for the KV cache's key. Names, places and dates are no part of it."""

import contextlib
import json
import os
import time
from pathlib import Path

import xxhash

from omlx.core import paths
from omlx.core.errors import ModelUnusable
from omlx.core.models import files
from omlx.core.models.info import ModelInfo
from omlx.core.units import MB

# File times tick coarsely (2 s on FAT), so a file this fresh could change again and keep its stat.
_SETTLED_NS = 2 * 10**9


def fingerprint(info: ModelInfo) -> str:
    """Reads the weights in full the first time, and afterwards only when a file's stat has changed."""
    digest = xxhash.xxh3_128(json.dumps(info.config, sort_keys=True).encode())
    code = sorted(info.path.glob("*.py")) if "model_file" in info.config else []
    for file in [*files.shards(info.path), *code, *info.path.glob("hf_quant_config.json")]:
        try:
            digest.update(_file_digest(file).encode())
        except OSError as error:
            raise ModelUnusable(f"Cannot read {file.name} of model {info.name!r}: {error.strerror}.") from None
    return digest.hexdigest()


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
    # No rename is needed: a torn record fails its check.
    with contextlib.suppress(OSError):
        paths.make_private(paths.state_dir())
        paths.make_private(memo.parent)
        memo.write_text(_record(stamp, digest), encoding="ascii")

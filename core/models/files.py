"""Reads a model's JSON files and safetensors headers, without loading the model."""

import json
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from omlx.core.errors import ModelUnusable, is_shortage, short_message
from omlx.core.units import format_size

INDEX = "model.safetensors.index.json"
# A prediction head that is kept beside the shards.
HEAD_FILE = "mtp.safetensors"
# Where `omlx convert` keeps a vision tower.
TOWER_FILE = "vision.safetensors"

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_NUMBERED = re.compile(r"(.*-)(\d{1,5})(-of-(\d{1,5})\.safetensors)")
_SIDECAR = re.compile(r"vision|visual|audio|mmproj|mtp")


def read_json(file: Path) -> Any:
    """Return a JSON file's value, or None if the file is missing or damaged."""
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        if is_shortage(error):
            raise
        return None


def read_object(file: Path) -> dict[str, Any]:
    """Return a JSON file's top-level object, or an empty dict if it has none."""
    value = read_json(file)
    return value if isinstance(value, dict) else {}


def list_folder(folder: Path) -> list[str]:
    """Return the sorted names in a folder, without hidden ones. An unreadable folder counts as empty."""
    try:
        return sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith("."))
    except (OSError, ValueError) as error:
        if is_shortage(error):
            raise
        return []


def total_size(files: Iterable[Path]) -> int:
    return sum(_size(file) for file in files)


def is_shard(name: str) -> bool:
    """Return whether mlx-lm would load this file as weights."""
    return name.startswith("model") and name.endswith(".safetensors") and "/" not in name


def shards(folder: Path) -> list[Path]:
    return [folder / name for name in list_folder(folder) if is_shard(name)]


def missing_shards(folder: Path) -> list[str]:
    """Return the names of the shards that the text model needs and the folder lacks."""
    present = {shard.name for shard in shards(folder)}
    indexed = _indexed_shards(folder)
    # Converters often copy the original model's index, although they split the shards differently.
    expected = indexed if present <= indexed else _numbered_shards(present)
    return sorted(name for name in expected - present if is_shard(name) and not _SIDECAR.search(name))


def check_shard(shard: Path) -> None:
    """Raise ModelUnusable unless the shard is as long as its header says.

    This runs whenever a model is looked up, so it avoids `safe_open`, which imports numpy. `safe_open` would also not
    say how much is missing, and reports a lack of file descriptors as a missing file.
    """
    try:
        size, needed = shard.stat().st_size, max(end for _, end in tensor_spans(shard).values())
    except OSError as error:
        if is_shortage(error):
            raise
        raise ModelUnusable(f"{shard.name} cannot be read ({error.strerror})") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise ModelUnusable(f"{shard.name} has no valid safetensors header") from None
    if size < needed:
        raise ModelUnusable(f"{shard.name} is {format_size(needed - size)} short of its {format_size(needed)}")


def count_parameters(folder: Path, quantization: dict[str, Any]) -> int:
    """Return the number of parameters, counting packed quantised weights as they were before quantisation."""
    specs = {name: spec for shard in shards(folder) for name, spec in tensor_specs(shard).items()}
    total = 0
    for name, (dtype, shape) in specs.items():
        if name.endswith((".scales", ".biases", "_scales")):
            continue
        module, count = name.rpartition(".")[0], math.prod(shape)
        if dtype == "U32" and f"{module}.scales" in specs:
            own = quantization.get(module)
            count = count * 32 // (own if isinstance(own, dict) else quantization).get("bits", 4)
        elif dtype == "U8" and name.endswith("_blocks"):  # gpt-oss packs two MXFP4 values into each byte.
            count *= 2
        total += count
    return total


def tensor_specs(shard: Path) -> dict[str, tuple[str, list[int]]]:
    """Return the dtype and shape of each tensor in a shard, without reading the weights."""
    try:
        with safe_open(shard, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            return {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}
    except (OSError, SafetensorError) as error:
        raise ModelUnusable(f"{shard.name} cannot be read ({short_message(error)})") from None


def tensor_spans(shard: Path) -> dict[str, tuple[int, int]]:
    """Return where each tensor's bytes start and end in a shard."""
    with shard.open("rb") as file:
        size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
        tensors: dict[str, Any] = json.loads(file.read(min(length, size) if length < _MAX_HEADER_BYTES else 0))
    tensors.pop("__metadata__", None)
    offsets = {name: tensor["data_offsets"] for name, tensor in tensors.items()}
    return {name: (8 + length + start, 8 + length + end) for name, (start, end) in offsets.items()}


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0


def _indexed_shards(folder: Path) -> set[str]:
    try:
        text = (folder / INDEX).read_text(errors="replace")
    except OSError:
        return set()
    return set(re.findall(r'"(model[^"]*\.safetensors)"', text))


def _numbered_shards(present: set[str]) -> set[str]:
    """Return all the shard names implied by names such as `model-00002-of-00003.safetensors`."""
    expected = set()
    for match in filter(None, map(_NUMBERED.fullmatch, present)):
        start, number, end, total = match.groups()
        first = 0 if start + "0" * len(number) + end in present else 1
        expected |= {f"{start}{index:0{len(number)}}{end}" for index in range(first, first + int(total))}
    return expected

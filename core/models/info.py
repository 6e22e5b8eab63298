"""What can be known of a model from its folder, without loading it."""

import contextlib
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omlx.core.errors import ModelUnusable
from omlx.core.models import catalogue, discovery, files
from omlx.core.models.architectures import Kind, kind_of, why_unsupported
from omlx.core.types.sampling import SAMPLING_RANGES, Range

DEFAULT_CONTEXT_LENGTH = 32768  # For a model that states none, as recurrent ones do.

# Where a config has `model_max_length`, its positions are those that it was first trained on.
_CONTEXT_KEYS = (
    *("model_max_length", "max_position_embeddings", "max_sequence_length"),
    *("max_seq_len", "seq_length", "n_positions", "n_ctx"),
)
# transformers writes 1e30 for a tokenizer with no limit.
_LONGEST_CONTEXT = 10**8
_TOKENIZER_FILE = re.compile(r"(tokenizer|vocab|tekken)\.json|vocab\.txt|.*\.(model|tiktoken)")
# A model's own defaults may be more extreme than a request's. A top_p of 0 there means that none is set.
_GENERATION_RANGES = SAMPLING_RANGES | {
    "temperature": Range(0, 100),
    "top_p": Range(1e-9, 1),
    "repetition_penalty": Range(1e-9, 100),
}


@dataclass(frozen=True)
class ModelInfo:
    """`problem` says why the model cannot be used, and what to do. It holds no path, so any client may see it."""

    name: str
    path: Path
    config: Mapping[str, Any] = field(repr=False, hash=False)
    kind: Kind
    architecture: str
    quantization: str | None
    weight_bytes: int
    context_length: int
    generation_defaults: Mapping[str, float | int] = field(hash=False)
    problem: str | None
    is_incomplete: bool
    """Whether the problem is one that downloading again would cure."""

    @property
    def text_config(self) -> Mapping[str, Any]:
        return text_config(self.config)

    @functools.cached_property
    def num_parameters(self) -> int:
        try:
            return files.count_parameters(self.path, quantization_table(self.config))
        except (ModelUnusable, TypeError, KeyError, ZeroDivisionError):
            return 0


def describe(path: Path, name: str | None = None) -> ModelInfo:
    """Whatever is wrong with the folder becomes the `problem`, and is not raised."""
    path = path.absolute()
    own_name, listing = discovery.name_of(path), files.list_folder(path)
    config = files.read_object(path / "config.json")
    kind = kind_of(config, own_name, "modules.json" in listing, lambda: _adds_tokens(path))
    problem = wrong_format(listing or [path.name]) or (why_unsupported(config, kind) if config else None)
    sampling = _generation_defaults(files.read_object(path / "generation_config.json"))
    lack = None if problem else _lack(path, listing, config)
    if lack:
        problem = f"Incomplete: {lack}. {_how_to_mend(path)}"
    return ModelInfo(
        name=name or own_name,
        path=path,
        config=config,
        kind=kind,
        architecture=str(config.get("model_type", "unknown")),
        quantization=_quantization(config),
        weight_bytes=files.size_of(files.shards(path) or [path / file for file in listing if file.endswith(".gguf")]),
        context_length=_context_length(path, config) if kind == "chat" else _input_length(path, config),
        generation_defaults=sampling or catalogue.sampling_of(own_name),
        problem=problem,
        is_incomplete=lack is not None,
    )


def advice(folder: Path) -> str:
    """What to do about a model that does not load. Getting it again helps only where a file is damaged."""
    for file in sorted(folder.glob("[!.]*.json")):
        if files.read_json(file) is None:
            return f"{file.name} is damaged. {_how_to_mend(folder)}"
    return "Upgrade omlx, or use another build of the model."


def _how_to_mend(folder: Path) -> str:
    return (
        f"Run `omlx pull {discovery.name_of(folder)}`."
        if discovery.hub_repo(folder)
        else "Download or copy the model again."
    )


def _adds_tokens(folder: Path) -> bool:
    """Whether the tokenizer frames every text in special tokens, as an embedding model's does."""
    with contextlib.suppress(OSError), (folder / "tokenizer.json").open("rb") as file:
        # The post-processor stands ahead of the vocabulary, which may take tens of megabytes.
        return b'"SpecialToken"' in file.read(2**20)
    return False


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's settings, which a multimodal config nests."""
    nested = config.get("text_config") or config.get("llm_config") or config.get("language_config")
    return {**config, **nested} if isinstance(nested, dict) else config


def share_vocabulary(a: ModelInfo, b: ModelInfo) -> bool:
    """Whether the two give ordinary text the same ids."""

    def vocabulary(info: ModelInfo) -> object:
        return files.read_object(info.path / "tokenizer.json").get("model", {}).get("vocab")

    return vocabulary(a) == vocabulary(b)


def wrong_format(names: list[str]) -> str | None:
    """Why these files, of a folder or a repository, hold no weights that MLX can read."""
    if any(files.is_shard(name) or name == files.INDEX for name in names):
        return None
    if any(name.endswith(".gguf") for name in names):
        return "GGUF is llama.cpp's format, which MLX does not run. Get an MLX build, such as mlx-community's."
    if "adapter_config.json" in names:
        return "This is an adapter, not a whole model. Merge it into its base with `mlx_lm.fuse`."
    if any(name.endswith((".bin", ".pt", ".pth", ".onnx", ".npz", ".h5", ".safetensors")) for name in names):
        return "The weights are not in model*.safetensors files. Get an MLX build, such as mlx-community's."
    return None


def _lack(path: Path, listing: list[str], config: Mapping[str, Any]) -> str | None:
    if not config:
        return f"config.json is {'damaged or unreadable' if 'config.json' in listing else 'missing'}"
    if missing := files.missing_shards(path):
        return f"{missing[0]} is missing" if len(missing) == 1 else f"{len(missing)} shards are missing"
    if not (shards := files.shards(path)):
        return "the weights are missing"
    try:
        for shard in shards:
            files.check_shard(shard)
    except ModelUnusable as error:
        return str(error)
    return None if any(map(_TOKENIZER_FILE.fullmatch, listing)) else "the tokenizer is missing"


def quantization_table(config: Mapping[str, Any]) -> dict[str, Any]:
    table = config.get("quantization") or text_config(config).get("quantization_config")
    return table if isinstance(table, dict) else {}


def _quantization(config: Mapping[str, Any]) -> str | None:
    table = quantization_table(config)
    mode = table.get("mode", "affine")
    if mode == "affine" and "bits" in table:
        return f"{table['bits']}-bit"
    return str(table.get("quant_method", mode)) if table else None


def _context_length(path: Path, config: Mapping[str, Any]) -> int:
    def is_length(value: Any) -> bool:
        return type(value) in (int, float) and 1 <= value < _LONGEST_CONTEXT

    text = text_config(config)
    length = next(filter(is_length, map(text.get, _CONTEXT_KEYS)), None)
    # A tokenizer's limit is often left over from training, or assumes a scaling that is off, so it comes last.
    length = length or files.read_object(path / "tokenizer_config.json").get("model_max_length")
    length = int(length) if length and is_length(length) else DEFAULT_CONTEXT_LENGTH
    scaling = text.get("rope_scaling") or text.get("rope_parameters")
    scaling = scaling.get("full_attention", scaling) if isinstance(scaling, dict) else None
    if isinstance(scaling, dict) and "yarn" in (scaling.get("type"), scaling.get("rope_type")):
        factor, original = scaling.get("factor", 1), scaling.get("original_max_position_embeddings", length)
        length = max(length, int(factor * original)) if is_length(factor) and is_length(original) else length
    # RoBERTa numbers its positions from 2.
    return length - 2 if config.get("model_type") in ("roberta", "xlm-roberta") else length


def _input_length(path: Path, config: Mapping[str, Any]) -> int:
    """An encoder may be trained on fewer tokens than it has positions."""
    stated = (
        files.read_object(path / "sentence_bert_config.json").get("max_seq_length"),
        files.read_object(path / "tokenizer_config.json").get("model_max_length"),
    )
    positions = _context_length(path, config)
    return min(positions, next((n for n in stated if type(n) is int and n > 0), positions))


def _generation_defaults(stated: Mapping[str, Any]) -> dict[str, float | int]:
    defaults: dict[str, float | int] = {
        key: stated[key]
        for key, (low, high, kind) in _GENERATION_RANGES.items()
        if type(stated.get(key)) in (int, kind) and low <= stated[key] <= high
    }
    if stated.get("do_sample") is False:
        defaults["temperature"] = 0.0
    elif stated.get("do_sample") is True:
        # transformers leaves its own default out of the file.
        defaults.setdefault("temperature", 1.0)
    return defaults

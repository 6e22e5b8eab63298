"""Reads a model folder's sentence-transformers files: the prompt, the pooling, and the stages after pooling."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omlx.core.errors import ModelUnusable
from omlx.core.models import files
from omlx.core.models.info import ModelInfo, advice

# Each pooling mode with its flag in the older config format, in the order in which the vectors are concatenated.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclass(frozen=True)
class Pipeline:
    """The pooling modes, and the Dense or Normalize stages that follow pooling, each as its name and its folder."""

    pooling: tuple[str, ...]
    stages: tuple[tuple[str, Path], ...] = ()


def read_pipeline(info: ModelInfo) -> Pipeline:
    """Return the declared pipeline. Raises ModelUnusable for an unsupported part, as the vectors would be wrong."""
    is_decoder = info.architecture == "qwen3"
    if not (info.path / "modules.json").exists():
        return Pipeline(("lasttoken",), (("Normalize", info.path),)) if is_decoder else Pipeline(("mean",))
    modules = files.read_json(info.path / "modules.json")
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise unusable(info, "its modules.json is damaged")
    names = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if names[:2] != ["Transformer", "Pooling"] or not set(names[2:]) <= {"Dense", "Normalize"}:
        raise unusable(info, f"it needs the modules {', '.join(names)}, and omlx has Pooling, Dense and Normalize")
    folders = [info.path / Path(str(module.get("path"))).name for module in modules]
    stages = tuple(zip(names[2:], folders[2:], strict=True))
    config = files.read_object(folders[1] / "config.json")
    # MLX conversions often omit the modules' folders. Only Qwen3's pooling is known without them.
    return Pipeline(("lasttoken",) if is_decoder and not config else _pooling(info, config), stages)


def default_prompt(info: ModelInfo) -> str:
    """Return the text that the model expects before every input."""
    match files.read_object(info.path / "config_sentence_transformers.json"):
        case {"prompts": dict(prompts), "default_prompt_name": str(name)}:
            return str(prompts.get(name) or "")
    return ""


def unusable(info: ModelInfo, why: str) -> ModelUnusable:
    return ModelUnusable(f"Model {info.name!r} cannot be used: {why}. {advice(info.path)}")


def _pooling(info: ModelInfo, config: Mapping[str, Any]) -> tuple[str, ...]:
    if not config:
        raise unusable(info, "the config.json of its Pooling module is missing or damaged")
    stated = config.get("pooling_mode") or [mode for mode, flag in POOLING_FLAGS.items() if config.get(flag)] or "mean"
    modes = tuple(map(str, stated if isinstance(stated, list) else [stated]))
    if not set(modes) <= set(POOLING_FLAGS):
        raise unusable(info, f"omlx does not support the pooling {stated!r}")
    if config.get("include_prompt") is False and default_prompt(info):
        raise unusable(info, "it excludes its prompt from pooling, which omlx does not support")
    return modes

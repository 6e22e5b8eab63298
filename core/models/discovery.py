"""Scans the folders that hold models, including those of other programs. Nothing here writes to disk."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from omlx.core.models.files import list_folder, missing_shards, read_object, shards

_REPO_PREFIX = "models--"


@dataclass(frozen=True)
class ModelLocation:
    """A model's name and folder. Finding these is cheap, since no weights are inspected."""

    name: str
    path: Path


def scan(model_dirs: Sequence[Path]) -> list[ModelLocation]:
    """Return every model's location, in order of precedence. A linked folder may appear under several names."""
    roots = [*model_dirs, hub_cache(), *other_app_folders()]
    return [location for root in roots for location in _walk(root.absolute(), ())]


def hub_cache() -> Path:
    """Return the Hugging Face cache folder. This repeats huggingface_hub's rules, since that is slow to import."""
    env = os.environ.get
    home = env("HF_HOME") or f"{env('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    return expand(os.path.expandvars(env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"))


def other_app_folders() -> dict[Path, str]:
    """Return the model folders of other programs, each with the name of its program."""
    studio = [expand("~/.lmstudio/models"), expand("~/.cache/lm-studio/models")]
    moved = read_object(expand("~/.lmstudio/settings.json")).get("downloadsFolder")
    if isinstance(moved, str) and moved:
        studio.append(expand(moved))
    return {**dict.fromkeys(studio, "LM Studio"), expand("~/.omlx/models"): "the oMLX app"}


def expand(text: str) -> Path:
    # Path.expanduser raises for a user who does not exist.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def repo_folder(hub_id: str) -> Path:
    return hub_cache() / (_REPO_PREFIX + hub_id.replace("/", "--"))


def hub_repo(path: Path) -> Path | None:
    """Return the cached hub repository that `path` is, or is a snapshot of. Return None for any other path."""
    repo = path.parent.parent if path.parent.name == "snapshots" else path
    return repo if repo.name.startswith(_REPO_PREFIX) else None


def name_of(path: Path) -> str:
    """Return the hub id of a cached repository or snapshot, and the folder's own name for any other path."""
    repo = hub_repo(path)
    return repo.name.removeprefix(_REPO_PREFIX).replace("--", "/") if repo else path.name


def model_at(folder: Path) -> Path | None:
    """Return the folder with the model's files, or None unless `folder` holds at least part of a model."""
    names = list_folder(folder)
    if folder.name.startswith(_REPO_PREFIX) and "snapshots" in names:
        return _best_snapshot(folder)
    has_weights = any(name.endswith((".safetensors", ".gguf")) for name in names)
    return folder if has_weights or ("config.json" in names and _has_model_config(folder)) else None


def _walk(folder: Path, parts: tuple[str, ...]) -> list[ModelLocation]:
    model = model_at(folder)
    # Only a folder with a model's config ends the search, so that a stray file cannot hide the folders beside it.
    is_leaf = len(parts) == 2 or (model and (hub_repo(model) or _has_model_config(model)))
    inside = [] if is_leaf else [p for name in list_folder(folder) for p in _walk(folder / name, (*parts, name))]
    if inside or not model:
        return inside
    return [ModelLocation(name_of(model) if hub_repo(model) or not parts else "/".join(parts), model)]


def _has_model_config(folder: Path) -> bool:
    return "model_type" in read_object(folder / "config.json")


def _best_snapshot(repo: Path) -> Path | None:
    """Return the main branch's snapshot, unless only another snapshot has all its weights."""
    snapshots = [repo / "snapshots" / name for name in list_folder(repo / "snapshots")]
    if len(snapshots) < 2:
        return next(iter(snapshots), None)
    try:
        main = (repo / "refs" / "main").read_text(errors="replace").strip()
    except OSError:
        main = ""
    return max(snapshots, key=lambda path: (bool(shards(path)) and not missing_shards(path), path.name == main))

"""Resolves a name to a model on disk. This runs before every prompt, so it imports little and uses no network."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from omlx.core.errors import InvalidRequest, ModelNotFound, ModelUnusable
from omlx.core.models import catalogue, discovery
from omlx.core.models.architectures import Kind
from omlx.core.models.discovery import ModelLocation
from omlx.core.models.info import ModelInfo, describe

MemoryQuery = Callable[[], int]

_MAX_LISTED = 12


class BrokenModel(ModelUnusable):
    """The name matches a model on disk that cannot be used."""

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(f"Model {info.name!r} cannot be used. {info.problem}")
        self.info = info


def discover(model_dirs: Sequence[Path]) -> list[ModelInfo]:
    """Return every model on disk, including broken ones, sorted by name. The first usable copy of a name wins."""
    return sorted(_describe_unique(discovery.scan(model_dirs)), key=lambda info: info.name.lower())


def find(
    name: str,
    model_dirs: Sequence[Path],
    *,
    allow_path: bool,
    kind: Kind = "chat",
    memory: MemoryQuery | None = None,
    allow_head: bool = False,
) -> ModelInfo:
    """Return the usable model that a path, a full name or a short name refers to.

    Without `allow_path`, the name is only compared with the names of the models in the model folders. `kind` is only a
    preference among the matches of a short name, so the caller must still check the result's kind. `memory` returns the
    machine's memory, and is called only if several sizes of a catalogue model are on disk. Without `memory`, the
    largest size wins. A prediction head is refused unless `allow_head` is set.
    """
    info = _find_by_path(name) if allow_path else None
    info = info or _find_by_name(name, discovery.scan(model_dirs), kind, memory)
    if info.problem:
        raise BrokenModel(info)
    return info if allow_head else refuse_head(info)


def refuse_head(info: ModelInfo) -> ModelInfo:
    """Return a model that can run by itself. Raises ModelUnusable for a prediction head."""
    if info.kind == "head":
        raise ModelUnusable(
            f"{info.name!r} is a prediction head, which only drafts tokens for the model that it was made for. "
            "Name that model, and pass the head with --draft-model."
        )
    return info


def looks_like_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.endswith("/")


def _find_by_path(name: str) -> ModelInfo | None:
    path = Path(os.path.normpath(discovery.expand(name)))
    if name and (model := discovery.model_at(path)):
        return describe(model)
    if name.endswith(".gguf") and os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a long name)
        return describe(path)
    if looks_like_path(name):
        raise ModelNotFound(f"There is no model in {str(path)[:500]!r}. Give the folder that holds its config.json.")
    return None


def _find_by_name(name: str, locations: list[ModelLocation], kind: Kind, memory: MemoryQuery | None) -> ModelInfo:
    typed = name.lower()
    matches = _describe_unique(each for each in locations if each.name.lower() == typed)
    matches = matches or _describe_unique(each for each in locations if _base_name(each.name) == typed)
    if not matches and kind == "chat" and typed in catalogue.CATALOGUE:
        matches = _catalogue_matches(typed, locations, memory)
    elif not matches:
        matches = _describe_unique(each for each in locations if _abbreviates(typed, each.name))
    if not matches:
        raise ModelNotFound(_not_found_message(name, locations))

    def rank(info: ModelInfo) -> tuple[bool, ...]:
        return info.name == name, info.kind == kind, not info.problem, _base_name(info.name).startswith(typed)

    best = max(map(rank, matches))
    names = [info.name for info in matches if rank(info) == best]
    if len(names) > 1:
        raise InvalidRequest(f"{name!r} matches several models: {_join_names(names)}. Give more of the name.", "model")
    return max(matches, key=rank)


def _catalogue_matches(typed: str, locations: list[ModelLocation], memory: MemoryQuery | None) -> list[ModelInfo]:
    """Return the usable chat models for a catalogue name: a listed model if one is on disk, else any of its family."""

    def usable(candidates: Iterable[ModelLocation]) -> list[ModelInfo]:
        return [info for info in _describe_unique(candidates) if info.kind == "chat" and not info.problem]

    on_disk = {}
    for entry in catalogue.CATALOGUE[typed]:
        if copies := usable(each for each in locations if _base_name(each.name) == _base_name(entry.hub_id)):
            on_disk[entry] = max(copies, key=lambda info: info.name == entry.hub_id)
    if len(on_disk) > 1 and memory:
        return [on_disk[catalogue.choose(on_disk, memory())]]
    return list(on_disk.values())[:1] or usable(each for each in locations if _abbreviates(typed, each.name))


def _describe_unique(locations: Iterable[ModelLocation]) -> list[ModelInfo]:
    """Describe the models, keeping one for each name and one for each real folder."""
    by_name: dict[str, ModelInfo] = {}
    seen = set()
    for location in locations:
        first, real = by_name.get(location.name), os.path.realpath(location.path)
        if real not in seen and (first is None or first.problem):
            seen.add(real)
            info = describe(location.path, location.name)
            by_name[location.name] = first if first and info.problem else info
    return list(by_name.values())


def _base_name(name: str) -> str:
    return name.rpartition("/")[2].lower()


def _abbreviates(typed: str, name: str) -> bool:
    """Return whether `typed` starts at a word of the name and does not end inside a number."""
    base = _base_name(name)
    if not typed or typed not in base:
        return False
    return re.search(rf"(?<![a-z0-9]){re.escape(typed)}(?!(?<=\d)\d)", base) is not None


def _not_found_message(name: str, locations: list[ModelLocation]) -> str:
    names = sorted({location.name for location in locations}, key=str.lower)
    spellings = {short: short for short in catalogue.CATALOGUE}
    spellings |= {spelling: full for full in names for spelling in (full.lower(), _base_name(full))}
    shown = name[:200]
    if name.lower() in catalogue.CATALOGUE:
        advice = f"`omlx pull {name.lower()}` downloads one."
    elif near := difflib.get_close_matches(shown.lower(), spellings, n=1, cutoff=0.7):
        advice = f"Did you mean {spellings[near[0]]!r}?"
    else:
        advice = f"`omlx pull` takes a hub id, like publisher/model, or one of {', '.join(catalogue.CATALOGUE)}."
    return f"No usable model on disk is named {shown!r}. {advice} On disk: {_join_names(names) or 'none'}."


def _join_names(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more

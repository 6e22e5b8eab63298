"""From a name to a model on disk. Runs before every prompt, so it imports little and never uses the network."""

import difflib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from omlx.core.errors import InvalidRequest, ModelNotFound, ModelUnusable
from omlx.core.models import catalogue, places
from omlx.core.models.architectures import Kind
from omlx.core.models.info import ModelInfo, describe
from omlx.core.models.places import Place

_MAX_LISTED = 12


class BrokenModel(ModelUnusable):
    def __init__(self, info: ModelInfo) -> None:
        super().__init__(f"Model {info.name!r} cannot be used. {info.problem}")
        self.info = info


def discover(model_dirs: Sequence[Path]) -> list[ModelInfo]:
    """Every model on disk, broken ones too, sorted by name. Of several with one name, the first usable one."""
    return sorted(_described(places.scan(model_dirs)), key=lambda info: info.name.lower())


def find(
    name: str, model_dirs: Sequence[Path], *, allow_path: bool, kind: Kind = "chat", memory: int | None = None
) -> ModelInfo:
    """The usable model that a folder, a full name or a short name means.

    Without `allow_path` the name is only ever compared with those of the models in the model folders.
    `kind` and the machine's `memory` choose among the matches of a short name; the caller still checks the kind.
    """
    info = (_at_path(name) if allow_path else None) or _by_name(name, places.scan(model_dirs), kind, memory)
    if info.problem:
        raise BrokenModel(info)
    return info


def looks_like_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.endswith("/")


def _at_path(name: str) -> ModelInfo | None:
    path = Path(os.path.normpath(places.expand(name)))
    if name and (model := places.model_at(path)):
        return describe(model)
    if name.endswith(".gguf") and os.path.isfile(path):  # noqa: PTH113 (Path's raises for a name too long)
        return describe(path)
    if looks_like_path(name):
        raise ModelNotFound(f"There is no model in {str(path)!r}. Give the folder that holds its config.json.")
    return None


def _by_name(name: str, found: list[Place], kind: Kind, memory: int | None) -> ModelInfo:
    typed, choices = name.lower(), [entry.hub_id for entry in catalogue.choices(name, memory)]
    named = _described(place for place in found if place.name.lower() == typed)
    named = named or _described(place for place in found if _base(place.name) == typed)
    if named:
        return _only(name, [info for info in named if not info.problem] or named)
    for hub_id in choices:
        for info in _described(place for place in found if _base(place.name) == _base(hub_id)):
            if not info.problem:
                return info
    matches = _described(place for place in found if _abbreviates(typed, place.name))
    if choices:
        # The catalogue's names mean a chat model that works, or else the one to download.
        usable = [info for info in matches if info.kind == "chat" and not info.problem]
        matches = usable or [info for info in matches if info.name == choices[0] and info.is_incomplete]
    if not matches:
        raise ModelNotFound(_not_found(name, found, choices))

    def rank(info: ModelInfo) -> tuple[bool, ...]:
        return info.kind == kind, not info.problem, _base(info.name).startswith(typed)

    best = max(map(rank, matches))
    return _only(name, [info for info in matches if rank(info) == best])


def _described(found: Iterable[Place]) -> list[ModelInfo]:
    by_name: dict[str, ModelInfo] = {}
    for place in found:
        if (first := by_name.get(place.name)) is None or first.problem:
            info = describe(place.path, place.name)
            by_name[place.name] = first if first and info.problem else info
    return list(by_name.values())


def _base(name: str) -> str:
    return name.rpartition("/")[2].lower()


def _abbreviates(typed: str, name: str) -> bool:
    """Whether `typed` starts at a word of the name, and does not end inside a number."""
    base = _base(name)
    if not typed or typed not in base:
        return False
    return re.search(rf"(?<![a-z0-9]){re.escape(typed)}(?!(?<=\d)\d)", base) is not None


def _only(name: str, matches: list[ModelInfo]) -> ModelInfo:
    if len(matches) > 1:
        names = _listed([info.name for info in matches])
        raise InvalidRequest(f"{name!r} matches several models: {names}. Give more of the name.", "model")
    return matches[0]


def _not_found(name: str, found: list[Place], choices: list[str]) -> str:
    names = sorted({place.name for place in found}, key=str.lower)
    spellings = {short: short for short in catalogue.CATALOGUE}
    spellings |= {spelling: full for full in names for spelling in (full.lower(), _base(full))}
    shown = name[:200]
    if choices:
        advice = f"`omlx pull {shown.lower()}` downloads {choices[0]}."
    elif near := difflib.get_close_matches(shown.lower(), spellings, n=1, cutoff=0.7):
        advice = f"Did you mean {spellings[near[0]]!r}?"
    else:
        advice = f"`omlx pull` takes a hub id, like publisher/model, or one of {', '.join(catalogue.CATALOGUE)}."
    return f"No model on disk is named {shown!r}. {advice} On disk: {_listed(names) or 'none'}."


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more

"""Resolves a model name from the command line to a model on disk, and downloads the model if necessary."""

import os

from omlx.core.config import model_settings
from omlx.core.config.settings import Settings
from omlx.core.errors import ModelNotFound, WrongKind
from omlx.core.models import catalogue, discovery
from omlx.core.models.architectures import Kind
from omlx.core.models.find import BrokenModel, discover, find, looks_like_path, refuse_head
from omlx.core.models.info import ModelInfo


def find_model(name: str, settings: Settings, kind: Kind = "chat") -> ModelInfo:
    """Return the model that an alias, a folder, a hub id or a short name refers to, preferring one of `kind`."""
    return find(resolve_alias(name), settings.model_dir, allow_path=True, kind=kind, memory=_total_memory)


def ensure_model(name: str, settings: Settings, kind: Kind = "chat", allow_head: bool = False) -> ModelInfo:
    """Return the model as `find_model` does, but download a hub or catalogue model that is missing or incomplete."""
    name = resolve_alias(name)
    try:
        return find(name, settings.model_dir, allow_path=True, kind=kind, memory=_total_memory, allow_head=allow_head)
    except BrokenModel as error:
        if not (error.info.is_incomplete and discovery.hub_repo(error.info.path)) or looks_like_path(name):
            raise
        hub_id = error.info.name
    except ModelNotFound:
        # A folder that exists is not a hub id, and the catalogue has only chat models.
        if (os.path.lexists(name) if "/" in name else kind != "chat") or not (named := hub_id_for(name)):
            raise
        hub_id = named
    # Imported late, so that finding a model on disk takes only milliseconds.
    from omlx.cli.downloading import download

    info = download(hub_id, settings)
    return info if allow_head else refuse_head(info)


def ensure_chat_model(name: str, settings: Settings, may_download: bool = True) -> ModelInfo:
    """Return a chat model. A model of another kind is refused here, before an engine loads it."""
    info = (ensure_model if may_download else find_model)(name, settings)
    if info.kind != "chat":
        raise WrongKind(info.name, info.kind, "chat")
    return info


def chat_models(settings: Settings) -> list[ModelInfo]:
    """Return the usable chat models on disk."""
    return [info for info in discover(settings.model_dir) if info.kind == "chat" and not info.problem]


def ensure_draft(settings: Settings) -> None:
    if settings.draft_model:
        ensure_model(str(settings.draft_model), settings, allow_head=True)


def hub_id_for(name: str) -> str | None:
    """Return the hub id for a catalogue name or a `publisher/model` name, and None for any other name."""
    if entries := catalogue.CATALOGUE.get(name.lower()):
        return catalogue.choose(entries, _total_memory()).hub_id
    return name if "/" in name and not looks_like_path(name) else None


def resolve_alias(name: str) -> str:
    return model_settings.read().target(name) or name


def _total_memory() -> int:
    from omlx.core.devices import host

    return host.total_memory()

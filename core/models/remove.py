"""Deleting a model, from the folders that are ours to delete from."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from omlx.core.errors import ModelNotFound, OmlxError
from omlx.core.models import files, places
from omlx.core.models.places import Place


def removable(name: str, model_dirs: Sequence[Path]) -> Path:
    """The folder to delete for the model with exactly this name. Of several copies, the first that is ours."""
    found = places.scan(model_dirs)
    copies = [place for place in found if place.name == name]
    if not copies:
        similar = sorted({place.name for place in found if name and name.lower() in place.name.lower()})
        advice = f"Did you mean {' or '.join(similar[:5])}?" if similar else "`omlx ls` shows the names."
        raise ModelNotFound(f"No model has exactly the name {name!r}. {advice}")
    refusals = [_refusal(place, model_dirs) for place in copies]
    if all(refusals):
        raise OmlxError(refusals[0])
    return _folder(copies[refusals.index(None)])


def disk_bytes(folder: Path) -> int:
    """What deleting the folder frees, but for any files of the hub's cache that another repository shares."""
    if folder.is_symlink():
        return 0
    if places.hub_repo(folder):
        return files.size_of({path.resolve() for path in folder.rglob("*") if path.is_file()})
    return files.size_of(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def remove(folder: Path) -> None:
    """Of a link, only the link goes."""
    try:
        if folder.is_symlink():
            folder.unlink()
            return
        if places.hub_repo(folder):
            _release_shared_blobs(folder)
        if folder.exists():
            shutil.rmtree(folder)
    except OSError as error:
        raise OmlxError(f"Cannot delete {error.filename or folder}: {error.strerror}. Check its permissions.") from None


def _folder(place: Place) -> Path:
    return places.hub_repo(place.path) or place.path


def _refusal(place: Place, model_dirs: Sequence[Path]) -> str | None:
    folder = _folder(place)
    real = _real(folder.parent) / folder.name
    for theirs, owner in places.foreign_folders().items():
        if real.is_relative_to(_real(theirs)) or _real(theirs).is_relative_to(real):
            return f"{place.name} belongs to {owner}, and omlx only reads {theirs}. Delete it there."
    if any(_real(root).is_relative_to(real) for root in [*model_dirs, places.hub_cache()]):
        return f"{folder} is itself a folder of models, and may hold more than {place.name}. Delete it by hand."
    return None


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _release_shared_blobs(repo: Path) -> None:
    """huggingface_hub may keep the bytes outside the repository's folder, and alone knows who else uses them."""
    from huggingface_hub import DeleteCacheStrategy  # Slow to import.

    nothing: frozenset[Path] = frozenset()
    DeleteCacheStrategy(
        expected_freed_size=0,
        repos=frozenset([repo]),
        blobs=nothing,
        refs=nothing,
        snapshots=nothing,
        cache_dir=repo.parent,
    ).execute()

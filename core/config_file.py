"""Changes config.toml, and keeps the user's comments and layout. `settings` reads it."""

import contextlib
import fcntl
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError

from omlx.core import paths
from omlx.core.errors import OmlxError
from omlx.core.settings import CONFIG_VERSION


@contextlib.contextmanager
def editing(replacing: str | None = None) -> Iterator[tomlkit.TOMLDocument]:
    """The file as a document, saved when the block ends without an error. Other editors wait their turn.

    If the file is not valid TOML, the lines that set `replacing` are left out, since they may be the mistake.
    """
    file = Path(os.path.realpath(paths.config_file()))
    with _locked(file):
        document = _read(file, replacing)
        yield document
        with _explained(file):
            write_private(file, tomlkit.dumps(document).encode())


def write_private(file: Path, content: bytes) -> None:
    """Replace a file at one stroke, with one that only its owner can read."""
    descriptor, name = tempfile.mkstemp(prefix=f".{file.name}.", dir=file.parent)
    try:
        with os.fdopen(descriptor, "wb") as temporary:
            temporary.write(content)
            temporary.flush()
            os.fsync(descriptor)
        Path(name).replace(file)
    finally:
        Path(name).unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(file: Path) -> Iterator[None]:
    """Locks the folder, since the file is replaced and a lock file would litter a folder of dotfiles."""
    with _explained(file):
        folder = os.open(paths.make_private(file.parent), os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


@contextlib.contextmanager
def _explained(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OmlxError(f"Cannot change {file}: {error.strerror}. Check that it and its folder are yours.") from None
    except (TOMLKitError, UnicodeError) as error:
        raise OmlxError(f"Cannot change {file}: {error}. Correct it in an editor, or move it away.") from None


def _read(file: Path, replacing: str | None) -> tomlkit.TOMLDocument:
    with _explained(file):
        text = file.read_text(encoding="utf-8-sig") if file.exists() else ""
        try:
            document = tomlkit.parse(text)
        except TOMLKitError:
            if replacing is None:
                raise
            document = tomlkit.parse(_without(replacing, text))
    if "version" not in document:
        # Added as text, since tomlkit would put it between a table and the comment above that.
        return tomlkit.parse(f"version = {CONFIG_VERSION}\n{tomlkit.dumps(document)}")
    if (version := document["version"]) != CONFIG_VERSION:
        raise OmlxError(f"{file} has format version {version!r}, and this omlx reads {CONFIG_VERSION}. Upgrade omlx.")
    return document


def _without(name: str, text: str) -> str:
    """Tables are left alone: a key of the same name there is another setting."""
    top, *tables = re.split(r"(?m)^(?=[ \t]*\[)", text, maxsplit=1)
    key = "[-_]".join(map(re.escape, re.split("[-_]", name)))
    return "".join([re.sub(rf"(?m)^[ \t]*{key}(?![\w.-]).*\n?", "", top), *tables])

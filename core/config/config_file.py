"""Changes config.toml, and keeps the user's comments and layout. `settings` reads it."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError

from omlx.core import fs, paths
from omlx.core.config.settings import CONFIG_VERSION
from omlx.core.errors import OmlxError
from omlx.core.text import Tell, read


@contextlib.contextmanager
def editing(
    replacing: str | None = None, encoding: str | None = None, tell: Tell | None = None
) -> Iterator[tomlkit.TOMLDocument]:
    """The file as a document, saved as UTF-8 when the block ends without an error.

    Other editors wait their turn. If the file is not valid TOML, the lines that set `replacing` are left out,
    since they may be the mistake.
    """
    file = Path(os.path.realpath(paths.config_file()))
    with _locked(file):
        with _explained(file):
            document = _parse(read(file, encoding, tell) if file.exists() else "", replacing)
        if (version := document["version"]) != CONFIG_VERSION:
            raise OmlxError(f"{file} has format version {version!r}, not {CONFIG_VERSION}. Upgrade omlx.")
        before = tomlkit.dumps(document)
        yield document
        with _explained(file):
            fs.write_atomically(file, _mended(before, tomlkit.dumps(document)).encode())


@contextlib.contextmanager
def _locked(file: Path) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        with _explained(file):
            held.enter_context(fs.locked(file.parent))
        yield


@contextlib.contextmanager
def _explained(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OmlxError(f"Cannot change {file}: {error.strerror}. Check that it and its folder are yours.") from None
    except (TOMLKitError, UnicodeError) as error:
        raise OmlxError(f"Cannot change {file}: {error}. Correct it in an editor, or move it away.") from None


def _parse(text: str, replacing: str | None) -> tomlkit.TOMLDocument:
    try:
        document = tomlkit.parse(text)
    except TOMLKitError:
        if replacing is None:
            raise
        top, tables = _split(text)
        key = "[-_]".join(map(re.escape, re.split("[-_]", replacing)))
        return _parse(re.sub(rf"(?m)^[ \t]*{key}(?![\w.-]).*\n?", "", top) + tables, None)
    return document if "version" in document else tomlkit.parse(f"version = {CONFIG_VERSION}\n{text}")


def _mended(before: str, after: str) -> str:
    """tomlkit puts a new setting between the first table and the comment above it. This puts the comment back."""
    (old_top, old_tables), (top, tables) = _split(before), _split(after)
    comment = re.search(r"(?m)^\n*(#.*\n)+\Z", old_top) if old_tables else None
    if not comment or top.endswith(comment[0]):
        return after
    head, found, tail = top.rpartition(comment[0])
    return f"{head}{tail.rstrip()}\n{found}{tables}"


def _split(text: str) -> tuple[str, str]:
    """The settings at the top, and the tables."""
    top, *tables = re.split(r"(?m)^(?=[ \t]*\[)", text, maxsplit=1)
    return top, "".join(tables)

"""Edits config.toml, keeping the user's comments and layout. The `settings` module reads the file."""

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
from omlx.core.text import Notify, read


@contextlib.contextmanager
def editing(
    replacing: str | None = None, encoding: str | None = None, notify: Notify | None = None
) -> Iterator[tomlkit.TOMLDocument]:
    """Yield config.toml as a document, and save it as UTF-8 if the block ends without an error.

    A lock makes other omlx processes wait. If the file is not valid TOML, the lines that set the key `replacing` are
    dropped, since they may hold the mistake.
    """
    file = Path(os.path.realpath(paths.config_file()))
    with contextlib.ExitStack() as held:
        with _wrap_file_errors(file):
            held.enter_context(fs.locked(file.parent))
            document = _parse(read(file, encoding, notify) if file.exists() else "", replacing)
        if (version := document["version"]) != CONFIG_VERSION:
            raise OmlxError(f"{file} has format version {version!r}, not {CONFIG_VERSION}. Upgrade omlx.")
        before = tomlkit.dumps(document)
        yield document
        with _wrap_file_errors(file):
            fs.write_atomically(file, _restore_comment(before, tomlkit.dumps(document)).encode())


@contextlib.contextmanager
def _wrap_file_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OmlxError(f"Cannot change {file}: {error.strerror}. Check that you own it and its folder.") from None
    except (TOMLKitError, UnicodeError) as error:
        raise OmlxError(f"Cannot change {file}: {error}. Correct it in an editor, or move it away.") from None


def _parse(text: str, replacing: str | None) -> tomlkit.TOMLDocument:
    try:
        document = tomlkit.parse(text)
    except TOMLKitError:
        if replacing is None:
            raise
        top, tables = _split_at_tables(text)
        key = "[-_]".join(map(re.escape, re.split("[-_]", replacing)))
        return _parse(re.sub(rf"(?m)^[ \t]*{key}(?![\w.-]).*\n?", "", top) + tables, None)
    return document if "version" in document else tomlkit.parse(f"version = {CONFIG_VERSION}\n{text}")


def _restore_comment(before: str, after: str) -> str:
    """Move the first table's comment back above it, since tomlkit inserts a new setting between the two."""
    (old_top, old_tables), (top, tables) = _split_at_tables(before), _split_at_tables(after)
    comment = re.search(r"(?m)^\n*(#.*\n)+\Z", old_top) if old_tables else None
    if not comment or top.endswith(comment[0]):
        return after
    head, found, tail = top.rpartition(comment[0])
    return f"{head}{tail.rstrip()}\n{found}{tables}"


def _split_at_tables(text: str) -> tuple[str, str]:
    """Split the text into the top-level settings and the tables."""
    top, *tables = re.split(r"(?m)^(?=[ \t]*\[)", text, maxsplit=1)
    return top, "".join(tables)

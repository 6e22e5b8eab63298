"""Terminal output. Answers and reports go to stdout, and everything else goes to stderr."""

import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import click
import orjson

from omlx.core.errors import OmlxError

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MIN_WRAP_WIDTH = 20


def printable(text: str) -> str:
    """Escape control characters other than tabs and newlines, so that untrusted text cannot drive a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def styled(text: str, **style: Any) -> str:
    return text if os.environ.get("NO_COLOR") else click.style(text, **style)


def note(text: str, end: str = "\n") -> None:
    """Print a dim message on stderr."""
    click.echo(styled(printable(text) + end, dim=True), nl=False, err=True)


def confirm(question: str) -> None:
    """Ask for confirmation of a deletion, and raise unless the answer is yes."""
    if not sys.stdin.isatty():
        raise click.UsageError("There is no terminal to ask on. Add --yes to delete without being asked.")
    if not click.confirm(printable(question), err=True):
        raise OmlxError("Nothing was deleted.")


def write(text: str) -> None:
    """Write text to stdout at once: escaped for a terminal, and unchanged UTF-8 for a pipe."""
    if sys.stdout.isatty():
        sys.stdout.buffer.write(printable(text).encode(sys.stdout.encoding, "replace"))
    else:
        sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def print_json(value: Any) -> None:
    write(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE, default=str).decode())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> None:
    """Print aligned columns without borders, for grep and awk. `right` names the right-aligned columns."""
    from rich.cells import cell_len

    lines = [list(header), *([" ".join(printable(str(cell)).split()) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for name, cell, width in zip(header, line, widths, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if name in right else cell + padding)
        click.echo("  ".join(cells).rstrip())


def print_facts(facts: dict[str, str]) -> None:
    """Print a name and its value on each line. On a terminal, long values wrap with a hanging indent."""
    width = max(map(len, facts))
    wrap_width = shutil.get_terminal_size().columns - width - 2 if sys.stdout.isatty() else sys.maxsize
    for name, value in facts.items():
        lines = [printable(value)]
        if len(lines[0]) > wrap_width > _MIN_WRAP_WIDTH:
            lines = textwrap.wrap(lines[0], wrap_width, break_long_words=False, break_on_hyphens=False)
        click.echo(f"{name:<{width}}  " + f"\n{'':<{width}}  ".join(lines))

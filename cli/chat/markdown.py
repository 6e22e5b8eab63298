"""Renders Markdown in the terminal as it streams.

A finished line is printed once, and only the unfinished line is redrawn. So the scrollback stays clean, and the cost of
a token does not grow with the answer. A full parser would need the whole text, and would drop HTML, link definitions
and backslashes, or renumber a list. This renderer drops only the marks that it turns into a style.
"""

import contextlib
import re
import sys
import termios
from collections.abc import Iterator

from rich import box
from rich.console import Console, RenderableType
from rich.syntax import Syntax
from rich.table import Column, Table
from rich.text import Text

from omlx.cli.chat.answer import Write
from omlx.cli.output import printable, write

# When the unfinished line grows past this length, its start is printed for good, to bound the cost of a redraw.
_MAX_PARTIAL = 600
_MAX_TABLE_ROWS = 200
_MIN_COLUMN_WIDTH = 8

_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)")
_HEADING = re.compile(r" {0,3}(#{1,6}) +(?=\S)")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_MARKER = re.compile(r"( *(?:> ?)*) *(?:([-*+]) +|\d{1,9}[.)] +)?")
_DIVIDER = re.compile(r":?-+:?")
# Emphasis applies only around whole words and never to underscores, so that 2*3*4 and __init__ stay unchanged.
_SPAN = re.compile(
    r"(?<!`)(?P<ticks>`+)(?P<code>[^`](?:.*?[^`])??)(?P=ticks)(?!`)"
    r"|(?<![\w*\\/])(?P<mark>\*{1,3}|~~)(?P<inner>[^\s*](?:.*?[^\s*\\/])??)(?P=mark)(?![\w*])"
)
_STYLES = {"*": "italic", "**": "bold", "***": "bold italic", "~~": "strike"}


class MarkdownStream:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._partial = ""
        # For a partly flushed line: the unfinished last row of the flushed part, and the indent of the later rows.
        self._flushed: tuple[Text, int] | None = None
        self._fence: tuple[str, Syntax] | None = None
        self._table: list[str] = []
        self._num_live_rows = 0

    def write(self, text: str) -> None:
        *lines, self._partial = (self._partial + text).split("\n")
        done = "".join(self._finish_line(line) for line in lines)
        while len(self._partial) > _MAX_PARTIAL:
            done += self._end_table() + self._flush_partial()
        self._draw(done, self._live_rows())

    def close(self) -> None:
        line, self._partial = self._partial, ""
        self._draw((self._finish_line(line) if line else "") + self._end_table(), [])

    def _draw(self, done: str, live: list[Text]) -> None:
        """Replace the live rows with the `done` text and new live rows, leaving the cursor on the last one.

        Live rows take at most half of the screen, since a row that has scrolled away cannot be erased.
        """
        live = live[-max(1, self._console.height // 2) :]
        erase = "\r\x1b[K" + "\x1b[A\x1b[K" * (self._num_live_rows - 1) if self._num_live_rows else ""
        output = erase + done + self._ansi(*live).removesuffix("\n")
        self._num_live_rows = len(live)
        self._console.file.write(output.encode(self._console.encoding, "replace").decode(self._console.encoding))
        self._console.file.flush()

    def _live_rows(self) -> list[Text]:
        held = [row for line in self._table[-self._console.height :] for row in self._wrap(Text(_sanitize(line)), 0)]
        return held + self._wrap(*self._styled(self._partial)) if self._partial else held

    def _finish_line(self, line: str) -> str:
        if not (self._fence or self._flushed) and line.lstrip().startswith("|"):
            self._table.append(line)
            return self._end_table() if len(self._table) >= _MAX_TABLE_ROWS else ""
        table = self._end_table()
        if not self._flushed and self._toggle_fence(line):
            return table + self._ansi(Text(_sanitize(line), "dim"))
        text, indent = self._styled(line)
        self._flushed = None
        # Code is left for the terminal to wrap, so that copying it adds no line breaks.
        return table + (self._ansi(text) if self._fence else self._ansi(*self._wrap(text, indent)))

    def _toggle_fence(self, line: str) -> bool:
        """Open or close a code block if the line is a fence, and return whether it did."""
        if not (match := _FENCE.match(line)):
            return False
        if not self._fence:
            self._fence = match[1], Syntax("", match[2] or "text", theme="ansi_light")
            return True
        if is_closed := match[1].startswith(self._fence[0]) and not match[2]:
            self._fence = None
        return is_closed

    def _flush_partial(self) -> str:
        """Return the finished rows of a long line's first half. The cut avoids words and styled spans if it can."""
        half = _MAX_PARTIAL // 2
        masked = _SPAN.sub(lambda span: "x" * len(span[0]), self._partial[:_MAX_PARTIAL])
        cut = len(masked[: max(0, masked.rfind(" ", 0, half))].rstrip()) or half
        text, indent = self._styled(self._partial[:cut])
        *rows, last = self._wrap(text, indent)
        self._partial, self._flushed = self._partial[cut:], (last, indent)
        return self._ansi(*rows)

    def _styled(self, line: str) -> tuple[Text, int]:
        """Return the styled line, and the indent of its wrapped rows."""
        line = _sanitize(line)
        if self._flushed:
            return self._flushed[0] + self._body(line), self._flushed[1]
        if self._fence:
            return self._body(line), 0
        if heading := _HEADING.match(line):
            return _inline(line[heading.end() :], "bold underline" if len(heading[1]) < 3 else "bold"), 0
        if _RULE.fullmatch(line):
            return Text(line, "dim"), 0
        marker = _MARKER.match(line)
        assert marker
        lead = marker[0]
        if marker[2] and not self._console.options.ascii_only:
            lead = lead.replace(marker[2], "•")
        return Text.assemble((lead, "cyan"), _inline(line[marker.end() :])), min(len(lead), self._console.width // 2)

    def _body(self, line: str) -> Text:
        return self._fence[1].highlight(line)[: len(line)] if self._fence else _inline(line)

    def _wrap(self, text: Text, indent: int) -> list[Text]:
        """Wrap text into rows. The last column stays empty, since terminals differ on the cursor's place after it."""
        first, *rest = text[indent:].wrap(self._console, max(2, self._console.width - 1 - indent), overflow="fold")
        return [text[:indent] + first, *(Text(" " * indent) + row for row in rest)]

    def _end_table(self) -> str:
        lines, self._table = [_sanitize(line) for line in self._table], []
        if table := _table(lines, self._console.width):
            with self._console.capture() as capture:
                self._console.print(table)
            return capture.get()
        return self._ansi(*(row for line in lines for row in self._wrap(Text(line), 0)))

    def _ansi(self, *rows: Text) -> str:
        with self._console.capture() as capture:
            for row in rows:
                self._console.print(row, soft_wrap=True)
        return capture.get()


@contextlib.contextmanager
def markdown_display() -> Iterator[Write]:
    """Yield a function that renders streamed Markdown. Echo is off meanwhile, since typing would move the cursor."""
    if (console := Console()).is_dumb_terminal:
        yield write
        return
    stream, modes = MarkdownStream(console), termios.tcgetattr(sys.stdin)
    termios.tcsetattr(sys.stdin, termios.TCSANOW, [*modes[:3], modes[3] & ~termios.ECHO, *modes[4:]])
    try:
        yield stream.write
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
        stream.close()


def _sanitize(line: str) -> str:
    return printable(line.removesuffix("\r")).expandtabs(4)


def _inline(line: str, style: str = "") -> Text:
    text, end = Text(style=style), 0
    for span in _SPAN.finditer(line):
        text.append(line[end : span.start()])
        text.append(Text(span["code"], "bold cyan") if span["code"] else _inline(span["inner"], _STYLES[span["mark"]]))
        end = span.end()
    return text.append(line[end:])


def _table(lines: list[str], width: int) -> RenderableType | None:
    """Return the lines as a table, or None if they are not a table or it would not fit the width."""
    rows = [[cell.strip() for cell in re.split(r"(?<!\\)\|", line.strip().removesuffix("|"))[1:]] for line in lines]
    if len(rows) < 2 or len({*map(len, rows)}) > 1 or not 0 < len(rows[0]) * _MIN_COLUMN_WIDTH <= width:
        return None
    if not all(map(_DIVIDER.fullmatch, rows[1])):
        return None
    columns = (
        Column(_inline(name), justify="right" if divider.endswith("-:") else "left", overflow="fold")
        for name, divider in zip(rows[0], rows[1], strict=True)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows[2:]:
        table.add_row(*map(_inline, row))
    return table

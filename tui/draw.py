"""Text, bars and charts. They use the terminal's own colours, so they suit a light one as well as a dark one."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich.segment import Segment
from textual.color import Color
from textual.content import Content
from textual.filter import LineFilter

from omlx.tui.words import literal

BLUE, MAGENTA, CYAN = "ansi_bright_blue", "ansi_magenta", "ansi_cyan"
GREEN, YELLOW, RED, FAINT = "ansi_green", "ansi_yellow", "ansi_red", "ansi_bright_black"

_EIGHTHS = " ▁▂▃▄▅▆▇█"
_SHADES = "█▒░"


def text(*parts: str | tuple[str, str] | Content) -> Content:
    """Join strings and (string, style) pairs. All text comes through here, so none is taken for markup or a code."""
    return Content.assemble(*map(_content, parts))


def _content(part: str | tuple[str, str] | Content) -> Content:
    if isinstance(part, Content):
        return part
    return Content(literal(part)) if isinstance(part, str) else Content.styled(literal(part[0]), part[1])


def lines(rows: Iterable[Content]) -> Content:
    return Content("\n").join(rows)


def fit(content: Content, width: int, right: bool = False) -> Content:
    """Exactly `width` cells."""
    content = content.truncate(width, ellipsis=True) if width > 0 else Content()
    gap = max(0, width - content.cell_length)
    return content.pad_left(gap) if right else content.pad_right(gap)


def bar(fraction: float, width: int, colour: str) -> Content:
    filled = max(0, min(width, math.ceil(fraction * width)))
    return text(("━" * filled, colour), ("─" * (width - filled), FAINT))


def pressure(fraction: float) -> str:
    return RED if fraction >= 0.95 else YELLOW if fraction >= 0.8 else GREEN


@dataclass(frozen=True)
class Stack:
    """Series drawn on top of one another. Where there is no colour, shades tell them apart."""

    colours: Sequence[str]
    shaded: bool

    def swatch(self, series: int) -> Content:
        return text((_SHADES[series] if self.shaded else "■", self.colours[series]))

    def chart(self, samples: Sequence[Sequence[float]], top: float, width: int, height: int) -> list[Content]:
        """A column for each of the latest samples, the last on the right."""
        shown = samples[-width:] if width > 0 else []
        scale = 8 * height / (top or 1)
        columns = [[math.ceil(level * scale) for level in itertools.accumulate(sample)] for sample in shown]
        rows = []
        for floor in range(8 * (height - 1), -1, -8):
            empty = (" ", "") if floor else ("▁", FAINT)
            cells = [empty] * (width - len(columns)) + [self._cell(levels, floor) or empty for levels in columns]
            runs = itertools.groupby(cells, key=lambda cell: cell[1])
            rows.append(text(*(("".join(glyph for glyph, _ in run), style) for style, run in runs)))
        return rows

    def _cell(self, levels: list[int], floor: int) -> tuple[str, str] | None:
        """`levels` are where each series ends, in eighths of a cell. A cell has room for two colours."""
        if levels[-1] <= floor:
            return None
        ends = [min(8, max(0, level - floor)) for level in levels]
        shares = [end - start for start, end in itertools.pairwise([0, *ends])]
        largest, *others = sorted(range(len(shares)), key=lambda series: -shares[series])
        if self.shaded and largest:
            return _SHADES[largest], ""
        if ends[-1] < 8 or shares[largest] == 8 or self.shaded:
            return _EIGHTHS[ends[-1]], self.colours[largest]
        lower, upper = sorted((largest, others[0]))
        return _EIGHTHS[ends[lower]], f"{self.colours[lower]} on {self.colours[upper]}"


class Ascii(LineFilter):
    """Redraws the screen for a terminal that has no Unicode."""

    _TABLE = str.maketrans("╭╮╰╯│─━▁▂▃▄▅▆▇█▒░■●○▶…·↑↓", "++++|-=_..::####%:#*o>~-^v")

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [segment._replace(text=self._plain(segment.text)) for segment in segments]

    def _plain(self, drawn: str) -> str:
        return "".join(c if c.isascii() else "?" * Segment(c).cell_length for c in drawn.translate(self._TABLE))

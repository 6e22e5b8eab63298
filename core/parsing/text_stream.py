"""A buffer of streamed text, and the primitives that every parser in this package reads it with.

A parser is a generator, of type `Parse[T]`, that yields when it needs more text and returns its result. It decides
nothing until enough text has arrived, so the result does not depend on how the text was split into tokens.

Markup is described by shapes. A shape is literal text with holes, such as `<function=$name>`. Any whitespace, or none,
matches before a shape, after a `{` and wherever the shape has whitespace. `$end` matches the end of the text, and
`$junk` a few arbitrary characters on one line. The characters in `_LOOK_ALIKES` also match their ASCII forms.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")
# DeepSeek's markers contain these characters, and models often write the ASCII ones instead.
_LOOK_ALIKES = {"｜": "|", "▁": "_"}
_AS_ASCII = str.maketrans(_LOOK_ALIKES)
_MAX_JUNK = 48


class Malformed(Exception):
    """The text began like a tool call but is not a valid one."""


def as_ascii(marker: str) -> str:
    return marker.translate(_AS_ASCII)


@lru_cache(maxsize=4096)
def split_shape(shape: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\$[a-z]+|\s+|\{|[^\s${]+", shape))


def prefix_of(shape: str) -> str:
    """Return the literal text that every match of the shape starts with."""
    first = "".join(split_shape(shape.lstrip())[:1])
    return "" if first.startswith("$") else first


@lru_cache(maxsize=256)
def marker_regex(*markers: str) -> re.Pattern[str]:
    """Return a regex that finds the start of any marker, including a partial marker at the end of the text."""
    patterns = (
        re.escape(marker[0]) + "".join(rf"(?:[{re.escape(c + _LOOK_ALIKES.get(c, ''))}]|\Z)" for c in marker[1:12])
        for marker in sorted(set(markers) - {""})
    )
    return re.compile("|".join(patterns) or "(?!)")


@lru_cache(maxsize=256)
def _hole_regex(name: str, in_tag_name: bool, following: str) -> re.Pattern[str]:
    if following == '"':
        return re.compile(r'[^"\n]*')
    if name == "$key":
        return re.compile(r"[^<>/\n]*" if in_tag_name else r"[^<>\n]*")
    return re.compile(rf"""[^\s<>"'`(){{}}\[\],={re.escape(following)}]*""")


class TextStream:
    """Text that arrives in pieces, with a read position. Consumed text is kept, so that parsers can backtrack."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._past: list[str] = []
        self._num_past = 0
        self.ended = False
        self.truncated = False

    @classmethod
    def from_text(cls, text: str) -> "TextStream":
        """Return a stream that has already ended, on which a parser finishes without yielding."""
        stream = cls()
        stream.feed(text)
        stream.ended = True
        return stream

    @property
    def position(self) -> int:
        return self._num_past + self._at

    def feed(self, text: str) -> None:
        if self._at:
            self._past.append(self._text[: self._at])
            self._num_past += self._at
        self._text, self._at = self._text[self._at :] + text, 0

    def seek(self, position: int) -> None:
        pieces = [self._text]
        while position < self._num_past:
            pieces.append(self._past.pop())
            self._num_past -= len(pieces[-1])
        self._text, self._at = "".join(reversed(pieces)), position - self._num_past

    def since(self, start: int) -> str:
        """Return the text from `start` to the current position."""
        length = self.position - start
        self.seek(start)
        self._at += length
        return self._text[self._at - length : self._at]

    def peek(self) -> Parse[str]:
        """Return the next character without consuming it, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def next(self) -> Parse[str]:
        char = yield from self.peek()
        self._at += len(char)
        return char

    def starts_with(self, literal: str) -> Parse[bool]:
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if not literal.isascii() and as_ascii(literal).startswith(as_ascii(ahead)):
                ahead = literal[: len(ahead)]
            if ahead == literal:
                break
            if self.ended or not literal.startswith(ahead):
                return False
            yield
        return True

    def take(self, literal: str) -> Parse[bool]:
        found = yield from self.starts_with(literal)
        self._at += len(literal) * found
        return found

    def take_while(self, characters: re.Pattern[str]) -> Parse[str]:
        """Consume and return the longest run of `characters`."""
        pieces = []
        while match := characters.match(self._text, self._at):
            pieces.append(match[0])
            self._at = match.end()
            if self._at < len(self._text) or self.ended:
                break
            yield
        return "".join(pieces)

    def until(self, stop: re.Pattern[str], sink: Sink) -> Parse[bool]:
        """Pass text to `sink` as it arrives, up to a match of `stop`. Returns False if the text ends first."""
        while True:
            match = stop.search(self._text, self._at)
            end = match.start() if match else len(self._text)
            if end > self._at:
                start, self._at = self._at, end
                sink(self._text[start:end])
            if match or self.ended:
                return bool(match)
            yield

    def match(self, *shapes: str) -> Parse[dict[str, str] | None]:
        """Consume the first shape that matches and return its holes' values. If none matches, consume nothing."""
        start = self.position
        for shape in shapes:
            if (holes := (yield from self._match_shape(split_shape(shape)))) is not None:
                return holes
            self.seek(start)
        return None

    def skip(self, *shapes: str) -> Parse[bool]:
        return (yield from self.match(*shapes)) is not None

    def ahead(self, *shapes: str) -> Parse[bool]:
        """Return whether one of the shapes comes next, without consuming it."""
        start = self.position
        found = yield from self.skip(*shapes)
        self.seek(start)
        return found

    def _skip_junk(self, following: str, last: str) -> Parse[bool]:
        """Consume text up to the shape's next literal. Fails if the shape's last literal comes first."""
        for _ in range(_MAX_JUNK):
            if (yield from self.starts_with(following)):
                return True
            if (yield from self.starts_with(last)) or (yield from self.next()) in ("\n", ""):
                break
        return False

    def _match_shape(self, parts: tuple[str, ...]) -> Parse[dict[str, str] | None]:
        holes = {}
        for index, part in enumerate(parts):
            if index == 0 or part.isspace() or parts[index - 1] == "{":
                yield from self.take_while(SPACE)
            if part == "$end":
                fits = not (yield from self.peek())
            elif part == "$junk":
                fits = yield from self._skip_junk(
                    next(each for each in parts[index + 1 :] if not each.isspace()), parts[-1]
                )
            elif part.startswith("$"):
                following = "".join(parts[index + 1 : index + 2])[:1]
                holes[part[1:]] = yield from self.take_while(
                    _hole_regex(part, parts[index - 1].endswith("<"), following)
                )
                fits = bool(holes[part[1:]])
            else:
                fits = part.isspace() or (yield from self.take(part))
            if not fits:
                return None
        return holes

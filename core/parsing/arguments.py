"""Converts tool arguments in JSON, Python syntax or Gemma's notation to JSON as they stream. Nothing is evaluated.

`ToolCallParser` calls a codec's `read` after a call's head. A codec writes a JSON object, typed by the tool's schema,
and leaves the final brace to its caller. The other codec is in `tags`.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson

from omlx.core.parsing.json_schema import Schema
from omlx.core.parsing.text_stream import SPACE, Malformed, Parse, Sink, TextStream, marker_regex

TEXT_KINDS = ({"string"}, {"string", "null"})

_MAX_DEPTH = 64
_BRACKETS = {"[": "]", "(": ")"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_KINDS = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_ESCAPES = dict(zip("bfnrt/\\\"'", "\b\f\n\r\t/\\\"'", strict=True))
_NUM_DIGITS = {"x": 2, "u": 4, "U": 8}
_WORD = re.compile(r"[\w.+$@/-]*")
_KEY = re.compile(r"[\w.+$@/ -]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class BracketCodec:
    """Arguments whose syntax delimits each value. `quote` is an extra string delimiter with no escapes."""

    opening: str = "{"
    closing: str = "}"
    assign: str = ":"
    quote: str = ""
    separator: str = ","
    sorts_keys: bool = False

    def opens(self, stream: TextStream, ends: list[str]) -> Parse[bool]:
        return stream.ahead(self.opening)

    def read(self, stream: TextStream, schema: Schema, ends: list[str], write: Sink) -> Parse[None]:
        literals = LiteralParser(stream, self.quote)

        def value(key: str) -> Parse[None]:
            kinds = schema.member(key).kinds()
            yield from stream.take_while(SPACE)
            start = stream.position
            quote = yield from literals.opening_quote()
            if not quote and self.quote and (text := (yield from self._unopened(stream, kinds))):
                write(json_string(text))
            elif quote and kinds and "string" not in kinds:
                write(coerce((yield from literals.whole_string(quote)), kinds))
            elif not quote and kinds in TEXT_KINDS:
                yield from literals.value(lambda _: None)
                write(coerce(stream.since(start), {"null"}))
            else:
                stream.seek(start)
                yield from literals.value(write)

        yield from stream.skip(self.opening)
        yield from literals.members(self.closing, write, value)

    def _unopened(self, stream: TextStream, kinds: set[str]) -> Parse[str]:
        """Consume a string that lacks its opening quote, provided that the next quote can only be its closing one."""
        start, pieces = stream.position, list[str]()
        if ("string" in kinds or not kinds) and (yield from stream.peek()) not in "[{":
            yield from stream.until(marker_regex(self.quote[0], self.closing), pieces.append)
            has_next_key = re.search(rf"{self.separator}\s*[\w.-]+{self.assign}", "".join(pieces))
            is_closed = not has_next_key and (yield from stream.take(self.quote))
            if is_closed and (yield from stream.ahead(self.separator, self.closing)):
                return "".join(pieces)
        stream.seek(start)
        return ""

    def around(self, key: str, kind: str) -> tuple[str, str]:
        """Return the text before and after an argument's value."""
        quote = self.quote if kind == "string" else ""
        return key + self.assign + quote, quote

    @property
    def raw_strings(self) -> bool:
        return bool(self.quote)


JSON = BracketCodec()


def coerce_tree(value: Any, schema: Schema) -> str:
    """Return JSON for nested lists and dicts of strings, with each string converted to its type in the schema."""
    if isinstance(value, dict):
        members = (f"{json_string(key)}: {coerce_tree(each, schema.member(key))}" for key, each in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(coerce_tree(each, schema.item()) for each in value) + "]"
    kinds = schema.kinds()
    if not value and "string" not in kinds and kinds & {"array", "object"}:
        return "[]" if "array" in kinds else "{}"
    return coerce(value, kinds)


def json_string(text: str) -> str:
    return orjson.dumps(text).decode()


def coerce(raw: str, kinds: set[str]) -> str:
    """Return JSON for untyped text: a value of one of `kinds` if the text parses as one, or else a string."""
    stream, pieces = TextStream.from_text(raw.strip()), list[str]()
    with suppress(Malformed):
        next(LiteralParser(stream).value(pieces.append), None)
        kind = _KINDS.get(pieces[0][0], "number")
        if stream.position == len(raw.strip()) and kind != "string" and (kind in kinds or not kinds):
            return "".join(pieces)
    return json_string(raw)


class LiteralParser:
    """Parses one value and writes it as JSON. `quote` is an extra string delimiter with no escapes."""

    def __init__(self, stream: TextStream, quote: str = "") -> None:
        self._stream = stream
        self._quote = quote
        self._quotes = (quote,) * bool(quote) + ('"""', "'''", '"', "'")

    def value(self, write: Sink, depth: int = 0) -> Parse[None]:
        stream = self._stream
        if depth > _MAX_DEPTH:
            raise Malformed
        if quote := (yield from self.opening_quote()):
            write('"')
            yield from self.string(quote, lambda text: write(json_string(text)[1:-1]))
            write('"')
        elif (yield from stream.take("{")):
            yield from self.members("}", write, lambda _: self.value(write, depth + 1))
            write("}")
        elif (bracket := (yield from stream.peek())) in _BRACKETS:
            yield from stream.next()
            write("[")
            yield from self._separated(_BRACKETS[bracket], write, lambda: self.value(write, depth + 1))
            write("]")
        else:
            write(_scalar((yield from stream.take_while(_WORD))))

    def members(self, closing: str, write: Sink, read_value: Callable[[str], Parse[None]]) -> Parse[None]:
        """Parse an object's members, starting after its opening bracket. The caller writes the closing brace."""

        def member() -> Parse[None]:
            quote = yield from self.opening_quote()
            key = (
                (yield from self.whole_string(quote)) if quote else (yield from self._stream.take_while(_KEY)).rstrip()
            )
            if not (key or quote) or not (yield from self._stream.skip(":", "=")):
                raise Malformed
            write(json_string(key) + ": ")
            yield from read_value(key)

        write("{")
        yield from self._separated(closing, write, member)

    def opening_quote(self) -> Parse[str]:
        yield from self._stream.take_while(SPACE)
        for quote in self._quotes:
            if (yield from self._stream.take(quote)):
                return quote
        return ""

    def whole_string(self, quote: str) -> Parse[str]:
        pieces: list[str] = []
        yield from self.string(quote, pieces.append)
        return "".join(pieces)

    def string(self, quote: str, sink: Sink) -> Parse[None]:
        escape = "" if quote == self._quote else "\\"
        stop = marker_regex(quote, escape)
        while (yield from self._stream.until(stop, sink)):
            if (yield from self._stream.take(quote)):
                return
            char = yield from self._stream.next()
            sink((yield from self._escaped()) if char == escape else char)
        raise Malformed

    def _escaped(self) -> Parse[str]:
        stream = self._stream
        letter = yield from stream.next()
        if letter not in _NUM_DIGITS or (code := (yield from self._hex(_NUM_DIGITS[letter]))) is None:
            return _ESCAPES.get(letter, "\\" + letter)
        start = stream.position
        if 0xD800 <= code < 0xDC00 and (yield from stream.take("\\u")):
            if 0xDC00 <= (low := (yield from self._hex(4)) or 0) < 0xE000:
                return chr(0x10000 + (code - 0xD800) * 0x400 + low - 0xDC00)
            stream.seek(start)
        return "\ufffd" if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)

    def _hex(self, num_digits: int) -> Parse[int | None]:
        start = self._stream.position
        for _ in range(num_digits):
            if not re.match("[0-9a-fA-F]", (yield from self._stream.next())):
                self._stream.seek(start)
                return None
        return int(self._stream.since(start), 16)

    def _separated(self, closing: str, write: Sink, read: Callable[[], Parse[None]]) -> Parse[None]:
        separator = ""
        while not (yield from self._stream.skip(closing)):
            if separator:
                write(separator)
            yield from read()
            separator = ", "
            if not ((yield from self._stream.skip(",")) or (yield from self._stream.ahead(closing))):
                raise Malformed


def _scalar(word: str) -> str:
    # Clients' JSON parsers reject a number that overflows a float.
    if _NUMBER.fullmatch(word) and math.isfinite(float(word)):
        return word
    if not re.search(r"\w", word):
        raise Malformed
    return _CONSTANTS.get(word.lower()) or json_string(word)

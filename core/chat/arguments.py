"""The ways that a call's arguments are written. Each reads its own, and writes a JSON object as it goes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from omlx.core.chat.literals import Literals, quoted, typed
from omlx.core.chat.schema import Schema
from omlx.core.chat.source import Malformed, Sink, Source, Step, lead, starts_of

_TEXT_KINDS = ({"string"}, {"string", "null"})

_IsNext = Callable[[str, bool], bool]


@dataclass(frozen=True)
class Bracketed:
    """JSON and its relatives, where the notation itself shows where a value ends."""

    opening: str = "{"
    closing: str = "}"
    assign: str = ":"
    quote: str = ""
    separator: str = ","
    sorts_keys: bool = False

    def opens(self, source: Source, ends: list[str]) -> Step[bool]:
        return source.ahead(self.opening)

    def read(self, source: Source, schema: Schema, ends: list[str], write: Sink) -> Step[None]:
        literals = Literals(source, self.quote)

        def value(key: str) -> Step[None]:
            kinds = schema.member(key).kinds()
            yield from source.run()
            start = source.position
            quote = yield from literals.opening_quote()
            if quote and kinds and "string" not in kinds:
                write(typed((yield from literals.whole_string(quote)), kinds))
            elif not quote and kinds in _TEXT_KINDS:
                yield from literals.value(lambda _: None)
                write(typed(source.since(start), {"null"}))
            else:
                source.seek(start)
                yield from literals.value(write)

        yield from source.skip(self.opening)
        yield from literals.members(self.closing, write, value)

    def around(self, key: str, kind: str) -> tuple[str, str]:
        """The text before and after a value."""
        quote = self.quote if kind == "string" else ""
        return key + self.assign + quote, quote

    @property
    def raw_strings(self) -> bool:
        return bool(self.quote)


@dataclass(frozen=True)
class Tags:
    """A tag for each argument, around a raw value that the schema gives a type.

    `frame` may stand just inside the tags, and is not part of the value. Where lists and objects are tags too,
    each of those starts with `nesting`.
    """

    head: str
    tail: str
    frame: tuple[str, str] = ("", "")
    nesting: str = ""
    separator: str = "\n"
    opening = closing = ""
    raw_strings = True
    sorts_keys = False

    def opens(self, source: Source, ends: list[str]) -> Step[bool]:
        return source.ahead(self.head, *ends)

    def read(self, source: Source, schema: Schema, ends: list[str], write: Sink) -> Step[None]:
        keys: set[str] = set()
        declared = schema.properties()
        has_lines = "\n" in source.since(max(source.position - 1, 0)) + (yield from source.peek())

        def is_next(key: str, starts_line: bool) -> bool:
            """A tag that repeats a key is text, and so is an unknown one that is not laid out like the first."""
            return key not in keys and (key in declared or not declared or starts_line or not has_lines)

        write("{")
        while holes := (yield from source.match(self.head)):
            write(", " * bool(keys) + quoted(holes["key"]) + ": ")
            keys.add(holes["key"])
            yield from self._value(source, schema.member(holes["key"]), holes, ends, is_next, write)
        # Without its closing tag, only the schema can tell that a call is whole.
        if not (yield from source.ahead(*ends)) and (source.truncated or schema.required() - keys):
            raise Malformed
        write("}")

    def around(self, key: str, kind: str) -> tuple[str, str]:
        head = self.head.replace("$string", str(kind == "string").lower()).replace("$type", kind)
        padding = self.frame[0] if self.frame[0].isspace() else ""
        return head.replace("$key", key) + padding, padding + self.tail.replace("$key", key)

    def _value(
        self, source: Source, schema: Schema, holes: dict[str, str], ends: list[str], is_next: _IsNext, write: Sink
    ) -> Step[None]:
        said_string = holes.get("string") == "true" or holes.get("type") == "string"
        kinds = schema.kinds()
        if said_string and ("string" in kinds or not kinds):
            kinds = {"string"}
        tail = self.tail.replace("$key", holes["key"])
        framed = yield from source.take(self.frame[0])
        padding = self.frame[1] if framed or self.frame[1].isspace() else ""
        may_be_null = "null" in kinds and (yield from source.ahead("null", "None"))
        if kinds in _TEXT_KINDS and not may_be_null:
            write('"')
            yield from self._raw(source, padding, tail, ends, is_next, lambda text: write(quoted(text)[1:-1]))
            write('"')
        else:
            pieces: list[str] = []
            yield from self._raw(source, padding, tail, ends, lambda *_: True, pieces.append)
            raw = "".join(pieces)
            write(conform(_tree(raw, self.nesting), schema) if self.nesting else typed(raw, kinds))

    def _raw(
        self, source: Source, padding: str, tail: str, ends: list[str], is_next: _IsNext, sink: Sink
    ) -> Step[None]:
        last = ends[0] + " $end"
        stop = starts_of(padding + tail, tail, padding + lead(last), lead(last))
        while (yield from source.until(stop, sink)):
            start = source.position
            if (yield from source.take(padding + tail)) or (yield from source.take(tail)):
                if (yield from self._closes(source, tail, ends, is_next)):
                    return
            elif (yield from source.ahead(last)) and not source.truncated:
                return  # The model left out the last closing tag.
            source.seek(start)
            sink((yield from source.next()))
        raise Malformed

    def _closes(self, source: Source, tail: str, ends: list[str], is_next: _IsNext) -> Step[bool]:
        """Values have no escapes, so a closing tag counts only before another argument or the end of the call.

        Even that end is part of the value, if the value is closed once more before another is opened.
        """
        start = source.position
        gap = yield from source.run()
        holes = yield from source.match(self.head, "$end")
        source.seek(start)
        if holes is not None:
            return not holes or is_next(holes["key"], "\n" in gap)
        closes = yield from source.skip(*ends)
        stop = starts_of(lead(self.head), tail)
        while closes and (yield from source.until(stop, lambda _: None)) and not (yield from source.ahead(self.head)):
            if (yield from source.take(tail)):
                closes = not (yield from source.ahead(self.head, *ends))
            else:
                yield from source.next()
        source.seek(start)
        return closes


Codec = Bracketed | Tags
JSON = Bracketed()


def conform(value: Any, schema: Schema) -> str:
    """JSON for lists and objects whose leaves are all text, typed by the schema."""
    if isinstance(value, dict):
        members = (f"{quoted(key)}: {conform(each, schema.member(key))}" for key, each in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(conform(each, schema.item()) for each in value) + "]"
    kinds = schema.kinds()
    if not value and "string" not in kinds and kinds & {"array", "object"}:
        return "[]" if "array" in kinds else "{}"
    return typed(value, kinds)


def _tree(raw: str, nesting: str) -> Any:
    """Nested tags as lists and objects, or the text as it is when it holds none."""
    stack: list[tuple[str, list[tuple[str, Any]]]] = [("", [])]
    text, *rest = re.split(re.escape(nesting) + "<(/?)([^<>]+)>", raw)
    for closes, key, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if not closes and len(stack) < 64:
            stack.append((key, []))
        elif closes and key == stack[-1][0]:
            children = stack.pop()[1]
            stack[-1][1].append((key, _branch(children) if children else text))
        else:
            return raw
        text = following
    return _branch(stack[0][1]) if rest and len(stack) == 1 else raw


def _branch(children: list[tuple[str, Any]]) -> Any:
    return [value for _, value in children] if all(key == "item" for key, _ in children) else dict(children)

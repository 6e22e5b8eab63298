"""The codec for tool arguments that have a tag each, such as `<parameter=path>a.py</parameter>`.

Like the codec in `arguments`, it streams out a JSON object without the final brace.

Values have no escapes, so a tag inside a value is either text or a sign that another tag is missing. The tag is text if
the value also closes it, or if it cannot belong to this call. Otherwise the call is repaired if exactly one
interpretation fits the schema, and is malformed if several do.
"""

import json
import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from omlx.core.parsing.arguments import JSON, TEXT_KINDS, coerce, coerce_tree, json_string
from omlx.core.parsing.json_schema import Schema
from omlx.core.parsing.text_stream import SPACE, Malformed, Parse, Sink, TextStream, marker_regex, prefix_of

# The search for a value's closing tag gives up at this depth of unclosed tags, which keeps parsing linear in time.
_MAX_UNCLOSED = 8
_MIN_PARTIAL_TAG = 6


@dataclass(frozen=True)
class TagCodec:
    """Arguments written as `head value tail`. `frame` is optional padding between the tags and the value.

    If lists and objects are written as tags too, `nesting` is the prefix of those tags. With `repairs`, variant
    spellings and missing tags are accepted, and the arguments end at any of `call_heads`.
    """

    head: str
    tail: str
    frame: tuple[str, str] = ("", "")
    nesting: str = ""
    separator: str = "\n"
    repairs: bool = False
    call_heads: tuple[str, ...] = ()
    opening = closing = ""
    raw_strings = True
    sorts_keys = False

    @property
    def heads(self) -> tuple[str, ...]:
        return (self.head, *tag_variants(self.head)) if self.repairs else (self.head,)

    def opens(self, stream: TextStream, ends: list[str]) -> Parse[bool]:
        stray = ["{", *(f"{self.tail} {end}" for end in ends)] if self.repairs else []
        return stream.ahead(*self.heads, *ends, *stray)

    def read(self, stream: TextStream, schema: Schema, ends: list[str], write: Sink) -> Parse[None]:
        if self.repairs and (yield from stream.ahead("{")):
            yield from JSON.read(stream, schema, ends, write)
        else:
            yield from _TagParser(self, stream, schema, ends, write).parse()

    def around(self, key: str, kind: str) -> tuple[str, str]:
        """Return the text before and after an argument's value."""
        head = self.head.replace("$string", str(kind == "string").lower()).replace("$type", kind)
        padding = self.frame[0] if self.frame[0].isspace() else ""
        return head.replace("$key", key) + padding, padding + self.tail.replace("$key", key)


def tag_variants(head: str) -> list[str]:
    """Return the other ways in which models write an opening tag: another attribute style, or a part missing."""
    if match := re.search(r'<([^<>="]+?)(?:=(\$\w+)| name="(\$\w+)")( [^<>]*)?>', head):
        tag, hole = match[1], match[2] or match[3]
        forms = (f'<{tag} name="{hole}">', f'<{tag}="{hole}">', f"<{tag} name={hole}>", f"<{tag}={hole}>")
        return [other for form in forms if (other := head.replace(match[0], form)) != head]
    tags = re.findall(r"<[^<>]+>", head)
    return [head.replace(tag, "", 1) for tag in tags[1:]] if len(tags) == 3 and "$key" in head else []


def resembles(written: str, marker: str) -> bool:
    """Return whether a tag is the marker or a misspelling of it."""
    return SequenceMatcher(None, written.lower(), marker.strip().lower()).ratio() >= 0.8


class _TagParser:
    """Parses the arguments of one call."""

    def __init__(self, tags: TagCodec, stream: TextStream, schema: Schema, ends: list[str], write: Sink) -> None:
        self._tags, self._stream, self._schema, self._ends, self._write = tags, stream, schema, ends, write
        self._heads = tags.heads
        self._declared = schema.properties()
        self._keys: set[str] = set()
        self._has_lines = False
        # Text in a string after a plausible closing tag. It could be another argument whose opening tag is missing.
        self._ambiguous: list[str] = []
        self._ambiguous_at = 0
        # The keys of opening tags that strings contain and never close. None stands for tags that are clearly text.
        self._unclosed: set[str | None] = set()

    def parse(self) -> Parse[None]:
        stream, tags = self._stream, self._tags
        self._has_lines = "\n" in stream.since(max(stream.position - 1, 0)) + (yield from stream.peek())
        self._write("{")
        while not (yield from stream.ahead(*tags.call_heads)) and (holes := (yield from stream.match(*self._heads))):
            key = holes["key"].strip('"')
            # A key of several words means that the tag lost its `>` and ran into the value.
            if tags.repairs and self._declared and key not in self._declared and len(key.split()) > 1:
                raise Malformed
            self._write(", " * bool(self._keys) + json_string(key) + ": ")
            self._keys.add(key)
            yield from self._value(key, holes)
        if tags.repairs and "$key" not in tags.tail:
            yield from stream.skip(tags.tail)
        # If the call's closing tag is missing, only the schema can show that the call is complete.
        if not (yield from stream.ahead(*self._ends)) and (stream.truncated or self._schema.required() - self._keys):
            raise Malformed
        if any(self._could_be(key, text) for key in self._declared.keys() - self._keys for text in self._ambiguous):
            raise Malformed

    def _could_be(self, key: str, text: str) -> bool:
        """Return whether the text could be the value of `key`, with the opening tag missing or damaged."""
        schema = self._schema.member(key)
        is_named = re.search(rf"\b{re.escape(key)}\b", text[:80])
        return bool(is_named) or schema.is_valid(json.loads(coerce(text.strip(), schema.kinds())))

    def _check_string(self, text: str) -> None:
        """Raise Malformed if a tag at either end of a string may be doubled, or may belong to another argument."""
        tags = self._tags
        if not tags.repairs or "$key" in tags.tail:
            return
        opener = prefix_of(tags.head[tags.head.rindex("<") :])
        surplus = text.count(tags.tail) - text.count(opener)
        missing = (tags.around(key, "string")[0].strip() for key in self._declared.keys() - self._keys)
        if text.rstrip().endswith(tags.tail) and (surplus > 0 or any(head in text for head in missing)):
            raise Malformed
        if surplus < 0 and opener.endswith(">") and text.lstrip().startswith(opener):
            raise Malformed

    def _value(self, key: str, holes: dict[str, str]) -> Parse[None]:
        stream, tags, schema, write = self._stream, self._tags, self._schema.member(key), self._write
        kinds = schema.kinds()
        if (holes.get("string") == "true" or holes.get("type") == "string") and ("string" in kinds or not kinds):
            kinds = {"string"}
        framed = yield from stream.take(tags.frame[0])
        padding = tags.frame[1] if framed or tags.frame[1].isspace() else ""
        may_be_null = "null" in kinds and (yield from stream.ahead("null", "None"))
        pieces: list[str] = []
        if kinds in TEXT_KINDS and not may_be_null:

            def write_piece(text: str) -> None:
                pieces.append(text)
                write(json_string(text)[1:-1])

            write('"')
            first, self._ambiguous_at = stream.position, 0
            yield from self._read_raw(key, padding, True, write_piece)
            self._check_string(text := "".join(pieces))
            self._ambiguous += [text[self._ambiguous_at - first :]] * bool(self._ambiguous_at)
            write('"')
            return
        yield from self._read_raw(key, padding, False, pieces.append)
        raw = "".join(pieces)
        value = coerce_tree(_tree(raw, tags.nesting), schema) if tags.nesting else coerce(raw, kinds)
        if tags.repairs and tags.nesting and tags.nesting in value:
            raise Malformed
        # In a union type, `5` stays a string if only the string alternative accepts it.
        is_text = (
            "string" in kinds
            and value[0] not in '"n'
            and not schema.is_valid(json.loads(value))
            and schema.is_valid(raw)
        )
        write(json_string(raw) if is_text else value)

    def _read_raw(self, key: str, padding: str, is_string: bool, sink: Sink) -> Parse[None]:
        """Pass a value's raw text to `sink`, and consume its closing tag."""
        stream, tags, first = self._stream, self._tags, self._stream.position
        tail, last = tags.tail.replace("$key", key), self._ends[0] + " $end"
        repairs, was_closed = tags.repairs, False
        marks = [tail, prefix_of(last), *([*map(prefix_of, (*self._heads, *self._ends)), "</"] if repairs else [])]
        marks = [mark for mark in marks if mark]
        gap = padding or "\n" * repairs
        stop = marker_regex(*marks, *(gap + mark for mark in marks))
        while (yield from stream.until(stop, sink)):
            start = end = stream.position
            if (yield from stream.take(padding + tail)) or (yield from stream.take(tail)):
                if (yield from self._closes(tail, is_string)):
                    return
                if repairs and (yield from self._looks_like_closer()):
                    was_closed, self._ambiguous_at = True, stream.position
                if was_closed and not is_string:
                    raise Malformed
                end = stream.position
            elif (yield from self._is_at(gap, last)) and not stream.truncated:
                if self._ends_in_partial_tag(first, start, tail):
                    raise Malformed
                return  # The model left out the last closing tag.
            elif repairs and (yield from self._is_at(gap, *marks)) and not (yield from self._is_at(gap, tail)):
                if (resolved := (yield from self._resolve_tag(key, tail, first, is_string))) is None:
                    if was_closed or self._ends_in_partial_tag(first, start, tail):
                        raise Malformed
                    return
                end = resolved
            stream.seek(max(end, start + 1))
            sink(stream.since(start))
        raise Malformed

    def _ends_in_partial_tag(self, first: int, end: int, tail: str) -> bool:
        """Return whether a value that has no closing tag ends in a fragment of that tag."""
        text = self._stream.since(first)[: end - first].rstrip()
        pieces = (piece for size in range(_MIN_PARTIAL_TAG, len(tail)) for piece in (tail[:size], tail[-size:]))
        return text.endswith(tuple(pieces))

    def _is_at(self, gap: str, *shapes: str) -> Parse[bool]:
        """Return whether one of the shapes comes next, after an optional `gap`. Other whitespace is the value's."""
        stream, start = self._stream, self._stream.position
        yield from stream.take(gap)
        is_there = not (yield from stream.peek()).isspace() and (yield from stream.ahead(*shapes))
        stream.seek(start)
        return is_there

    def _is_new_argument(self, key: str, starts_line: bool) -> bool:
        """Return whether a tag starts an argument. A repeated key is text, as is an unknown key in mid-line."""
        is_known = key in self._declared or not self._declared
        return key not in self._keys and (is_known or starts_line or not self._has_lines)

    def _closes(self, tail: str, is_string: bool) -> Parse[bool]:
        """Return whether the closing tag just consumed ends the value.

        Another argument or the end of the call must follow the tag. Even the end of the call is part of the value if
        one more closing tag comes before the next opening tag.
        """
        stream, start = self._stream, self._stream.position
        gap = yield from stream.take_while(SPACE)
        holes = yield from stream.match(*self._heads, "$end")
        stream.seek(start)
        if holes is not None:
            return not (holes and is_string) or self._is_new_argument(holes["key"].strip('"'), "\n" in gap)
        closes, opens = (yield from stream.ahead(*self._ends)), (*self._heads, *self._tags.call_heads)
        stop = marker_regex(*map(prefix_of, opens), tail)
        while closes and (yield from stream.until(stop, len)) and not (yield from stream.ahead(*opens)):
            if (yield from stream.take(tail)):
                closes = not (yield from stream.ahead(*self._heads, *self._ends))
            else:
                yield from stream.next()
        stream.seek(start)
        return closes

    def _looks_like_closer(self) -> Parse[bool]:
        """Return whether the closing tag just consumed is followed by the same layout as a real one."""
        following = yield from self._stream.peek()
        return following == "\n" or not (self._has_lines or following.isspace())

    def _resolve_tag(self, key: str, tail: str, first: int, is_string: bool) -> Parse[int | None]:
        """Interpret a tag inside the value that began at `first`, and return the position that the value extends to.

        None means that the value ended here without its closing tag. A wrong closing tag has then been consumed.
        """
        stream, start = self._stream, self._stream.position
        if "$key" in self._tags.tail:
            # When the key is the tag's name, nested values are tags too, so tags cannot be counted and nothing is
            # repaired.
            holes = (yield from stream.match(*self._heads)) if is_string else None
            if holes and (self._tags.nesting or holes["key"] in self._declared.keys() - self._keys):
                raise Malformed
            return start
        wrong = None if (yield from stream.ahead(*self._ends)) else (yield from stream.match("</$key>", "</$key"))
        resume = stream.position
        starts_line = "\n" in stream.since(max(resume - 1, 0)) + (yield from stream.take_while(SPACE))
        holes = yield from stream.match(*self._heads)
        other = holes["key"].strip('"') if holes else None
        is_suspect = other is None or starts_line or not self._has_lines or self._is_new_argument(other, starts_line)
        kind = other if is_suspect else None
        if (kind in self._unclosed) if holes else not (yield from stream.ahead(*self._ends)):
            return start
        closer, later_keys = yield from self._find_closer(tail, depth=1 if other is None else 2)
        if closer is not None:
            return closer
        if not is_suspect or (other in later_keys - self._keys and not starts_line):
            self._unclosed.add(kind)
            return start
        is_needed = other in self._schema.required() or not is_string
        if stream.truncated or (other is not None and (other in self._keys or not is_needed)):
            raise Malformed
        stream.seek(start)
        if wrong and f"<{wrong['key']}" in stream.since(first):
            return resume
        if wrong and wrong["key"] != key and not resembles(f"</{wrong['key']}>", tail):
            raise Malformed
        stream.seek(resume)
        return None

    def _find_closer(self, tail: str, depth: int) -> Parse[tuple[int | None, set[str]]]:
        """Return the position where `depth` open tags are all closed, or None, and this call's keys up to there."""
        stream, keys, is_this_call = self._stream, set[str](), True
        stop = marker_regex(*map(prefix_of, (*self._heads, self._ends[0])), tail)
        while depth < _MAX_UNCLOSED and (yield from stream.until(stop, len)):
            start = stream.position
            if holes := (yield from stream.match(*self._heads)):
                depth += 1
                keys |= {holes["key"]} if is_this_call else set()
            elif not (yield from stream.take(tail)):
                is_this_call &= not (yield from stream.ahead(*self._ends))
                yield from stream.next()
            elif not (depth := depth - 1):
                padding = self._tags.frame[1]
                stream.seek(start)
                return start - len(padding) * stream.since(max(0, start - len(padding))).endswith(padding), keys
        return None, keys


def _tree(raw: str, nesting: str) -> Any:
    """Return nested tags as lists and dicts, or the text unchanged if it has no well-formed tags."""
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

"""Parses the tool calls at one position of a reply.

The scanner calls in wherever a call could start. The parser either emits `CallStart` and `CallArguments` deltas, or
consumes nothing. Text counts as a call only if it has the model's native markers or is the whole answer, since anything
else may be an example.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from omlx.core.parsing.arguments import JSON
from omlx.core.parsing.fallback_parser import YAML_STARTS, parse_fallback_calls
from omlx.core.parsing.json_schema import Schema
from omlx.core.parsing.tags import TagCodec, resembles, tag_variants
from omlx.core.parsing.text_stream import SPACE, Malformed, Parse, Sink, TextStream, as_ascii, prefix_of
from omlx.core.parsing.tool_formats import FALLBACK_FORMATS, ToolFormat
from omlx.core.types.events import CallArguments, CallStart, Delta, Text

Emit = Callable[[Delta], object]

_WRAPPERS = {
    "<tool_call> ```json": "``` </tool_call>",
    **{f"<{tag}>": f"</{tag}>" for tag in ("tool_call", "tool_use", "tools", "function_call")},
    **dict.fromkeys(("<|python_tag|>", "[TOOL_CALLS]", ""), ""),
}
_FENCES = ("```$type", "```")
# A misspelt wrapper is recognised only if this many leading characters are right.
_MIN_PREFIX = 3
_BLANKS = re.compile(r"[ \t]*")
_UP_TO_AN_OPENING = re.compile(r"[^\n{<\[(]*")
_LEFTOVERS = re.compile(r'[\s}]*+(?:"|[^}]++\})')


def _with_repairs(fmt: ToolFormat) -> ToolFormat:
    """Return the format, extended to accept the mistakes that models commonly make in it."""
    heads, tails = [*fmt.other_heads, *fmt.damaged_heads, *tag_variants(fmt.head)], [*fmt.other_tails]
    if fmt.codec == JSON and fmt.head.startswith("{"):
        heads.append("{" + fmt.head)
        tails += [', "id": "$id"}', ', "type": "$type"}']
    codec = fmt.codec
    if isinstance(codec, TagCodec):
        codec = replace(codec, repairs=True, call_heads=(fmt.head, *heads))
    return replace(fmt, codec=codec, other_heads=tuple(heads), other_tails=tuple(tails))


@cache
def _candidates(native: ToolFormat, recover: bool) -> dict[ToolFormat, tuple[str, ...]]:
    """Return the formats to try, native first, each with the literal texts that it can start with."""
    formats = [_with_repairs(native) if recover else native]
    if recover:
        # A format with no head is parsed by `parse_fallback_calls`.
        fallbacks = [ToolFormat(opening, "", separator=",", closing=closing) for opening, closing in _WRAPPERS.items()]
        lists = [replace(fmt, opening=fmt.opening + " [", closing="] " + fmt.closing) for fmt in fallbacks]
        fallbacks[-1] = replace(fallbacks[-1], closing="</tool_call>")  # The opening tag may be missing.
        headless = replace(native, head="", tail="", other_heads=())
        wrapped = [
            replace(native, opening=opening, closing=closing, separator=native.separator or ",")
            for opening, closing in native.wrappers
        ]
        formats += [*map(_with_repairs, wrapped), headless, *map(_with_repairs, FALLBACK_FORMATS), *lists, *fallbacks]
    starts = {}
    for fmt in formats:
        heads = (fmt.head, *fmt.other_heads) if fmt.head else ("{", "-", *YAML_STARTS)
        may_start = (fmt.opening, *heads) if not fmt.opening or (recover and fmt.head) else (fmt.opening,)
        prefix = fmt.opening[:_MIN_PREFIX] if recover and fmt is formats[0] and fmt.opening.startswith("<") else ""
        starts[fmt] = tuple({*map(prefix_of, may_start), prefix} - {""})
    return starts


class ToolCallParser:
    """Emits the tool calls of one reply. Calls with native markers stream, and others are buffered until complete.

    With `recover`, damaged markup and fallback formats are accepted, and native markup may name an undeclared tool.
    Without `recover`, a grammar constrains the reply, so any text in the native format is a call.
    """

    def __init__(
        self, stream: TextStream, native: ToolFormat, tools: Mapping[str, Schema], recover: bool, emit: Emit
    ) -> None:
        self._stream = stream
        self._tools = tools
        self._recover = recover
        self._markers = {*map(as_ascii, native.markers)}
        self._candidates = list(_candidates(native, recover).items())
        # A format is never retried on text where it has failed, which keeps parsing linear in time.
        self._failed_until = [0] * len(self._candidates)
        self._reached = 0
        self._sink = emit
        self._num_calls = 0
        self.first_broken = 0
        self.starts = tuple(start for _, starts in self._candidates for start in starts)
        self._by_initial: dict[str, list[int]] = {}
        for index, (_, starts) in enumerate(self._candidates):
            for initial in {start[0] for start in starts}:
                self._by_initial.setdefault(initial, []).append(index)

    def read(self, at_start: bool = False) -> Parse[bool]:
        """Consume the calls at this position if they have native markers, and return whether there were any.

        `at_start` also allows a format that starts with a bare tool name. After a malformed call nothing is parsed,
        since the text that follows may be the inside of one of its strings.
        """
        stream, start = self._stream, self._stream.position
        if self.first_broken:
            return False
        for index in (yield from self._candidates_here(at_start)):
            held: list[Delta] = []
            if not (yield from self._try_format(index, held, may_stream=index == 0)):
                continue
            if not held or not self._recover or (yield from self._is_marked(start)):
                return self._emit_all(held)
            self._failed_until[index] = 0 if at_start else stream.position
            stream.seek(start)
        return False

    def read_whole(self, framing: tuple[str, ...]) -> Parse[bool]:
        """Consume calls in any format, with or without a code fence, if they make up the rest of the reply."""
        stream, start, held = self._stream, self._stream.position, list[Delta]()
        failed_until, is_fenced = self._failed_until[:], False
        while self._recover and not self.first_broken:
            yield from stream.take_while(SPACE)
            if not (yield from stream.peek()):
                if held and not stream.truncated:
                    return self._emit_all(held)
                break
            if (yield from stream.skip(*(["```"] if is_fenced else _FENCES))):
                is_fenced = not is_fenced
            elif not ((held and (yield from stream.skip(*framing))) or (yield from self._take_any(held))):
                break
        self._failed_until = failed_until
        stream.seek(start)
        return False

    def read_last(self, *closings: str) -> Parse[bool]:
        """Consume marked calls only if the reply ends with them. In reasoning or code, others are only drafts."""
        if not self._recover or self.first_broken:
            return False
        stream, start = self._stream, self._stream.position
        ends = ("$end", *(f"{closing} $end" for closing in closings))
        for index in (yield from self._candidates_here(at_start=False)):
            held: list[Delta] = []
            if not (yield from self._try_format(index, held, may_stream=False)):
                continue
            if (yield from self._is_marked(start)) and (yield from stream.skip(*ends)) and not stream.truncated:
                return self._emit_all(held)
            self._failed_until[index] = stream.position
            stream.seek(start)
        return False

    def _take_any(self, held: list[Delta]) -> Parse[bool]:
        for index in (yield from self._candidates_here(at_start=True)):
            if (yield from self._try_format(index, held, may_stream=False)):
                return True
        return False

    def _candidates_here(self, at_start: bool) -> Parse[list[int]]:
        """Return the indices of the formats that can start at this position."""
        found = [0] * (at_start and not prefix_of(self._candidates[0][0].opening + self._candidates[0][0].head))
        for index in self._by_initial.get((yield from self._stream.peek()), ()):
            for start in self._candidates[index][1] if self._stream.position >= self._failed_until[index] else ():
                if index not in found and (yield from self._stream.starts_with(start)):
                    found.append(index)
        return found

    def _is_marked(self, start: int) -> Parse[bool]:
        """Return whether the text since `start` opens with a native marker.

        A misspelt opening marker or a lone closing marker also counts, unless prose continues on the same line.
        """
        stream, end = self._stream, self._stream.position
        text = as_ascii(stream.since(start).strip())
        if text.startswith(tuple(self._markers)):
            return True
        first_tag = text[: text.find(">") + 1] if text.startswith("<") else ""
        hints = (text.endswith(each) if each[1] == "/" else resembles(first_tag[:64], each) for each in self._markers)
        if not any(hints):
            return False
        yield from stream.take_while(_BLANKS)
        following = yield from stream.peek()
        stream.seek(end)
        return following in ("", "\n", "<")

    def _emit_all(self, deltas: list[Delta]) -> bool:
        for delta in deltas:
            self._emit(delta)
        return True

    def _emit(self, delta: Delta) -> None:
        self._num_calls += isinstance(delta, CallStart)
        self._sink(delta)

    def _try_format(self, index: int, held: list[Delta], may_stream: bool) -> Parse[bool]:
        """Parse consecutive calls in one format. Deltas that do not stream are appended to `held`."""
        stream, fmt = self._stream, self._candidates[index][0]
        start = self._reached = stream.position
        wrapped = yield from self._skip_wrapper(fmt.opening, may_be_misspelt=index == 0)
        may_start = wrapped or (self._recover and bool(prefix_of(fmt.head)))
        streams = may_stream and (not self._recover or (yield from self._opens_with_a_marker(fmt, start)))
        if not may_start or not (yield from self._call(fmt, wrapped, None if streams else held, start)):
            self._failed_until[index] = self._reached
            stream.seek(start)
            return False
        while not self.first_broken:
            end = stream.position
            more = (yield from stream.skip(fmt.separator)) or not fmt.head
            if not more or not (yield from self._call(fmt, wrapped, None if streams else held, stream.position)):
                stream.seek(end)
                yield from self._skip_wrapper(fmt.closing, may_be_misspelt=index == 0)
                break
        return True

    def _skip_wrapper(self, shape: str, may_be_misspelt: bool) -> Parse[bool]:
        """Consume a wrapper's tag. With `recover`, the tag may be doubled or misspelt."""
        stream, tag = self._stream, shape.strip()
        found = yield from stream.skip(shape)
        if self._recover and may_be_misspelt and tag.startswith("<") and tag.count("<") == 1:
            opening, start = tag[: 1 + tag.startswith("</")], stream.position
            holes = yield from stream.match(f"{opening}$key>")
            is_wrapper = holes is not None and resembles(f"{opening}{holes['key']}>", tag)
            if not is_wrapper or self._is_another_marker(stream.since(start).strip(), tag):
                stream.seek(start)
                return found
            return True
        return found

    def _is_another_marker(self, written: str, tag: str) -> bool:
        return any(as_ascii(written).startswith(each) for each in self._markers if not as_ascii(tag).startswith(each))

    def _opens_with_a_marker(self, fmt: ToolFormat, start: int) -> Parse[bool]:
        """Return whether the wrapper just consumed, or else the head that follows, has a native marker."""
        stream, end = self._stream, self._stream.position
        if fmt.marker and end > start:
            return as_ascii(stream.since(start)).lstrip().startswith(as_ascii(fmt.marker))
        yield from stream.match(fmt.head, *fmt.other_heads)
        is_marked = any(marker in as_ascii(stream.since(start)) for marker in self._markers)
        stream.seek(end)
        return is_marked

    def _call(self, fmt: ToolFormat, wrapped: bool, held: list[Delta] | None, start: int) -> Parse[bool]:
        """Parse one call and append its deltas to `held`. If `held` is None, stream the call."""
        deltas: list[Delta] = []
        try:
            if not fmt.head:
                calls = yield from parse_fallback_calls(self._stream, self._tools, bool(fmt.marker))
                for name, arguments in calls:
                    deltas += [CallStart(name), CallArguments(arguments)]
            else:
                name = yield from self._head(fmt, wrapped, trusted=held is None and wrapped and bool(fmt.marker))
                if not name:
                    return False
                if held is None:
                    yield from self._stream_call(fmt, wrapped, name, start)
                else:
                    deltas.append(CallStart(name))
                    yield from self._arguments(fmt, wrapped, name, lambda text: deltas.append(CallArguments(text)))
        except Malformed:
            self._reached = self._stream.position
            return False
        if held is not None:
            held += deltas
        return True

    def _stream_call(self, fmt: ToolFormat, wrapped: bool, name: str, start: int) -> Parse[None]:
        """Stream one call. Deltas cannot be retracted, so a malformed call is flagged and emitted again as text."""
        stream = self._stream
        sent = stream.position

        def write(text: str) -> None:
            nonlocal sent
            sent = stream.position
            self._emit(CallArguments(text))

        self._emit(CallStart(name))
        try:
            yield from self._arguments(fmt, wrapped, name, write)
        except Malformed:
            self.first_broken = self._num_calls
            yield from stream.take_while(SPACE)
            was_cut = not (yield from stream.peek()) and stream.truncated
            self._emit(CallArguments(stream.since(sent)) if was_cut else Text(stream.since(start)))

    def _arguments(self, fmt: ToolFormat, wrapped: bool, name: str, write: Sink) -> Parse[None]:
        """Parse a call's arguments. The closing brace is written last, so a malformed call is never valid JSON."""
        stream = self._stream
        yield from fmt.codec.read(stream, self._tools.get(name, Schema()), self._ends(fmt, wrapped), write)
        yield from stream.skip(fmt.tail, *fmt.other_tails)
        # Another key or an unmatched bracket after the call means that the arguments were closed too early.
        if self._recover and ((yield from self._has_more_arguments(fmt)) or (yield from self._has_leftovers(fmt))):
            raise Malformed
        write("}")
        while self._recover and fmt.closing.strip() and (yield from stream.ahead(f"}} {fmt.closing}")):
            yield from stream.skip("}")

    def _has_more_arguments(self, fmt: ToolFormat) -> Parse[bool]:
        codec = fmt.codec
        if isinstance(codec, TagCodec):
            return "$key" not in codec.tail and (yield from self._stream.ahead(*codec.heads))
        key = '"$key":' if codec == JSON else f"$name{codec.assign}"
        return (yield from self._stream.ahead(f", {key}", f"{codec.closing} , {key}"))

    def _has_leftovers(self, fmt: ToolFormat) -> Parse[bool]:
        """Return whether the line continues like arguments that a stray brace or quote ended early."""
        stream, start = self._stream, self._stream.position
        if isinstance(fmt.codec, TagCodec):
            return False
        rest = yield from stream.take_while(_UP_TO_AN_OPENING)
        stream.seek(start)
        return _LEFTOVERS.match(rest) is not None

    def _head(self, fmt: ToolFormat, wrapped: bool, trusted: bool) -> Parse[str]:
        """Consume a call's head and return the tool's name, or "" if no valid call starts here."""
        name = ((yield from self._stream.match(fmt.head, *fmt.other_heads)) or {}).get("name", "")
        # Models invent namespaces for their tools, as in `functions.read`.
        if name not in self._tools and self._recover and (bare := re.split(r"[./]", name)[-1]) in self._tools:
            name = bare
        known = name in self._tools or (self._recover and trusted and bool(name))
        return name if known and (yield from fmt.codec.opens(self._stream, self._ends(fmt, wrapped))) else ""

    def _ends(self, fmt: ToolFormat, wrapped: bool) -> list[str]:
        """Return the shapes that may follow the last argument. Long ones are less likely to occur inside a value."""
        # If the model omits a closing tag, the next call follows directly.
        next_call = [f"{fmt.opening} {fmt.head}", fmt.head] if self._recover and fmt.marker else []
        if not (wrapped and fmt.closing):
            return [fmt.tail, *next_call]
        followers = (fmt.closing, fmt.head, *fmt.other_heads, "$end", *[fmt.opening] * self._recover)
        ends = [*(f"{fmt.tail} {follower}" for follower in followers), f"{fmt.closing} $end"]
        if self._recover:
            ends += [f"{fmt.tail} </$key>", *next_call, *(f"{fmt.closing} {each}" for each in next_call)]
        return ends

"""Read the tool calls that stand at one place in a reply."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from omlx.core.chat.deltas import CallArguments, CallStart, Delta, Text
from omlx.core.chat.described import YAML_STARTS, read_described
from omlx.core.chat.formats import STRAY_FORMATS, Format
from omlx.core.chat.schema import Schema
from omlx.core.chat.source import Malformed, Sink, Source, Step, lead

Emit = Callable[[Delta], object]

_WRAPPERS = {
    "<tool_call> ```json": "``` </tool_call>",
    **{f"<{tag}>": f"</{tag}>" for tag in ("tool_call", "tool_use", "tools", "function_call")},
    **dict.fromkeys(("```json", "```JSON", "```yaml", "```yml", "```tool_call", "```"), "```"),
    **dict.fromkeys(("<|python_tag|>", "[TOOL_CALLS]", ""), ""),
}


@cache
def _candidates(own: Format, recover: bool) -> dict[Format, tuple[str, ...]]:
    """The formats to try, in order, each with the literal texts that it can start with."""
    formats = [own]
    if recover:
        # A row with no head stands for calls that are described, and not written in any format.
        described = [Format(opening, "", separator=",", closing=closing) for opening, closing in _WRAPPERS.items()]
        lists = [replace(row, opening=row.opening + " [", closing="] " + row.closing) for row in described]
        described[-1] = replace(described[-1], closing="</tool_call>")  # Half a wrapper may be left.
        formats += [replace(own, head="", tail="", other_heads=()), *STRAY_FORMATS, *lists, *described]
    starts = {}
    for row in formats:
        heads = (row.head, *row.other_heads) if row.head else ("{", *YAML_STARTS)
        may_start = (row.opening, *heads) if not row.opening or (recover and row.head) else (row.opening,)
        starts[row] = tuple({lead(shape) for shape in may_start} - {""})
    return starts


class CallReader:
    """Calls in the model's own format stream as they come. With `recover`, others are read too, once they are whole.

    A tool that was not declared may be named only with `recover`, and in the model's own, undamaged markup.
    """

    def __init__(self, source: Source, own: Format, tools: Mapping[str, Schema], recover: bool, emit: Emit) -> None:
        self._source = source
        self._tools = tools
        self._recover = recover
        self._candidates = list(_candidates(own, recover).items())
        # No format is tried again on text that it has failed on, which keeps the time linear.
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

    def read(self, at_start: bool = False) -> Step[bool]:
        """Take the calls that stand here, or nothing. `at_start` admits a format that starts with a bare name."""
        if at_start and (yield from self._attempt(0, self._emit, streams=True)):
            return True
        for index in self._by_initial.get((yield from self._source.peek()), ()):
            if (yield from self._sees(index)) and (yield from self._attempt(index, self._emit, streams=index == 0)):
                return True
        return False

    def read_last(self, closing: str) -> Step[bool]:
        """Take calls inside reasoning. They count only if the turn ends with them, as the model may just be musing."""
        source, start = self._source, self._source.position
        for index in self._by_initial.get((yield from source.peek()), ()) if self._recover else ():
            held: list[Delta] = []
            if not (yield from self._sees(index)) or not (yield from self._attempt(index, held.append, streams=False)):
                continue
            ends = yield from source.skip("$end", closing + " $end")
            if ends and not source.truncated:
                for delta in held:
                    self._emit(delta)
                return True
            self._failed_until[index] = source.position
            source.seek(start)
        return False

    def _emit(self, delta: Delta) -> None:
        self._num_calls += isinstance(delta, CallStart)
        self._sink(delta)

    def _sees(self, index: int) -> Step[bool]:
        if self._source.position >= self._failed_until[index]:
            for start in self._candidates[index][1]:
                if (yield from self._source.sees(start)):
                    return True
        return False

    def _attempt(self, index: int, emit: Emit, streams: bool) -> Step[bool]:
        source, row = self._source, self._candidates[index][0]
        start = self._reached = source.position
        wrapped = yield from source.skip(row.opening)
        may_start = wrapped or (self._recover and bool(lead(row.head)))
        if not may_start or not (yield from self._call(row, wrapped, emit, streams, start)):
            self._failed_until[index] = self._reached
            source.seek(start)
            return False
        while True:
            end = source.position
            more = (yield from source.skip(row.separator)) or not row.head
            if not more or not (yield from self._call(row, wrapped, emit, streams, source.position)):
                source.seek(end)
                yield from source.skip(row.closing)
                return True

    def _call(self, row: Format, wrapped: bool, emit: Emit, streams: bool, start: int) -> Step[bool]:
        held: list[Delta] = []
        try:
            if not row.head:
                for name, arguments in (yield from read_described(self._source, self._tools, bool(row.marker))):
                    held += [CallStart(name), CallArguments(arguments)]
            elif not (name := (yield from self._head(row, wrapped, streams and wrapped and bool(row.marker)))):
                return False
            elif streams:
                yield from self._stream(row, wrapped, name, start)
            else:
                held.append(CallStart(name))
                yield from self._arguments(row, wrapped, name, lambda text: held.append(CallArguments(text)))
        except Malformed:
            self._reached = self._source.position
            return False
        for delta in held:
            emit(delta)
        return True

    def _stream(self, row: Format, wrapped: bool, name: str, start: int) -> Step[None]:
        """A call cannot be taken back once it has started, so one that goes wrong is flagged, and its text kept."""
        source = self._source
        sent = source.position

        def write(text: str) -> None:
            nonlocal sent
            sent = source.position
            self._emit(CallArguments(text))

        self._emit(CallStart(name))
        try:
            yield from self._arguments(row, wrapped, name, write)
        except Malformed:
            self.first_broken = self.first_broken or self._num_calls
            yield from source.run()
            was_cut = not (yield from source.peek()) and source.truncated
            self._emit(CallArguments(source.since(sent)) if was_cut else Text(source.since(start)))

    def _arguments(self, row: Format, wrapped: bool, name: str, write: Sink) -> Step[None]:
        yield from row.codec.read(self._source, self._tools.get(name, Schema()), _ends(row, wrapped), write)
        yield from self._source.skip(row.tail, *row.other_tails)

    def _head(self, row: Format, wrapped: bool, trusted: bool) -> Step[str]:
        """The name of the tool, once it is sure that arguments follow."""
        name = ((yield from self._source.match(row.head, *row.other_heads)) or {}).get("name", "")
        known = name in self._tools or (self._recover and trusted and bool(name))
        return name if known and (yield from row.codec.opens(self._source, _ends(row, wrapped))) else ""


def _ends(row: Format, wrapped: bool) -> list[str]:
    """What may follow the last argument. The more it takes, the less a value can be mistaken for it."""
    if not (wrapped and row.closing):
        return [row.tail]
    followers = (row.closing, row.head, *row.other_heads, "$end")
    return [*(f"{row.tail} {follower}" for follower in followers), f"{row.closing} $end"]

"""Detects a chat template's tool format, reasoning format and quirks by rendering small conversations through it.

`ChatModel` runs this once for each model. The resulting `TemplateInfo` configures its prompts and its parsers.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from omlx.core.errors import InvalidRequest
from omlx.core.parsing.json_schema import Schema
from omlx.core.parsing.scanner import Scanner, Syntax, merge_deltas
from omlx.core.parsing.tool_formats import FORMATS, REASONING_FORMATS, THINK, ReasoningFormat, ToolFormat
from omlx.core.tokenization.normalise import ChatTemplate, Quirks, message_entries, tool_entries
from omlx.core.types.conversation import Conversation, Message, Tool, ToolCall
from omlx.core.types.events import CallArguments, CallStart, Text

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_TOOL = Tool(
    "zq_tool",
    "ZqPurpose",
    {"type": "object", "properties": {"n": {"type": "integer", "description": "A number."}}, "required": ["n"]},
)
_CALLS = (ToolCall("a", _TOOL.name, '{"n": 7351}'), ToolCall("b", _TOOL.name, '{"n": 7352}'))
_SYSTEM, _LATE = Message("system", "ZqSystem"), Message("system", "ZqLate")
_USER, _AGAIN = Message("user", "ZqUser"), Message("user", "ZqAgain")
_ANSWER = Message("assistant", "ZqAnswer", "ZqThought")
_CALL = Message("assistant", tool_calls=_CALLS[:1])
_RESULTS = (Message("tool", "ZqResult", tool_call_id="a"), Message("tool", "ZqSecond", tool_call_id="b"))


@dataclass(frozen=True)
class TemplateInfo:
    """What was detected about one chat template.

    `on` and `off` are the template options that switch reasoning. `efforts` maps each effort to the nearest one that
    the template accepts, and is empty if effort has no effect. `sample` contains every marker that the template uses.
    `between_turns` is the text from the end of an assistant message to the next user message.
    """

    quirks: Quirks
    format_name: str
    reasoning: ReasoningFormat
    thinks: bool
    has_switch: bool
    on: dict[str, Any]
    off: dict[str, Any]
    efforts: dict[str, str]
    sample: str
    between_turns: str

    @property
    def format(self) -> ToolFormat:
        return FORMATS[self.format_name]


def effort_options(effort: str) -> dict[str, Any]:
    return dict.fromkeys(("reasoning_effort", "thinking_effort", "reasoning_strength"), effort)


def tags_of(*texts: str) -> list[str]:
    """Return the tags in some markup that a vocabulary might have as single tokens."""
    return re.findall(r"<[^<>\s$=]+>|\[[A-Z_]+\]", " ".join(texts))


def detect_template(
    template: ChatTemplate, added_tokens: Iterable[str], format_name: str | None = None
) -> TemplateInfo:
    prober = _Prober(template)
    prober.probe_roles()
    format_name = prober.probe_tools(added_tokens, format_name)
    on, off = ({"enable_thinking": enabled, "thinking": enabled} for enabled in (True, False))
    thought = prober.render(_USER, replace(_CALL, reasoning="ZqThought"), _RESULTS[0], _ANSWER, _AGAIN, **on)
    sample = template.source + thought + prober.render(_SYSTEM, _USER, tools=True, **on)
    reasoning = next((reasoning for clue, reasoning in REASONING_FORMATS.items() if clue in sample), THINK)
    if reasoning.closed_by(prober.render(_USER, **on)):
        on |= effort_options("high")
    return TemplateInfo(
        prober.quirks,
        format_name,
        reasoning,
        thinks=reasoning.closing in sample or reasoning.opening.strip() in sample,
        has_switch=prober.render(_USER, **on) != prober.render(_USER, **off),
        on=on,
        off=off,
        efforts=prober.efforts(on),
        sample=sample,
        between_turns=prober.render(_USER, _ANSWER, _AGAIN).partition(_ANSWER.content)[2].partition(_AGAIN.content)[0],
    )


class _Prober:
    """Renders test conversations. Each quirk that it finds applies to the renderings that follow."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.quirks = Quirks()

    def render(self, *messages: Message, tools: bool | None = None, **options: Any) -> str:
        """Return the prompt, or "" if the template rejects the conversation."""
        format = FORMATS["hermes"]
        declared = tool_entries([_TOOL] * (any(each.tool_calls for each in messages) if tools is None else tools))
        entries = message_entries(Conversation(messages), format.call_id, lambda value, **_: value)
        try:
            return self._template.render(entries, declared, self.quirks, format, options)
        except InvalidRequest:
            return ""

    def probe_roles(self) -> None:
        for need in ("needs_tool_list", "needs_parts", "needs_functions"):
            if not self._keeps(_USER):
                self._set(**{need: True})
                self._set(**{need: self._keeps(_USER)})
        self._set(system=self._keeps(_SYSTEM, _USER), repeated_roles=self._keeps(_USER, _AGAIN))
        self._set(needs_user_turn=not (self._keeps(_SYSTEM) and self._keeps(_SYSTEM, _ANSWER)))
        self._set(leading_answer=self._keeps(_ANSWER, _AGAIN))
        before, after = (_SYSTEM, _USER, _ANSWER), (_SYSTEM, _USER, _ANSWER, _AGAIN)
        self._set(late_system=self._keeps(*before, _LATE, _AGAIN) and self._keeps(*after, _LATE))

    def probe_tools(self, added_tokens: Iterable[str], chosen: str | None) -> str:
        """Find the quirks of tool use, and return the tool format's name. The default is `hermes`."""
        found = self._match_format()
        # A template that prints the arguments as a Python dict expects a JSON string.
        if not found or "{'n'" in self.render(_USER, _CALL, _RESULTS[0]):
            self._set(needs_string_arguments=True)
            self._set(needs_string_arguments=bool(from_string := self._match_format()))
            found = from_string or found
        name = chosen or found or _by_markers(self._template.source) or _by_markers(" ".join(added_tokens))
        calls = bool(found or chosen) and "7351" in self.render(_USER, _CALL, _RESULTS[0])
        self._set(calls=calls, tools=bool(name) and _TOOL.description in self.render(_USER, tools=True))
        self._set(results=bool(name) and self._keeps(_USER, _CALL, _RESULTS[0]))
        self._set(
            calls_without_tools="7351" in self.render(_USER, _CALL, _RESULTS[0], tools=False),
            parallel_calls="7352" in self.render(_USER, replace(_CALL, tool_calls=_CALLS), *_RESULTS),
            user_after_result=self._keeps(_USER, _CALL, _RESULTS[0], _AGAIN),
            text_beside_reasoning=bool(self.render(_USER, replace(_ANSWER, tool_calls=_CALLS[:1]), _RESULTS[0])),
        )
        return name or "hermes"

    def efforts(self, on: dict[str, Any]) -> dict[str, str]:
        prompts = {effort: self.render(_USER, **on | effort_options(effort)) for effort in EFFORTS}
        taken = [rank for rank, effort in enumerate(EFFORTS) if prompts[effort]]
        if len({*prompts.values()} - {""}) < 2:
            return {}
        return {
            effort: EFFORTS[min(reversed(taken), key=lambda other: abs(other - rank))]
            for rank, effort in enumerate(EFFORTS)
        }

    def _set(self, **findings: bool) -> None:
        self.quirks = replace(self.quirks, **findings)

    def _keeps(self, *messages: Message) -> bool:
        """Return whether the template renders the text of every message, in order."""
        prompt = self.render(*messages)
        positions = [prompt.find(message.content) for message in messages if message.content]
        return -1 not in positions and positions == sorted(positions)

    def _match_format(self) -> str | None:
        """Return the format that parses the template's own rendering of a call with the least text left over."""
        text = self.render(_USER, _CALL, _RESULTS[0]).partition(_USER.content)[2].partition(_RESULTS[0].content)[0]
        if "7351" not in text:
            return None
        leftovers = {}
        for name, format in FORMATS.items():
            scanner = Scanner(Syntax(format=format, tools={_TOOL.name: Schema.of(_TOOL.parameters)}, recover=False))
            deltas = merge_deltas(scanner.feed(text) + scanner.end())
            if CallStart(_TOOL.name) in deltas and CallArguments(_CALLS[0].arguments) in deltas:
                leftovers[name] = sum(len("".join(delta.text.split())) for delta in deltas if isinstance(delta, Text))
        return min(leftovers, key=leftovers.__getitem__, default=None)


def _by_markers(text: str) -> str | None:
    """Return the format with the most markers, among those whose markers all occur in the text."""
    tags = {
        name: tags_of(format.opening, format.head, *format.codec.around("$key", ""), format.tail, format.closing)
        for name, format in FORMATS.items()
    }
    fitting = [name for name in FORMATS if tags[name] and all(tag in text for tag in tags[name])]
    return max(fitting, key=lambda name: len(tags[name]), default=None)

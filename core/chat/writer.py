"""Write a conversation as a prompt, and find where other prompts will leave it."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from omlx.core.chat.conversation import Conversation, Thinking, Tool
from omlx.core.chat.encoder import BREAK, Encoded, Encoder
from omlx.core.chat.normalise import Entry, Template, message_entries, tool_entries
from omlx.core.chat.probe import EFFORTS, Dialect, effort_options
from omlx.core.chat.prompt import Prompt, Span
from omlx.core.chat.vocabulary import Vocabulary
from omlx.core.errors import InvalidRequest

# Each message carries its number through the template, at the end of its text, where no trimming can reach it.
_LABEL = BREAK[::-1]
_LABELS = re.compile(_LABEL + "([0-9]{7})")

# Stands for text that is yet to be written, so it starts as no other does.
_UNKNOWN = "\U0010fffd"
_QUESTION: Entry = {"role": "user", "content": _UNKNOWN}
_ANSWER: Entry = {"role": "assistant", "content": _UNKNOWN}


class Writer:
    def __init__(self, template: Template, dialect: Dialect, vocabulary: Vocabulary, encoder: Encoder) -> None:
        self._template = template
        self._dialect = dialect
        self._encoder = encoder
        self._turn_ends = {vocabulary.token_bytes(token).decode(errors="replace") for token in vocabulary.end_tokens}

    def write(self, conversation: Conversation, checkpoints: bool) -> Prompt:
        if not conversation.messages:
            raise InvalidRequest("There are no messages. Send at least one.", "messages")
        entries = message_entries(conversation, self._dialect.format.call_id, self._encoder.escape)
        for number, entry in enumerate(entries):
            if words := entry["content"].rstrip():
                entry["content"] = f"{words}{_LABEL}{number:07d}{entry['content'][len(words) :]}"
        labelled, render = self._render(conversation, entries)
        text, labels = _unlabelled(labelled)
        encoded = self._encoder.encode(text + self._without_thinking(text, conversation.thinking))
        prompt = Prompt(
            encoded.tokens, self._spans(conversation, encoded, labels), text=encoded.text.replace(BREAK, "")
        )
        header_end = self._before_thought(text)

        def shared(*siblings: list[Entry]) -> int:
            """The tokens that those prompts share with this one. Those that the template refuses cannot come."""
            texts = [_LABELS.sub("", other) for other in map(render, siblings) if other]
            return encoded.settled(min(header_end, *(_common_length(text, each) for each in texts))) if texts else 0

        return _with_checkpoints(prompt, entries, conversation.tools, shared) if checkpoints else prompt

    def _render(self, conversation: Conversation, entries: list[Entry]) -> tuple[str, Callable[[list[Entry]], str]]:
        """The prompt, and a way to render others like it, which gives "" for those that are refused."""
        tools = self._encoder.escape(tool_entries(conversation.tools))
        options = self._options(conversation)
        quirks = self._dialect.quirks

        def render_other(entries: list[Entry]) -> str:
            try:
                return self._template.render(entries, tools, quirks, self._dialect.format, options)
            except InvalidRequest:
                return ""

        # Templates trip over schemas and histories that their authors did not foresee. Plain text gets past that.
        if prompt := render_other(entries):
            return prompt, render_other
        quirks = replace(quirks, tools=False, calls=False, results=False)
        return self._template.render(entries, tools, quirks, self._dialect.format, options), render_other

    def _options(self, conversation: Conversation) -> dict[str, Any]:
        dialect, thinking = self._dialect, conversation.thinking
        if thinking.effort not in (None, "none", *EFFORTS):
            choices = ", ".join(("none", *EFFORTS))
            raise InvalidRequest(f"{thinking.effort!r} is not an effort. Use one of {choices}.", "reasoning_effort")
        options = {True: dialect.on, False: dialect.off, None: {}}[wants_thinking(thinking)]
        if wants_thinking(thinking) and thinking.effort in dialect.efforts:
            options = options | effort_options(dialect.efforts[thinking.effort])
        return {**options, **self._encoder.escape(conversation.template_options)}

    def _without_thinking(self, text: str, thinking: Thinking) -> str:
        """An empty thought, where none is wanted and the template would leave room for one."""
        dialect, layout = self._dialect, self._dialect.layout
        if wants_thinking(thinking) is not False or not dialect.thinks or layout.closed_by(text):
            return ""
        if layout.opened_by(text):
            return layout.closing
        return "" if dialect.has_switch else layout.opening + layout.closing

    def _before_thought(self, text: str) -> int:
        """Where the prompt opens or closes a thought. How history writes that depends on what the reply holds."""
        layout = self._dialect.layout
        if layout.closed_by(text):
            text = text.rstrip().removesuffix(layout.closing)
        return len(text.rstrip().removesuffix(layout.opening.strip()) if layout.opened_by(text) else text)

    def _spans(self, conversation: Conversation, encoded: Encoded, labels: dict[int, int]) -> tuple[Span, ...]:
        """A message starts after the end of the turn before it, or failing that, at the marker before its text."""
        limits = [len(encoded.text)]
        for number in reversed(range(len(conversation.messages))):
            limits.append(min(limits[-1], labels.get(number, limits[-1])))
        spans, cursor = [], 0
        for number, message in enumerate(conversation.messages):
            limit = max(cursor, limits[-1 - number])
            between = range(bisect_left(encoded.starts, cursor), bisect_left(encoded.starts, limit))
            ends = [index for index in between if encoded.markers[index] in self._turn_ends]
            if number == 0 and message.role in ("system", "developer"):
                start = 0
            elif ends:
                end = ends[-1] if number in labels else ends[0]
                start = (
                    encoded.starts[end + 1] if end + 1 in between else encoded.starts[end] + len(encoded.markers[end])
                )
            else:
                start = encoded.starts[between[-1]] if between and number in labels else cursor
            spans.append(Span(number, message.role, encoded.count(start)))
            cursor = limit if number in labels else start
        return tuple(spans)


def wants_thinking(thinking: Thinking) -> bool | None:
    """Asking for an effort or a budget is asking for reasoning, unless it is none."""
    if thinking.enabled is False or thinking.effort == "none" or thinking.budget == 0:
        return False
    return True if thinking.enabled or thinking.effort or thinking.budget else None


def _with_checkpoints(
    prompt: Prompt, entries: list[Entry], tools: Sequence[Tool], shared: Callable[..., int]
) -> Prompt:
    *history, last = entries
    num_leading = next((index for index, entry in enumerate(entries) if entry["role"] != "system"), len(entries))
    other_last = [[*history, _ANSWER if last["role"] == "assistant" else last | {"content": _UNKNOWN}]]
    # Some agents end every request with a note, and put the next turn in its place.
    if last["role"] == "user" and len(history) > num_leading and history[-1]["role"] != "assistant":
        other_last.append([*history, _ANSWER, _QUESTION])
    history_end = shared([*entries, _ANSWER, _QUESTION])
    step_end = (shared([*entries, *_tool_step(tools[0].name)]) if tools else 0) or history_end
    return replace(
        prompt,
        system_end=shared([*entries[:num_leading], _QUESTION]),
        last_message=shared(*other_last),
        history_end=min(history_end, step_end),
        step_end=step_end,
    )


def _tool_step(name: str) -> list[Entry]:
    call = {"id": "call99999", "type": "function", "function": {"name": name, "arguments": {"a": 1}}}
    result = {"role": "tool", "content": _UNKNOWN, "tool_call_id": call["id"], "name": name}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, result]


def _unlabelled(text: str) -> tuple[str, dict[int, int]]:
    """The text without its labels, and where each message's text ends in it."""
    pieces = _LABELS.split(text)
    labels, position = {}, 0
    for before, number in zip(pieces[::2], pieces[1::2], strict=False):
        position += len(before)
        labels[int(number)] = position
    return "".join(pieces[::2]), labels


def _common_length(first: str, second: str) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low

"""Streams one answer from the engine, shows it and reports its statistics."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from omlx.cli.engine_client import EngineClient
from omlx.cli.output import note
from omlx.core.errors import OmlxError
from omlx.core.types.conversation import Message, ToolCall
from omlx.core.units import format_duration

Write = Callable[[str], None]


@dataclass
class Answer:
    """A reply, accumulated from the deltas of a Chat Completions stream."""

    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def is_thinking(self) -> bool:
        return bool(self.reasoning) and not self.text

    def add(self, delta: dict[str, Any]) -> None:
        self.text += delta.get("content", "")
        self.reasoning += delta.get("reasoning_content", "")
        for call in delta.get("tool_calls", ()):
            if call.pop("index") == len(self.calls):
                self.calls.append(call)
            else:
                self.calls[-1]["function"]["arguments"] += call["function"]["arguments"]

    def as_json(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "reasoning": self.reasoning,
            "finish_reason": self.finish_reason,
            "usage": self.usage,
        }

    def as_message(self) -> Message:
        """Return the reply as a message. It has tool calls only if the model stopped to have them run."""
        calls = self.calls if self.finish_reason == "tool_calls" else []
        tool_calls = tuple(ToolCall(call["id"], **call["function"]) for call in calls)
        return Message("assistant", self.text, self.reasoning, tool_calls)


def stream_answer(engine: EngineClient, body: dict[str, Any], answer: Answer, write: Write | None) -> None:
    """Stream a reply into `answer`, which keeps the partial reply after an interrupt.

    If `write` is given, it receives the text, and the reasoning goes dimmed to stderr.
    """
    try:
        for chunk in engine.stream("/v1/chat/completions", {**body, "stream_options": {"include_usage": True}}):
            answer.usage = chunk.get("usage") or answer.usage
            for choice in chunk["choices"]:
                answer.finish_reason = choice["finish_reason"] or answer.finish_reason
                was_thinking = answer.is_thinking
                answer.add(choice["delta"])
                if write:
                    _show(choice["delta"], was_thinking, write)
    except OmlxError:
        if write and answer.text and not answer.text.endswith("\n"):
            write("\n")  # The error message must start on a new line.
        raise
    finally:
        if write and answer.is_thinking:
            note("")
    if write and not answer.text.endswith("\n") and (answer.text or answer.finish_reason != "tool_calls"):
        write("\n")


def _show(delta: dict[str, Any], was_thinking: bool, write: Write) -> None:
    if reasoning := delta.get("reasoning_content"):
        note(reasoning, end="")
    if text := delta.get("content"):
        if was_thinking:
            note("\n")
        write(text)


def report(answer: Answer, load_seconds: float = 0) -> None:
    """Print an answer's token counts, cache use and speeds on stderr."""
    usage = answer.usage
    total, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    if load_seconds:
        note(f"model loaded in {format_duration(load_seconds)}")
    num_output = usage["completion_tokens"]
    output = (
        "1 token" if num_output == 1 else f"{num_output} tokens, {usage['generation_tokens_per_second']:.1f} tokens/s"
    )
    note(
        f"prompt: {total} tokens, {cached} cached, {total - cached} computed at "
        f"{usage['prompt_tokens_per_second']:.1f} tokens/s\n"
        f"time to first token: {format_duration(usage['time_to_first_token'])}\n"
        f"output: {output}"
    )
    if usage["acceptance_rate"] is not None:
        details = usage["completion_tokens_details"]
        accepted, rejected = details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]
        note(f"speculation: {accepted} of {accepted + rejected} draft tokens accepted ({usage['acceptance_rate']:.0%})")

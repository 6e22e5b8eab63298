"""One streamed answer: shown as it comes, and collected."""

from dataclasses import dataclass, field
from typing import Any

from omlx.cli.engine import Connection
from omlx.cli.output import note, write
from omlx.core.units import format_duration


@dataclass
class Answer:
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "reasoning": self.reasoning,
            "finish_reason": self.finish_reason,
            "usage": self.usage,
        }


def ask(engine: Connection, body: dict[str, Any], show: bool) -> Answer:
    """With `show`, the text goes to stdout and the reasoning, dimmed, to stderr."""
    answer = Answer()
    for chunk in engine.stream("/v1/chat/completions", {**body, "stream_options": {"include_usage": True}}):
        answer.usage = chunk.get("usage") or answer.usage
        for choice in chunk["choices"]:
            answer.finish_reason = choice["finish_reason"] or answer.finish_reason
            reasoning, text = choice["delta"].get("reasoning_content", ""), choice["delta"].get("content", "")
            if show and reasoning:
                note(reasoning, end="")
            if show and text:
                if answer.reasoning and not answer.text:
                    note("\n")
                write(text)
            answer.reasoning += reasoning
            answer.text += text
    if show and not answer.text.endswith("\n"):
        write("\n")
    if show and answer.finish_reason == "length" and not body.get("max_tokens"):
        note("The answer was cut short, since it filled the context window.")
    return answer


def report(answer: Answer, load_seconds: float = 0) -> None:
    usage = answer.usage
    if load_seconds:
        note(f"model loaded in {format_duration(load_seconds)}")
    note(
        f"prompt: {usage['prompt_tokens']} tokens, {usage['prompt_tokens_details']['cached_tokens']} cached, "
        f"{usage['prompt_tokens_per_second']:.1f} tokens/s\n"
        f"time to first token: {format_duration(usage['time_to_first_token'])}\n"
        f"output: {usage['completion_tokens']} tokens, {usage['generation_tokens_per_second']:.1f} tokens/s"
    )

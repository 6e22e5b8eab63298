"""A tokenized prompt, which `tokenization` builds from a `Conversation` for the engine and the prefix cache."""

from dataclasses import dataclass

from omlx.core.types.conversation import Role


@dataclass(frozen=True)
class Span:
    """The tokens of one message: from `start` up to the next span. `message` is its index in the conversation."""

    message: int
    role: Role
    start: int


@dataclass(frozen=True)
class Prompt:
    """A prompt's tokens, and the checkpoints at which later prompts are likely to diverge from it.

    Each checkpoint is the length of a shared prefix in tokens, or 0 if there is none. `system_end` is shared by any
    prompt with the same tools and system text, `last_message` by a prompt with another last message, and `history_end`
    by the next turn, whatever the reply. `step_end` is shared by the next turn if the reply is a tool call. It exceeds
    `history_end` in a tool loop whose reasoning the template strips at the next user message.
    """

    tokens: list[int]
    spans: tuple[Span, ...] = ()
    system_end: int = 0
    last_message: int = 0
    history_end: int = 0
    text: str = ""
    step_end: int = 0

"""The pieces of a streamed reply, which `OutputParser` emits in order and the server sends. None is ever retracted."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class CallStart:
    """Starts a tool call. The call ends at the next delta that is not `CallArguments`."""

    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of the current call's arguments. The pieces of a complete call concatenate to a JSON object."""

    text: str


Delta = Reasoning | Text | CallStart | CallArguments

"""Groups the deltas of a reply into content blocks, as the Messages and Responses APIs present them."""

from dataclasses import dataclass, field
from typing import Literal

import orjson

from omlx.core.types.deltas import CallArguments, CallStart, Delta, Reasoning


@dataclass
class Block:
    """A run of reasoning, a run of text, or one tool call. The text of a call is its JSON arguments."""

    kind: Literal["reasoning", "text", "call"]
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def is_broken(self) -> bool:
        """Whether this is a tool call whose arguments are malformed or were cut off by the token limit."""
        try:
            return self.kind == "call" and not isinstance(orjson.loads(self.text), dict)
        except orjson.JSONDecodeError:
            return True


def new_block(delta: Delta, current: Block | None) -> Block | None:
    """Return the empty block that the delta starts, or None if the delta continues the current block."""
    if isinstance(delta, CallStart):
        return Block("call", delta.name)
    if isinstance(delta, CallArguments):
        return None
    block = Block("reasoning" if isinstance(delta, Reasoning) else "text")
    return None if current and current.kind == block.kind else block

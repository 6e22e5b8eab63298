"""A reply as a row of blocks, each of one kind, which is how Messages and Responses show it."""

from dataclasses import dataclass, field
from typing import Literal

import orjson

from omlx.core.types.deltas import CallArguments, CallStart, Delta, Reasoning


@dataclass
class Block:
    """A call's text is its arguments."""

    kind: Literal["reasoning", "text", "call"]
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def is_broken(self) -> bool:
        """Whether it is a call that the model, or the token limit, left without whole arguments."""
        try:
            return self.kind == "call" and not isinstance(orjson.loads(self.text), dict)
        except orjson.JSONDecodeError:
            return True


def new_block(delta: Delta, current: Block | None) -> Block | None:
    """The empty block that the delta opens, or None if it goes on with the current one."""
    if isinstance(delta, CallStart):
        return Block("call", delta.name)
    if isinstance(delta, CallArguments):
        return None
    block = Block("reasoning" if isinstance(delta, Reasoning) else "text")
    return None if current and current.kind == block.kind else block

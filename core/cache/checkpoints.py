"""Where to save the layers that cannot be rewound, and which of those checkpoints to keep."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from omlx.core.cache.keys import BLOCK
from omlx.core.types.conversation import Prompt

# A branch this near to another checkpoint is not worth a second copy of the state.
HEADER_TOKENS = 8
NUM_RECENT = 4
NUM_BRANCHES = 4
_WIDEST_GRID = 32 * BLOCK
_LONGEST_NOTE = 512


@dataclass(frozen=True)
class CheckpointPlan:
    """A planned checkpoint. An eager one goes to disk at once; the others when their conversation leaves RAM."""

    kind: Literal["system", "branch", "turn", "grid"]
    eager: bool = True


def grid_stride(state_bytes: int, token_bytes: int) -> int:
    """The spacing at which checkpoints take at most half as much as the KV between them."""
    if not token_bytes:
        return _WIDEST_GRID
    return max(2, -(-2 * state_bytes // (token_bytes * BLOCK))) * BLOCK


def plan(prompt: Prompt, resumed: int, matched: int, stride: int) -> dict[int, CheckpointPlan]:
    """The checkpoints of a prompt that shares `matched` tokens with the cache and resumes at `resumed`."""
    turn_end = prompt.step_end or prompt.history_end or len(prompt.tokens) - 1
    marks = dict.fromkeys((prompt.last_message, prompt.history_end, turn_end), CheckpointPlan("turn", eager=False))
    marks[prompt.last_message if ends_in_note(prompt) else turn_end] = CheckpointPlan("turn")
    marks |= _expected_branches(prompt)
    marks[prompt.system_end] = CheckpointPlan("system")
    near = [position for position in (resumed, *marks) if 0 <= matched - position <= HEADER_TOKENS]
    if not near and matched < turn_end:
        # A client that sends the last reply back differently does so once; an edit further up tends to recur.
        replies = [span.start for span in prompt.spans if span.role == "assistant"]
        marks[matched] = CheckpointPlan("branch", eager=not replies or matched < replies[-1])
    previous = resumed
    for position in sorted(position for position, mark in marks.items() if mark.eager and position > resumed):
        for point in range(previous + stride, position - stride // 2, stride):
            marks.setdefault(point, CheckpointPlan("grid"))
        previous = position
    return {
        position: mark
        for position, mark in marks.items()
        if position > resumed + (0 if mark.eager and resumed else HEADER_TOKENS)
    }


def _expected_branches(prompt: Prompt) -> dict[int, CheckpointPlan]:
    """Where an agent's later prompts will leave this one, other than at its end."""
    roles = [span.role for span in prompt.spans]
    if "assistant" not in roles and roles[-2:] == ["user", "user"]:
        # Codex opens each session with the project's rules, in a message ahead of the question.
        return {prompt.last_message: CheckpointPlan("branch")}
    if roles[-4:] == ["assistant", "user", "assistant", "user"]:
        # Aider keeps its open files in an exchange between the history and the question. For a client that only
        # appends, this place is already behind it.
        return {prompt.spans[-3].start: CheckpointPlan("branch", eager=False)}
    return {}


def ends_in_note(prompt: Prompt) -> bool:
    """Whether a short user message follows a question or a tool's result. Agents drop such a note from history."""
    roles = [span.role for span in prompt.spans[-2:]]
    is_short = len(prompt.tokens) - prompt.last_message <= _LONGEST_NOTE
    return is_short and roles in (["user", "user"], ["tool", "user"])


def thin(kinds: Mapping[int, str], stride: int, needed: int) -> list[int]:
    """Of one conversation's checkpoints, the positions to drop: old ones that lie closer than the grid.

    The last one up to `needed` stays, for a template that will rewrite a whole tool loop from there.
    """
    positions = sorted(kinds)
    branches = [position for position in positions if kinds[position] == "branch"]
    kept = {*positions[-NUM_RECENT:], *branches[-NUM_BRANCHES:], *[at for at in positions if at <= needed][-1:]}
    dropped, previous = [], 0
    for position in positions:
        if position in kept or kinds[position] in ("system", "grid") or position - previous >= stride:
            previous = position
        else:
            dropped.append(position)
    return dropped

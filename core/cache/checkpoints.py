"""Plans where to checkpoint the layers that cannot be rewound, and chooses which checkpoints to keep."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from omlx.core.cache.keys import BLOCK
from omlx.core.types.conversation import Prompt

# A branch within this many tokens of another checkpoint is not worth a second copy of the state.
HEADER_TOKENS = 8
NUM_RECENT = 4
NUM_BRANCHES = 4
_MAX_STRIDE = 32 * BLOCK
_MAX_NOTE_TOKENS = 512


@dataclass(frozen=True)
class CheckpointPlan:
    """A planned checkpoint. An eager one is written to disk at once, and any other when its sequence is evicted."""

    kind: Literal["system", "branch", "turn", "grid"]
    eager: bool = True


def grid_stride(state_bytes: int, token_bytes: int) -> int:
    """Return the spacing at which checkpoints take at most half as many bytes as the KV between them."""
    if not token_bytes:
        return _MAX_STRIDE
    return max(2, -(-2 * state_bytes // (token_bytes * BLOCK))) * BLOCK


def plan(prompt: Prompt, resumed: int, matched: int, stride: int) -> dict[int, CheckpointPlan]:
    """Return a prompt's checkpoints by position. Its prefix match is `matched` tokens, and it resumes at `resumed`."""
    turn_end = prompt.step_end or prompt.history_end or len(prompt.tokens) - 1
    plans = dict.fromkeys((prompt.last_message, prompt.history_end, turn_end), CheckpointPlan("turn", eager=False))
    plans[prompt.last_message if ends_in_note(prompt) else turn_end] = CheckpointPlan("turn")
    plans |= _expected_branches(prompt)
    plans[prompt.system_end] = CheckpointPlan("system")
    near = [position for position in (resumed, *plans) if 0 <= matched - position <= HEADER_TOKENS]
    if not near and matched < turn_end:
        # A client that alters the last reply does so once, but an edit earlier in the history tends to recur.
        replies = [span.start for span in prompt.spans if span.role == "assistant"]
        plans[matched] = CheckpointPlan("branch", eager=not replies or matched < replies[-1])
    previous = resumed
    for position in sorted(position for position, planned in plans.items() if planned.eager and position > resumed):
        for point in range(previous + stride, position - stride // 2, stride):
            plans.setdefault(point, CheckpointPlan("grid"))
        previous = position
    return {
        position: planned
        for position, planned in plans.items()
        if position > resumed + (0 if planned.eager and resumed else HEADER_TOKENS)
    }


def _expected_branches(prompt: Prompt) -> dict[int, CheckpointPlan]:
    """Return the positions before the prompt's end at which an agent's later prompts are expected to diverge."""
    roles = [span.role for span in prompt.spans]
    if "assistant" not in roles and roles[-2:] == ["user", "user"]:
        # Codex opens each session with the project's rules, in a message ahead of the question.
        return {prompt.last_message: CheckpointPlan("branch")}
    if roles[-4:] == ["assistant", "user", "assistant", "user"]:
        # Aider keeps its open files in an exchange between the history and the question. For a client that only
        # appends, this position is already in the cached prefix.
        return {prompt.spans[-3].start: CheckpointPlan("branch", eager=False)}
    return {}


def ends_in_note(prompt: Prompt) -> bool:
    """Return whether a short user message follows a question or a tool result. Agents drop such notes from history."""
    roles = [span.role for span in prompt.spans[-2:]]
    is_short = len(prompt.tokens) - prompt.last_message <= _MAX_NOTE_TOKENS
    return is_short and roles in (["user", "user"], ["tool", "user"])


def thin(kinds: Mapping[int, str], stride: int, needed: int) -> list[int]:
    """Return the positions of the checkpoints to drop from a conversation: old ones that are closer than `stride`.

    The last checkpoint at or before `needed` is kept, since a template may rewrite a whole tool loop from there.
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

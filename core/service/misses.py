"""Explains why a prompt was computed and not restored. No MLX."""

from collections.abc import Sequence
from dataclasses import dataclass

from omlx.core.cache.checkpoints import HEADER_TOKENS
from omlx.core.cache.keys import TOKEN_BYTES, Tokens, as_tokens, common_prefix
from omlx.core.cache.reasons import Explanation
from omlx.core.engine.request import Request
from omlx.core.service.divergence import Asked, Decode, is_in_earlier_text, locate
from omlx.core.tokenization.rewrite import with_note
from omlx.core.types.conversation import Conversation, Message

# So long a run of tokens does not come again by chance.
_PASSAGE_TOKENS = 32
# The rewriter's markers around a schema, or around the lines that --volatile moves. They are read off a sample note.
_NOTE_START, _NOTE_END = with_note(Conversation((Message("user", ""),)), ["\0"]).messages[0].content.split("\0")


@dataclass(frozen=True)
class Earlier:
    """What is remembered of a request that the cache was given."""

    weights: str
    tokens: Tokens
    last_message: int
    ended: float


def nearest(request: Request, earlier: Sequence[Earlier]) -> tuple[int, Earlier | None]:
    """The request that had ended before this one came and shares most with its prompt, and how much."""
    candidates = (e for e in reversed(earlier) if e.weights == request.model.weights and e.ended <= request.arrived)
    scored = ((min(common_prefix(e.tokens, request.tokens), request.num_prompt), e) for e in candidates)
    return max(scored, key=lambda pair: pair[0], default=(0, None))


def explain(request: Request, asked: Asked, shared: int) -> Explanation:
    """`shared` is the most that any earlier prompt is known to have had in common with this one."""
    moved, decode = asked.moved, asked.decode
    restored, length = request.restored, request.num_prompt
    seconds_per_token = request.seconds["prefill"] / max(1, request.num_prefilled)
    matched = min(restored.num_matched, length)

    def because(cause: str, summary: str, tokens: int, fix: str) -> Explanation:
        name, seconds = request.model.info.name, tokens * seconds_per_token
        return Explanation(request.id, name, cause, summary, tokens, seconds, fix, prompt_tokens=length)

    if shared > matched + HEADER_TOKENS:
        summary = f"An earlier request computed {shared:,} of these tokens, and the cache had kept only {matched:,}."
        fix = (
            "They were evicted, pruned or cleared, or unwritten at a crash. If evicted, raise "
            "--paged-ssd-cache-max-size, or --hot-cache-max-size if RAM only."
        )
        return because("evicted", summary, shared - restored.num_tokens, fix)
    cost = length - restored.num_tokens
    unresumed, changed = matched - restored.num_tokens, length - matched if restored.following else 0
    # Up to the moved lines' own length may lie between the checkpoint and the first change in them.
    if unresumed <= 3 * HEADER_TOKENS + len("\n".join(moved).encode()) and _is_in_note(request, decode):
        summary = f"{restored.num_tokens:,} tokens were restored, up to the note that ends the prompt."
        return because("hit", summary, cost, "")
    # A change in the history or the order is the cause, even where the way back to a checkpoint cost more than it.
    was_moved = bool(changed) and _was_moved(request)
    if was_moved or (changed and _is_in_history(request, asked)):
        return locate(because("changed", "", cost, ""), request, asked, was_moved)
    # A message's header, and the generation header after it, are always computed.
    if unresumed > 3 * HEADER_TOKENS and unresumed >= changed:
        summary = (
            f"The cache had the first {matched:,} tokens, but this model can resume only at a checkpoint, "
            f"and the last one was at {restored.num_tokens:,}."
        )
        return because("checkpoint", summary, unresumed, "None is needed: there is a checkpoint at that place now.")
    if not changed or abs(matched - request.prompt.last_message) <= HEADER_TOKENS:
        if restored.num_tokens <= HEADER_TOKENS:
            return because("new", "Nothing like this prompt was in the cache.", cost, "")
        return because("hit", f"{restored.num_tokens:,} tokens were restored, and the rest were new.", cost, "")
    return locate(because("changed", "", cost, ""), request, asked)


def _is_in_history(request: Request, asked: Asked) -> bool:
    """Whether the prompt left the cached one ahead of its last message."""
    position, prompt = request.restored.num_matched, request.prompt
    if position <= HEADER_TOKENS or position >= prompt.last_message:
        return False
    return position < prompt.last_message - HEADER_TOKENS or is_in_earlier_text(request, asked)


def _is_in_note(request: Request, decode: Decode) -> bool:
    """Whether the prompt left the cached one at that one's moved lines, which end a message."""
    position = request.restored.num_matched
    start = max((span.start for span in request.prompt.spans if span.start <= position), default=0)
    shared = request.prompt.tokens[start:position]
    theirs, offset = decode([*shared, *request.restored.following]), len(decode(shared))
    note = theirs.rfind(_NOTE_START, 0, offset + len(_NOTE_START) + HEADER_TOKENS)
    return note >= 0 and _NOTE_END.strip() not in theirs[note:offset]


def _was_moved(request: Request) -> bool:
    """Whether what the cached prompt had next comes later in this one's last message, as when files are swapped."""
    position, following = request.restored.num_matched, as_tokens(request.restored.following)
    if position < request.prompt.last_message - HEADER_TOKENS or len(following) < 2 * _PASSAGE_TOKENS:
        return False
    rest = request.tokens[position : request.num_prompt].tobytes()
    starts = range(0, len(following) - _PASSAGE_TOKENS + 1, HEADER_TOKENS)
    places = ((start, rest.find(following[start : start + _PASSAGE_TOKENS].tobytes())) for start in starts)
    return any(place > (start + _PASSAGE_TOKENS) * TOKEN_BYTES for start, place in places)

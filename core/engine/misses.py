"""Explains why a prompt was computed and not restored. No MLX."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from omlx.core.cache.checkpoints import HEADER_TOKENS
from omlx.core.cache.keys import EXCERPT_TOKENS, Tokens, common_prefix
from omlx.core.cache.reasons import Explanation
from omlx.core.chat.conversation import Conversation
from omlx.core.engine.request import Request

Decode = Callable[[Sequence[int]], str]

_EXCERPT = 120
# How the lines that --volatile moves begin.
_NOTE = "\n\n<system>\n"
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d? \w{3,9},? \d{4}|\w{3,9} \d\d?, \d{4}|\d{4}年\d\d?月")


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


def explain(
    request: Request, conversation: Conversation | None, moved: Sequence[str], shared: int, decode: Decode
) -> Explanation:
    """`shared` is the most that any earlier prompt is known to have had in common with this one.

    `moved` are the conversation's lines that --volatile put at the end of the prompt.
    """
    restored, length = request.restored, request.num_prompt
    seconds_per_token = request.seconds["prefill"] / max(1, request.num_prefilled)
    matched = min(restored.num_matched, length)

    def because(cause: str, summary: str, tokens: int, fix: str) -> Explanation:
        return Explanation(request.id, request.model.info.name, cause, summary, tokens, tokens * seconds_per_token, fix)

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
    if moved and unresumed <= 3 * HEADER_TOKENS + len("\n".join(moved).encode()) and _is_in_note(request, decode):
        summary = f"{restored.num_tokens:,} tokens were restored, up to the lines that --volatile moves."
        return because("hit", summary, cost, "")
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
    return _locate(because("changed", "", cost, ""), request, conversation, moved, decode)


def _is_in_note(request: Request, decode: Decode) -> bool:
    """Whether the prompt left the cached one at that one's moved lines, which end a message."""
    position = request.restored.num_matched
    start = max((span.start for span in request.prompt.spans if span.start <= position), default=0)
    shared = request.prompt.tokens[start:position]
    theirs, offset = decode([*shared, *request.restored.following]), len(decode(shared))
    note = theirs.rfind(_NOTE, 0, offset + len(_NOTE) + HEADER_TOKENS)
    return note >= 0 and "</system>" not in theirs[note:offset]


def _locate(
    found: Explanation, request: Request, conversation: Conversation | None, moved: Sequence[str], decode: Decode
) -> Explanation:
    """Say where the prompt left the cached one."""
    tokens, spans, position = request.prompt.tokens, request.prompt.spans, request.restored.num_matched
    span = next((span for span in reversed(spans) if span.start <= position), None)
    shared = list(tokens[span.start if span else 0 : position])
    ours = decode([*shared, *tokens[position : position + EXCERPT_TOKENS]])
    theirs = decode([*shared, *request.restored.following])
    offset = len(os.path.commonprefix([ours, theirs]))  # noqa: RUF071 (it is text, not a path)
    line_start = ours.rfind("\n", 0, offset) + 1
    before, after = (text[max(line_start, offset - _EXCERPT // 2) :][:_EXCERPT] for text in (theirs, ours))
    before, after = (_through_line(text, min(offset - line_start, _EXCERPT // 2)) for text in (before, after))
    found = replace(found, before=before, after=after)
    if not conversation:
        summary = f"The prompt left the cached one on line {ours.count(chr(10), 0, offset) + 1}."
        return replace(found, summary=summary, fix="Put what changes last.")
    content = conversation.messages[span.message].content if span and span.message < len(conversation.messages) else ""
    is_system = span is not None and span.role in ("system", "developer")
    kept = {number: text for number, text in enumerate(content.split("\n"), 1) if not (is_system and text in moved)}
    content = "\n".join(kept.values())
    start = ours.find(content.strip()[: max(1, len(ours) - offset)][:40]) if content.strip() else -1
    if span and 0 <= start <= offset <= start + len(content):
        # The text was found less its leading blank lines.
        skipped = content[: len(content) - len(content.lstrip())].count("\n")
        line = list(kept)[min(skipped + ours.count("\n", start, offset), len(kept) - 1)]
        summary = f"The prompt left the cached one in message {span.message + 1} ({span.role}), line {line}."
        fix = _fix(span.role, ours[line_start:offset], is_last_reply=_is_last_reply(conversation, span.message))
        return replace(found, summary=summary, message=span.message + 1, line=line, fix=fix)
    if _DATE.search(after) and _DATE.search(before):
        summary = "The model's template prints today's date, and the date has changed."
        return replace(found, cause="date", summary=summary, fix="None is needed: it happens once a day.")
    if span and not is_system and position >= request.prompt.system_end:
        summary = f"The prompt left the cached one at message {span.message + 1} ({span.role}), outside its text."
        fix = "A message or a tool call was added, dropped or changed there, or the template rewrote old reasoning."
        return replace(found, summary=summary, message=span.message + 1, fix=fix)
    summary = "The prompt left the cached one in the tool definitions or the template's own text."
    return replace(found, summary=summary, fix="Keep the tools and the thinking settings the same on every turn.")


def _through_line(text: str, offset: int) -> str:
    """Up to the end of the line that differs. If the difference is the line's end, the next one too."""
    end = text.find("\n", offset + 1)
    return text if end < 0 else text[:end]


def _is_last_reply(conversation: Conversation, number: int) -> bool:
    roles = [message.role for message in conversation.messages]
    return roles[number] == "assistant" and "assistant" not in roles[number + 1 :]


def _fix(role: str, line_so_far: str, is_last_reply: bool) -> str:
    if is_last_reply:
        return "The client sent the last reply back changed, or it splits into other tokens than the model chose."
    if role not in ("system", "developer"):
        return "Append to the history, and leave its earlier messages as they were."
    # The label of a line is what comes before its first number, or else before the word that changed.
    label = re.split(r"\d|\S*$", line_so_far, maxsplit=1)[0]
    label = label[: label.index(":") + 1] if ":" in label else label.rstrip()
    if not label.strip():
        return "If that line changes on every request, move it to the end of the prompt with --volatile REGEX."
    pattern = "^" + re.escape(label).replace("\\ ", " ")
    return f"If that line changes on every request, add --volatile {shlex.quote(pattern)}"

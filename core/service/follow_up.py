"""What follows a request, off the engine thread: explaining its use of the cache, and readying the next turn."""

import dataclasses
import functools
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from omlx.core.cache import reasons
from omlx.core.cache.checkpoints import HEADER_TOKENS, ends_in_note
from omlx.core.cache.keys import as_tokens, common_prefix
from omlx.core.cache.labels import PRIVATE
from omlx.core.cache.reasons import Explanation, PrefixHistory
from omlx.core.engine.engine import Engine
from omlx.core.engine.request import Request
from omlx.core.errors import OmlxError
from omlx.core.service import misses
from omlx.core.service.divergence import RequestContext
from omlx.core.service.handle import ModelHandle
from omlx.core.service.misses import FinishedRequest
from omlx.core.tokenization.rewrite import Rewriter
from omlx.core.types.conversation import Conversation, Message, Prompt, ToolCall
from omlx.core.types.events import CallArguments, CallStart, Delta, Reasoning, Text
from omlx.core.types.sampling import SamplingParams

log = logging.getLogger(__name__)

NUM_EXPLAINED = 200
NUM_EARLIER = 64


class FollowUp:
    def __init__(
        self, engine: Engine, write_prompt: Callable[[ModelHandle, Conversation], Prompt], rewriter: Rewriter
    ) -> None:
        self._engine = engine
        self._write_prompt = write_prompt
        self._folder = engine.cache_folder
        self._rewriter = rewriter
        explanations, self._computed = reasons.load(self._folder) if self._folder else ([], PrefixHistory())
        self._explanations = deque(explanations, maxlen=NUM_EXPLAINED)
        self._earlier: deque[FinishedRequest] = deque(maxlen=NUM_EARLIER)
        self._worker = ThreadPoolExecutor(1, "omlx-follow-up")

    def follow(self, handle: ModelHandle, conversation: Conversation | None, request: Request) -> None:
        """Called on the engine thread, once the request has ended."""
        if request.num_prefilled:
            self._worker.submit(self._follow, handle, conversation, request, request.cache_root)

    def why(self, request_id: str | None) -> Explanation:
        """Raises NotFound."""
        # A client hears of its request's end before the engine has finished with it.
        self._engine.sync()
        return self._worker.submit(lambda: reasons.choose(self._explanations, request_id)).result()

    def forget(self) -> None:
        self._worker.submit(lambda: self._explanations.clear()).result()

    def erase_text(self) -> None:
        def erase() -> None:
            self._explanations = deque((each.without_text() for each in self._explanations), maxlen=NUM_EXPLAINED)

        self._worker.submit(erase).result()

    def close(self) -> None:
        self._worker.shutdown()

    def _follow(self, handle: ModelHandle, conversation: Conversation | None, request: Request, root: str) -> None:
        try:
            shared, previous = misses.nearest(request, self._earlier)
            arrived = time.time() - (time.monotonic() - request.arrived)
            known = max(shared, self._computed.longest(root, request.tokens[: request.num_prompt], arrived))
            moved = self._rewriter.without_volatile(conversation)[1] if conversation else []
            asked = RequestContext(
                conversation, moved, handle.chat.decode, functools.partial(self._write_prompt, handle)
            )
            explanation = dataclasses.replace(misses.explain(request, asked, known), time=arrived)
            if not request.restored.has_cache:
                summary = "The cache is switched off, or does not know this model's kind of KV."
                explanation = dataclasses.replace(explanation, cause="uncached", summary=summary, fix="")
            self._remember(request, root, explanation)
            if conversation and request.restored.has_cache and request.outcome in ("stop", "tool_calls", "length"):
                # An agent that dropped its closing note last time will do so again.
                drops_note = previous is not None and 0 <= shared - previous.last_message <= HEADER_TOKENS
                self._prefetch_next_turn(handle, _next_turn(conversation, request, drops_note), request)
        except OmlxError as error:
            log.debug("The next turn of %s is not readied: %s", request.id, error)
        except Exception:
            log.exception("Following up request %s failed", request.id)

    def _remember(self, request: Request, root: str, explanation: Explanation) -> None:
        tokens = request.tokens[: request.num_computed]
        self._explanations.append(explanation)
        if request.label == PRIVATE:
            return
        self._earlier.append(
            FinishedRequest(request.model.fingerprint, tokens, request.prompt.last_message, time.monotonic())
        )
        if request.restored.has_cache:
            end = min(request.prompt.history_end or request.num_prompt, len(tokens))
            self._computed.add(root, tokens, (request.prompt.system_end, end // 2, end))
        if self._folder:
            reasons.append(self._folder, explanation, self._computed)

    def _prefetch_next_turn(self, handle: ModelHandle, conversation: Conversation, request: Request) -> None:
        """Prefill the history as the next turn will write it, where that is not as the model did."""
        prompt = self._write_prompt(handle, conversation)
        ends = [span.start for span in prompt.spans if span.message == len(conversation.messages) - 1]
        tokens = prompt.tokens[: min(prompt.last_message, *ends, len(prompt.tokens))]
        ready = min(common_prefix(as_tokens(tokens), request.tokens), request.num_computed)
        if ready + HEADER_TOKENS < len(tokens) < handle.model.max_context:
            history = dataclasses.replace(prompt, tokens=tokens, last_message=0, step_end=len(tokens), text="")
            reply = handle.chat.output_parser(None, history)
            self._engine.submit(
                Request(handle.model, history, reply, SamplingParams(), 0, label=request.label, background=True)
            )


def _next_turn(conversation: Conversation, request: Request, drops_note: bool) -> Conversation:
    """The conversation with its reply, and a stand-in for what will answer that."""
    messages, reply = conversation.messages, _as_message(request.deltas)
    replies = [message for message in messages if message.role == "assistant"]
    if replies and not any(message.reasoning for message in replies):
        reply = dataclasses.replace(reply, reasoning="")
    if drops_note and ends_in_note(request.prompt):
        messages = messages[:-1]
    answer = Message("tool", "?", tool_call_id=reply.tool_calls[0].id) if reply.tool_calls else Message("user", "?")
    return dataclasses.replace(conversation, messages=(*messages, reply, answer))


def _as_message(deltas: list[Delta]) -> Message:
    calls: list[tuple[str, list[str]]] = []
    for delta in deltas:
        if isinstance(delta, CallStart):
            calls.append((delta.name, []))
        elif isinstance(delta, CallArguments):
            calls[-1][1].append(delta.text)
    return Message(
        "assistant",
        "".join(delta.text for delta in deltas if isinstance(delta, Text)),
        "".join(delta.text for delta in deltas if isinstance(delta, Reasoning)),
        tuple(ToolCall(f"call_{number}", name, "".join(parts)) for number, (name, parts) in enumerate(calls)),
    )

"""POST /v1/messages and /v1/messages/count_tokens."""

import functools
from collections.abc import Iterator
from typing import Any

import orjson
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from omlx.core.service.generation import Generation
from omlx.core.types.events import CallStart, Finished, Token
from omlx.server.anthropic.schema import CountTokensRequest, MessagesRequest
from omlx.server.errors import anthropic_error
from omlx.server.messages import encode_reasoning
from omlx.server.openai.models import prompt_tokens
from omlx.server.schema import JSONResponse, get_caller, read_body
from omlx.server.streaming import Block, Frame, new_block, respond

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


async def create(http: Request) -> Response:
    caller = get_caller(http)
    body = await read_body(http, MessagesRequest)
    request = await run_in_threadpool(body.to_request)
    return await respond(http, caller, [request], functools.partial(MessagesSerializer, body), bool(body.stream))


async def count_tokens(http: Request) -> JSONResponse:
    body = await read_body(http, CountTokensRequest)
    _, tokens = await run_in_threadpool(lambda: prompt_tokens(http, body.model, body.conversation()))
    return JSONResponse({"input_tokens": len(tokens)})


class MessagesSerializer:
    def __init__(self, body: MessagesRequest, generation: Generation) -> None:
        self._id = generation.id
        self._model = generation.handle.info.name
        self._expects_thinking = body.thinking is not None and body.thinking.type != "disabled"
        self._hides_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._blocks: list[Block] = []
        self._stop: dict[str, str | None] = {"stop_reason": None, "stop_sequence": None}
        self._usage: dict[str, Any] = _usage(len(generation.prompts[0].tokens), 0, 0)

    def start(self) -> Iterator[Frame]:
        yield {"type": "message_start", "message": self.body()}

    def token(self, choice: int, event: Token) -> Iterator[Frame]:
        for delta in event.deltas:
            if block := new_block(delta, self._blocks[-1] if self._blocks else None):
                yield from self._open(block)
            if not isinstance(delta, CallStart):
                yield self._write(delta.text)

    def finish(self, choice: int, event: Finished) -> Iterator[Frame]:
        yield from self._close()
        usage, stop_string = event.usage, event.reason == "stop" and event.stop_string
        reason = "stop_sequence" if stop_string else _STOP_REASONS[event.reason]
        self._stop = {"stop_reason": reason, "stop_sequence": stop_string or None}
        self._usage = _usage(usage.prompt_tokens, usage.cached_tokens, usage.output_tokens)
        self._usage["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
        yield {"type": "message_delta", "delta": self._stop, "usage": self._usage}

    def heartbeat(self) -> Iterator[Frame]:
        """Send a ping and an empty delta. Claude Code times out after ten minutes of pings, but not of deltas."""
        yield {"type": "ping"}
        if self._expects_thinking and not self._blocks:
            yield from self._open(Block("reasoning"))
        if self._blocks:
            yield self._write("")

    def end(self) -> Iterator[Frame]:
        yield {"type": "message_stop"}

    def fail(self, error: Exception) -> Iterator[Frame]:
        yield anthropic_error(error)

    def body(self) -> dict[str, Any]:
        """Return the message. A broken tool call is left out, since it has no valid `input`."""
        content = [self._content(index) for index, block in enumerate(self._blocks) if not block.is_broken]
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant"}
        return {**head, "model": self._model, "content": content, **self._stop, "usage": self._usage}

    def _open(self, block: Block) -> Iterator[Frame]:
        yield from self._close()
        self._blocks.append(block)
        content = self._content(len(self._blocks) - 1) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield self._event("start", content_block=content)

    def _write(self, text: str) -> Frame:
        block = self._blocks[-1]
        block.pieces.append(text)
        kind, key = _DELTAS[block.kind]
        is_hidden = block.kind == "reasoning" and self._hides_thinking
        return self._event("delta", delta={"type": kind, key: "" if is_hidden else text})

    def _close(self) -> Iterator[Frame]:
        if not self._blocks:
            return
        if self._blocks[-1].kind == "reasoning":
            signature = encode_reasoning(self._blocks[-1].text)
            yield self._event("delta", delta={"type": "signature_delta", "signature": signature})
        yield self._event("stop")

    def _event(self, name: str, **fields: Any) -> Frame:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _content(self, index: int) -> dict[str, Any]:
        block = self._blocks[index]
        text = block.text
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "reasoning":
            shown = "" if self._hides_thinking else text
            return {"type": "thinking", "thinking": shown, "signature": encode_reasoning(text)}
        id = f"toolu_{self._id}_{index}"
        return {"type": "tool_use", "id": id, "name": block.name, "input": orjson.Fragment(text or "{}")}


def _usage(num_prompt: int, num_cached: int, num_output: int) -> dict[str, Any]:
    """Return usage whose three input counts add up to the prompt. Cache writes are free, so they count as input."""
    return {
        "input_tokens": num_prompt - num_cached,
        "cache_read_input_tokens": num_cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": num_output,
    }

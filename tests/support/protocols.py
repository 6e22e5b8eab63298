"""Sends a request in each of the three chat protocols through its SDK, and validates the reply against its types."""

import json
from dataclasses import dataclass, field
from typing import Annotated

from anthropic import types as claude
from openai import omit
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from openai.types import chat, responses
from pydantic import Field, TypeAdapter

_MESSAGE_EVENT = TypeAdapter(claude.RawMessageStreamEvent)
_RESPONSE_EVENT = TypeAdapter(Annotated[responses.ResponseStreamEvent, Field(discriminator="type")])


@dataclass
class Said:
    """A reply in a form that is the same for every protocol. `end` is the Chat Completions finish reason."""

    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)
    end: str = "stop"
    raw: object = field(default=None, compare=False, repr=False)
    events: list = field(default_factory=list, compare=False, repr=False)


def function(name, **properties):
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"name": name, "description": f"Runs {name}.", "parameters": {**schema, "required": [*properties]}}


def _arguments(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


def _sent(model):
    """Return the JSON that the server sent, for validation. The SDKs build their objects without validating them."""
    return model.to_dict(mode="json", warnings=False)


class Chat:
    path = "/v1/chat/completions"

    def body(self, model, question="Hi", tools=(), schema=None, force=None, max_tokens=400, effort=None):
        body = {"model": model, "messages": [{"role": "user", "content": question}], "max_tokens": max_tokens}
        if tools:
            body["tools"] = [{"type": "function", "function": tool} for tool in tools]
        if schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
        if force:
            body["tool_choice"] = {"type": "function", "function": {"name": force}}
        return body | ({"reasoning_effort": effort} if effort else {})

    def ask(self, served, body, stream=False, watch=None):
        events = []
        if stream:
            state = ChatCompletionStreamState()
            for chunk in served.openai.chat.completions.create(**body, stream=True):
                events.append(chat.ChatCompletionChunk.model_validate(_sent(chunk)))
                state.handle_chunk(chunk)
                watch and watch(events)
            reply = state.current_completion_snapshot
        else:
            reply = chat.ChatCompletion.model_validate(_sent(served.openai.chat.completions.create(**body)))
        message, end = reply.choices[0].message, reply.choices[0].finish_reason
        calls = [(call.function.name, _arguments(call.function.arguments)) for call in message.tool_calls or ()]
        return Said(getattr(message, "reasoning_content", ""), message.content or "", calls, end, reply, events)

    def answer(self, body, said, result):
        """Return the next request of a tool loop."""
        message = _sent(said.raw.choices[0].message)
        told = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result}
        return body | {"messages": [*body["messages"], message, told]}

    def image(self, url):
        return {"type": "image_url", "image_url": {"url": url}}

    def text(self, text):
        return {"type": "text", "text": text}


class Responses:
    path = "/v1/responses"

    def body(self, model, question="Hi", tools=(), schema=None, force=None, max_tokens=400, effort=None):
        body = {"model": model, "input": [{"role": "user", "content": question}], "max_output_tokens": max_tokens}
        if tools:
            body["tools"] = [{"type": "function", **tool} for tool in tools]
        if schema:
            body["text"] = {"format": {"type": "json_schema", "name": "it", "schema": schema}}
        if force:
            body["tool_choice"] = {"type": "function", "name": force}
        return body | ({"reasoning": {"effort": effort}} if effort else {})

    def ask(self, served, body, stream=False, watch=None):
        events = []
        if stream:
            state = ResponseStreamState(input_tools=omit, text_format=omit)
            for event in served.openai.responses.create(**body, stream=True):
                events.append(_RESPONSE_EVENT.validate_python(_sent(event)))
                state.handle_event(event)
                watch and watch(events)
            reply = events[-1].response
            self._check_stream(events, reply)
        else:
            reply = responses.Response.model_validate(_sent(served.openai.responses.create(**body)))
        reasoning = "".join(item.summary[0].text for item in reply.output if item.type == "reasoning")
        calls = [(item.name, _arguments(item.arguments)) for item in reply.output if item.type == "function_call"]
        is_calling = calls and all(item.status == "completed" for item in reply.output)
        end = "length" if reply.status == "incomplete" else "tool_calls" if is_calling else "stop"
        return Said(reasoning, reply.output_text, calls, end, reply, events)

    def _check_stream(self, events, reply):
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.item for event in events if event.type == "response.output_item.done"] == reply.output
        for item in reply.output:
            deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
            parts = getattr(item, "summary", None) or getattr(item, "content", None)
            whole = parts[0].text if parts else getattr(item, "input", None) or getattr(item, "arguments", "")
            assert item.type == "tool_search_call" or "".join(deltas) == whole

    def answer(self, body, said, result):
        output = [_sent(item) for item in said.raw.output]
        told = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": result}
        return body | {"input": [*body["input"], *output, told]}

    def image(self, url):
        return {"type": "input_image", "image_url": url}

    def text(self, text):
        return {"type": "input_text", "text": text}


class Messages:
    path = "/v1/messages"

    def body(self, model, question="Hi", tools=(), schema=None, force=None, max_tokens=400, effort=None):
        body = {"model": model, "messages": [{"role": "user", "content": question}], "max_tokens": max_tokens}
        if tools:
            body["tools"] = [
                {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
                for tool in tools
            ]
        if schema:
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if force:
            body["tool_choice"] = {"type": "tool", "name": force}
        return body | ({"thinking": {"type": "disabled"}} if effort == "none" else {})

    def ask(self, served, body, stream=False, watch=None):
        events, client = [], served.anthropic.with_options(timeout=60)
        if stream:
            with client.messages.stream(**body) as streaming:
                for event in streaming:
                    # The SDK adds the other events itself.
                    if event.type.startswith(("message_", "content_block_")):
                        events.append(_MESSAGE_EVENT.validate_python(_sent(event)))
                        watch and watch(events)
                reply = streaming.get_final_message()
            edges = [(e.type, e.index) for e in events if e.type in ("content_block_start", "content_block_stop")]
            assert edges == [(f"content_block_{e}", at) for at in range(len(reply.content)) for e in ("start", "stop")]
        else:
            reply = claude.Message.model_validate(_sent(client.messages.create(**body)))
        assert all(block.signature for block in reply.content if block.type == "thinking")
        reasoning, text = ("".join(getattr(block, key, "") for block in reply.content) for key in ("thinking", "text"))
        calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
        end = {"tool_use": "tool_calls", "max_tokens": "length"}.get(reply.stop_reason, "stop")
        return Said(reasoning, text, calls, end, reply, events)

    def answer(self, body, said, result):
        content = [_sent(block) for block in said.raw.content]
        told = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": result}
        turns = [{"role": "assistant", "content": content}, {"role": "user", "content": [told]}]
        return body | {"messages": [*body["messages"], *turns]}

    def image(self, url):
        return {"type": "image", "source": {"type": "url", "url": url}}

    def text(self, text):
        return {"type": "text", "text": text}


CHAT, RESPONSES, MESSAGES = PROTOCOLS = Chat(), Responses(), Messages()

"""A Responses request, and its translation into a GenerateRequest."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import Field, model_validator

from omlx.core.errors import InvalidRequest
from omlx.core.types.conversation import Conversation, Thinking, ToolCall
from omlx.core.types.requests import GenerateRequest
from omlx.server.openai.common import Part, ReasoningOptions, SamplingFields, pieces_of, thoughts_of
from omlx.server.openai.responses_tools import SEARCH, Declared, ResponsesTool, ResponsesToolChoice, declare, flat_name
from omlx.server.schema import Body, OutputLimit, Tagged
from omlx.server.transcript import Transcript, decode_reasoning, describe_tool

# Records of what OpenAI's servers did, which mean nothing to this model.
_SERVER_RUN = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp_")


class Item(Tagged):
    needs: ClassVar = {
        "message": ("role", "content"),
        "function_call": ("call_id", "name", "arguments"),
        "custom_tool_call": ("call_id", "name", "input"),
        "function_call_output": ("output",),
        "custom_tool_call_output": ("output",),
        "item_reference": ("id",),
    }

    type: str = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: str | list[Part] | None = None
    tools: list[ResponsesTool] = Field(default=[])
    images: list[Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _may_be_a_bare_id(cls, data: Any) -> Any:
        is_bare = isinstance(data, dict) and {key for key, value in data.items() if value is not None} == {"id"}
        return data | {"type": "item_reference"} if is_bare else data

    @model_validator(mode="before")
    @classmethod
    def _may_be_a_servers_record(cls, data: Any) -> Any:
        """Such a record is never read, and its fields have other forms than their namesakes here."""
        is_record = isinstance(data, dict) and str(data.get("type")).startswith(_SERVER_RUN)
        return {"type": data["type"]} if is_record else data


class TextFormat(Tagged):
    needs: ClassVar = {"json_schema": ("schema_",)}

    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class TextOptions(Body):
    format: TextFormat | None = None


class ResponsesRequest(SamplingFields):
    input: str | list[Item] = Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: OutputLimit | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    metadata: dict[str, str] | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None

    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def translate(self, earlier: list[Item], items: list[Item]) -> tuple[GenerateRequest, dict[str, Declared]]:
        """The query for these items after those of earlier responses, and its tools by the model's names for them."""
        self.refuse("background", "Stream the response instead.")
        self.refuse("conversation", "Use previous_response_id.")
        self.refuse("prompt", "Send its text as instructions.")
        # Anthropic's field of that name is an object, which proxies pass on as a hint.
        if isinstance(self.context_management, list):
            self.refuse("context_management", "Shorten the prompt yourself: omlx never cuts one.")
        tools = self.tools or []
        can_load = any(tool.is_client_search for tool in tools)
        reader = _ItemReader(declare(tools, "tools", None if can_load else False), self.instructions)
        for number, item in enumerate([*earlier, *items], start=-len(earlier)):
            reader.read(item, f"input[{number}]" if number >= 0 else "previous_response_id")
        form = self.text.format if self.text else None
        conversation = Conversation(
            messages=reader.transcript.messages(),
            tools=tuple(declared.tool for declared in reader.tools.values()),
            parallel_tool_calls=self.parallel_tool_calls is not False,
            schema=form.schema_ if form and form.type != "text" else None,
            thinking=Thinking(effort=self.reasoning.effort if self.reasoning else None),
            **self._choice(reader.tools),
        )
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        sampling = self.sampling((self.top_logprobs or 0) if wants_logprobs else None)
        query = GenerateRequest(
            self.model or "", conversation, self.max_output_tokens, sampling, no_store=self.no_store
        )
        return query, reader.tools

    def _choice(self, tools: dict[str, Declared]) -> dict[str, Any]:
        if not isinstance(choice := self.tool_choice, ResponsesToolChoice):
            return {"tool_choice": choice or "auto"}
        if choice.type != "allowed_tools":
            return {"tool_choice": "required", "required_tool": flat_name(choice.namespace, choice.name)}
        allowed = tuple(name for mention in choice.tools for name in mention.names(tools))
        return {"tool_choice": choice.mode, "allowed_tools": allowed}


class _ItemReader:
    """Reads items into messages, and gathers the tools that they bring."""

    def __init__(self, tools: Iterator[Declared], instructions: str | None) -> None:
        self.transcript = Transcript()
        self.tools: dict[str, Declared] = {}
        self._learn(tools)
        if instructions:
            self.transcript.add("system", [instructions])

    def read(self, item: Item, field: str) -> None:
        transcript = self.transcript
        item.refuse("images", "Send text only.", within=f"{field}.")
        if item.type == "message" and item.role == "assistant":
            transcript.extend_reply(pieces_of(item.content, f"{field}.content"), thoughts_of(item.content))
        elif item.type == "message":
            transcript.add(item.role, pieces_of(item.content, f"{field}.content"))
        elif item.type == "reasoning":
            transcript.extend_reply(reasoning=_reasoning(item))
        elif item.type in ("function_call", "custom_tool_call", "tool_search_call"):
            transcript.extend_reply(calls=[_call(item)])
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            transcript.add("tool", pieces_of(item.output, f"{field}.output"), item.call_id or "")
        elif item.type == "tool_search_output":
            transcript.add("tool", self._learn(declare(item.tools, f"{field}.tools", True)), item.call_id or "")
        elif item.type == "additional_tools":
            # To put a late one in the header would change the first tokens of the prompt.
            is_late = transcript.has_begun
            introductions = self._learn(declare(item.tools, f"{field}.tools", is_late))
            if is_late and introductions:
                transcript.add("developer", introductions)
        elif not item.type.startswith(_SERVER_RUN):
            raise InvalidRequest(f"{field}: omlx cannot read an item of type {item.type!r}. Leave it out.", field)

    def _learn(self, tools: Iterator[Declared]) -> list[str]:
        introductions = []
        for new in tools:
            known = self.tools.setdefault(new.tool.name, new)
            if known.name != new.name:
                raise InvalidRequest(f"tools: two would both be called {new.tool.name!r}. Rename one.", "tools")
            introductions.append(describe_tool(new.tool))
        return introductions


def _reasoning(item: Item) -> str:
    """Clients differ in which of its three forms they send back."""
    shown = item.content or item.summary or ""
    texts = [shown] if isinstance(shown, str) else [part.text or "" for part in shown]
    return decode_reasoning(item.encrypted_content) or "\n".join(filter(None, texts))


def _call(item: Item) -> ToolCall:
    arguments = {"input": item.input} if item.type == "custom_tool_call" else item.arguments
    text = arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
    return ToolCall(item.call_id or "", flat_name(item.namespace, item.name or SEARCH), text)

"""A Chat Completions request, and its translation into a GenerateRequest."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from omlx.core.errors import InvalidRequest
from omlx.core.parsing.json_schema import unwrapped
from omlx.core.types.conversation import Conversation, Message, Thinking
from omlx.core.types.requests import GenerateRequest
from omlx.server.openai.chat_tools import ChatTool, ChatToolCall, ChatToolChoice
from omlx.server.openai.common import CompletionFields, Part, ReasoningOptions, pieces_of, thoughts_of
from omlx.server.schema import Body, Effort, OutputLimit, WireThinking
from omlx.server.transcript import Attachment, Transcript

_UNSUPPORTED = {
    **dict.fromkeys(("prefix", "partial"), "To continue a reply, send the prompt as text to /v1/completions."),
    "function_call": "Use tool_calls.",
}


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None
    # Ollama's place for images, the older form of a call, and two ways to ask that a reply be continued.
    images: list[Any] | None = None
    function_call: Any = None
    prefix: bool | None = None
    partial: bool | None = None


class JsonSchema(Body):
    schema_: dict[str, Any] = Field(default={"type": "object"}, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _holds_no_bare_schema(cls, data: Any) -> Any:
        if isinstance(data, dict) and "schema" not in data and unwrapped(data):
            raise ValueError('Put the schema under the key "schema"')
        return data


class ResponseFormat(Body):
    """llama.cpp takes a `schema` here, with either type of JSON."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class ChatReasoning(ReasoningOptions):
    """OpenRouter's form."""

    enabled: bool | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None


class ChatRequest(CompletionFields):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_completion_tokens: OutputLimit | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    tools: list[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: Effort | None = None
    reasoning: ChatReasoning | None = None
    thinking: WireThinking | None = None
    enable_thinking: bool | None = None
    thinking_budget: Annotated[int, Field(ge=0)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mcp: bool | None = None
    add_special_tokens: bool | None = None
    modalities: list[Literal["text"]] | None = None

    def query(self) -> GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        sampling = self.sampling((self.top_logprobs or 0) if self.logprobs else None)
        max_tokens = self.max_completion_tokens or self.max_tokens
        return GenerateRequest(
            self.model or "", self.conversation(), max_tokens, sampling, self.stops(), self.n or 1, self.no_store
        )

    def conversation(self) -> Conversation:
        self.refuse("add_special_tokens", "The chat template writes all that the model needs.")
        options = dict(self.chat_template_kwargs or {})
        return Conversation(
            messages=_messages(self.messages),
            tools=tuple(tool.read() for tool in self.tools or ()),
            parallel_tool_calls=self.parallel_tool_calls is not False,
            schema=self._schema(),
            thinking=self._thinking(options.pop("enable_thinking", None)),
            template_options=options,
            **self._choice(),
        )

    def _choice(self) -> dict[str, Any]:
        if not isinstance(choice := self.tool_choice, ChatToolChoice):
            return {"tool_choice": choice or "auto"}
        if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
            return {"tool_choice": allowed.mode, "allowed_tools": tuple(tool.read().name for tool in allowed.tools)}
        return {"tool_choice": "required", "required_tool": choice.read().name}

    def _schema(self) -> dict[str, Any] | None:
        if not (form := self.response_format) or form.type == "text":
            return None
        if form.json_schema:
            return form.json_schema.schema_
        if form.type == "json_schema" and form.schema_ is None:
            raise InvalidRequest("response_format.json_schema: Field required.", "response_format.json_schema")
        return form.schema_ or {"type": "object"}

    def _thinking(self, template_switch: object) -> Thinking:
        """Of several spellings, the first that is given counts."""
        reasoning, thinking = self.reasoning or ChatReasoning(), self.thinking
        if (effort := self.reasoning_effort or reasoning.effort) == "none":
            return Thinking(enabled=False)
        switches = (template_switch, self.enable_thinking, reasoning.enabled, thinking and thinking.type != "disabled")
        budgets = (self.thinking_budget, reasoning.max_tokens, thinking and thinking.budget_tokens)
        enabled = next((each for each in switches if isinstance(each, bool)), None)
        return Thinking(enabled, effort, next((each for each in budgets if isinstance(each, int)), None))


def _messages(messages: list[ChatMessage]) -> tuple[Message, ...]:
    transcript = Transcript()
    for number, message in enumerate(messages):
        field = f"messages[{number}].content"
        if message.content is None and message.role not in ("assistant", "tool"):
            raise InvalidRequest(f"{field}: a {message.role} message needs content.", field)
        for name, advice in _UNSUPPORTED.items():
            message.refuse(name, advice, within=f"messages[{number}].")
        pieces = pieces_of(message.content, field)
        pieces += [Attachment("image", f"messages[{number}].images")] * len(message.images or ())
        if message.role == "assistant":
            calls = (
                call.read(f"messages[{number}].tool_calls[{at}]") for at, call in enumerate(message.tool_calls or ())
            )
            transcript.reply(
                pieces, message.reasoning_content or message.reasoning or thoughts_of(message.content), calls
            )
        else:
            transcript.add(message.role, pieces, message.tool_call_id or "")
    return transcript.messages()

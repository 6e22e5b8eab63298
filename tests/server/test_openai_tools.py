"""`allowed_tools` in both of OpenAI's protocols, and custom tools in Chat Completions."""

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion

from support.protocols import CHAT, RESPONSES, function

READ = function("read", path="string")
TOOLS = [READ, function("judge", sure="boolean"), function("wait")]
GRAMMAR = {"syntax": "lark", "definition": "start: /.+/"}
PATCH = {"name": "files__patch", "description": "Patches.", "format": {"type": "grammar", "grammar": GRAMMAR}}
WRITTEN = '*** Begin\n+say("é\\😀")\n*** End'

OPENAI = pytest.mark.parametrize("protocol", [CHAT, RESPONSES], ids=["Chat", "Responses"])


def allowing(protocol, mode, *names):
    if protocol is CHAT:
        tools = [{"type": "function", "function": {"name": name}} for name in names]
        return {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}}
    tools = [{"type": "function", "name": name} for name in names]
    return {"tool_choice": {"type": "allowed_tools", "mode": mode, "tools": tools}}


@OPENAI
def test_an_allowed_tool_is_called_and_the_prompt_is_the_same(served, protocol, stream, submitted):
    body = protocol.body("caller", tools=TOOLS)
    free = protocol.ask(served, body)
    assert protocol.ask(served, body | allowing(protocol, "auto", "read"), stream) == free and free.calls
    assert submitted[0].prompt.tokens == submitted[1].prompt.tokens


@OPENAI
@pytest.mark.parametrize("names", [["wait"], []])
def test_a_tool_that_is_not_allowed_is_not_called(served, protocol, stream, names):
    body = protocol.body("caller", tools=TOOLS, max_tokens=80) | {"temperature": 0}
    said = protocol.ask(served, body | allowing(protocol, "auto", *names), stream)
    assert said.text.startswith("Looking.") and "read" not in dict(said.calls)


@OPENAI
def test_only_the_mode_required_forces_a_call(served, protocol, stream):
    body = protocol.body("plain", tools=TOOLS) | {"parallel_tool_calls": False, "temperature": 0}
    assert protocol.ask(served, body | allowing(protocol, "auto", "judge"), stream).text == "Hello there."
    said = protocol.ask(served, body | allowing(protocol, "required", "judge"), stream)
    assert (said.text, said.calls[0][0], said.end) == ("", "judge", "tool_calls")


@OPENAI
@pytest.mark.parametrize(
    ("mode", "names", "cause"),
    [("auto", ["burn"], "'burn'.*judge, read"), ("required", [], "Allow one"), ("always", ["read"], "mode: .*'auto'")],
)
def test_a_list_that_cannot_be_honoured_is_refused(served, protocol, mode, names, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        protocol.ask(served, protocol.body("plain", tools=TOOLS) | allowing(protocol, mode, *names))


@pytest.mark.parametrize(
    "mention", [{"type": "namespace", "name": "files"}, {"type": "custom", "name": "patch", "namespace": "files"}]
)
def test_responses_allows_by_namespace_and_ignores_hosted_tools(served, mention):
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [mention, {"type": "web_search"}]}
    reply = RESPONSES.ask(served, RESPONSES.body("patcher") | {"tools": tools, "tool_choice": choice}).raw
    assert (reply.output[-1].input, reply.tool_choice.to_dict()) == (WRITTEN, choice)


def custom_reply(served, stream, model, tool, **more):
    """The SDK's type for a chunk has no custom call, though its helper joins the pieces of one."""
    body = CHAT.body(model) | {"tools": [{"type": "custom", "custom": tool}]} | more
    if not stream:
        return ChatCompletion.model_validate(served.openai.chat.completions.create(**body).to_dict()).choices[0]
    state = ChatCompletionStreamState()
    for chunk in served.openai.chat.completions.create(**body, stream=True):
        state.handle_chunk(chunk)
    return ChatCompletion.model_validate(state.current_completion_snapshot.to_dict(warnings=False)).choices[0]


@pytest.mark.parametrize(
    "choice", ["auto", {"type": "custom", "custom": {"name": "files__patch"}}], ids=["auto", "named"]
)
def test_a_custom_tool_gets_its_raw_input(served, stream, choice):
    said = custom_reply(served, stream, "patcher", PATCH, tool_choice=choice)
    (call,) = said.message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "files__patch", WRITTEN)
    assert said.finish_reason == "tool_calls"


def test_an_input_that_the_model_gave_another_name_is_kept(served, stream):
    calls = custom_reply(served, stream, "twice", {"name": "read"}).message.tool_calls
    assert [call.custom.input for call in calls] == ["a", "b"]


def test_a_custom_tools_loop_is_the_same_tokens_as_in_responses(served, prompt_of):
    message = custom_reply(served, False, "patcher", PATCH).message
    body = CHAT.body("patcher") | {"tools": [{"type": "custom", "custom": PATCH}]}
    body["messages"] += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Applied."}]
    ours = prompt_of(CHAT, body | {"max_tokens": 1})
    body = RESPONSES.body("patcher") | {
        "tools": [{"type": "custom", **PATCH, "format": {"type": "grammar", **GRAMMAR}}]
    }
    body = RESPONSES.answer(body, RESPONSES.ask(served, body), "Applied.")
    assert ours.tokens == prompt_of(RESPONSES, body).tokens
    assert all(words in ours.text for words in (WRITTEN, "Patches.", "start: /.+/", "Applied."))

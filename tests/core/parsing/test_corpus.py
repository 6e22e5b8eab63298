"""Real templates, and replies rendered through them. The corpus is not in the repository, so these tests may skip."""

import json
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from omlx.core.types.conversation import Conversation, Message, Prompt, Thinking, Tool, ToolCall
from support.chat import chat_model, collected, play, spelled, tool

DATA = Path(__file__).parents[4] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.exists(), reason="the corpus of templates is absent")
NAMES = sorted(path.stem for path in DATA.glob("templates/*.jinja"))


@cache
def records():
    return [json.loads(line) for line in (DATA / "toolcalls.jsonl").read_text().splitlines()]


def model(name):
    source = (DATA / "templates" / f"{name}.jinja").read_text()
    return chat_model(source, tuple(sorted({*re.findall(r"<[|｜][^<>\s]+[|｜]>|</?think>|\[/?[A-Z_]{4,}\]", source)})))


def expected(record):
    wanted = record["expected"]
    if record["case"] == "text_before_call" and record["template"].startswith("vllm-llama4"):
        # These calls have no markers, so beside prose they cannot be told from an example.
        return "", record["output"].strip(), []
    return wanted["reasoning"], wanted["content"], [(call["name"], call["arguments"]) for call in wanted["tool_calls"]]


@pytest.mark.parametrize("name", NAMES)
def test_every_record_is_read(name):
    chat = model(name)
    for record in (record for record in records() if record["template"] == f"{name}.jinja"):
        conversation = Conversation((), tuple(Tool(**each["function"]) for each in record["tools"]))
        for tokens in (spelled(record["output"]), chat.encode(record["output"])):
            reply = chat.output_parser(conversation, Prompt([], text=record["prompt_tail"]))
            reasoning, text, calls = collected(play(reply, tokens))
            assert (reasoning, text.strip(), calls) == expected(record), record["case"]


@pytest.mark.parametrize("name", NAMES)
def test_an_agents_history_is_rendered_whole_and_its_checkpoints_hold(name):
    chat = model(name)
    calls = (ToolCall("x", "read", '{"path": "Five"}'), ToolCall("y", "read", '{"path": "Six"}'))
    messages = (
        Message("developer", "One"),
        Message("developer", "Two"),
        Message("user", "Three"),
        Message("system", "Four"),
        Message("assistant", "", "Hmm", calls),
        Message("tool", "Seven", tool_call_id="x"),
        Message("tool", "Eight", tool_call_id="y"),
        Message("system", "Nine"),
        Message("assistant", "Ten", "Hmm"),
        Message("user", "Eleven"),
    )
    conversation = Conversation(messages, (tool("read", path="string"),))

    def prompt(*messages, checkpoints=False):
        return chat.prompt(replace(conversation, messages=messages), checkpoints)

    text = prompt(*messages).text
    assert all(word in text for word in ("One", "Two", "Five", "Six", "Runs read."))
    assert re.search(".*".join(("Three", "Four", "Seven", "Eight", "Nine", "Ten", "Eleven")), text, re.DOTALL)
    assert "Five" in chat.prompt(replace(conversation, tools=()), checkpoints=False).text
    for size in (3, 7, 10):
        *history, last = messages[:size]
        first = prompt(*history, last, checkpoints=True)
        for end, sibling in (
            (first.system_end, prompt(*messages[:2], Message("user", "\nOther"))),
            (first.last_message, prompt(*history, replace(last, content="\nOther"))),
            (first.history_end, prompt(*history, last, Message("assistant", "Yes", "Hmm"), Message("user", "Next"))),
            (first.step_end, prompt(*history, last, *messages[4:7])),
        ):
            assert first.tokens[:end] == sibling.tokens[:end]
        assert first.step_end > 0


# This one's template forgets the closing marker after a lone call.
@pytest.mark.parametrize("name", [name for name in NAMES if name != "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"])
def test_a_required_call_is_allowed_as_the_template_writes_it(name):
    for record in records():
        if (record["template"], record["case"]) == (f"{name}.jinja", "numbers_booleans"):
            tools = tuple(Tool(**each["function"], strict=True) for each in record["tools"])
            reply = model(name).output_parser(
                Conversation((), tools, "required"), Prompt([], text=record["prompt_tail"])
            )
            assert collected(play(reply, model(name).encode(record["output"]))) == expected(record)


@pytest.mark.parametrize("name", NAMES)
def test_any_setting_of_thinking_is_taken(name):
    chat = model(name)
    for thinking in (Thinking(True), Thinking(effort="high"), Thinking(effort="minimal"), Thinking(False)):
        conversation = Conversation((Message("user", "Hello"),), thinking=thinking)
        prompt = chat.prompt(conversation, checkpoints=False)
        assert "Hello" in prompt.text
    assert collected(play(chat.output_parser(conversation, prompt), spelled("Hi"))) == ("", "Hi", [])


def test_mirothinker_is_read_in_the_format_that_its_template_teaches():
    chat, conversation = model("MiroThinker"), Conversation((Message("user", "Hi"),), (tool("read", path="string"),))
    call = '<server_name>generic-extras</server_name>\n<tool_name>read</tool_name>\n<arguments>\n{"path": "a"}\n'
    text = f"Looking.\n<use_mcp_tool>\n{call}</arguments>\n</use_mcp_tool>"
    reply = chat.output_parser(conversation, chat.prompt(conversation))
    assert collected(play(reply, spelled(text))) == ("", "Looking.", [("read", {"path": "a"})])

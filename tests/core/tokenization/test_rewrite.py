"""--volatile and --max-tool-result-tokens."""

import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from omlx.core.config.settings import raw_settings, resolve
from omlx.core.errors import OmlxError
from omlx.core.tokenization.rewrite import Rewriter
from omlx.core.types.conversation import Conversation, Message, ToolCall
from support import templates
from support.chat import chat_model, tool
from support.engine import words
from support.models import CHATML, random_model
from support.server import serving

CLOCK = r"^Time: \d{1,2}:\d\d$"
CALL = {"id": "a", "type": "function", "function": {"name": "read", "arguments": "{}"}}
MARKER = re.compile(r"\n\[\.\.\. ([\d,]+) characters of this tool result were left out \.\.\.\]\n")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("rewrite") / "hybrid", "hybrid", template=templates.QWEN_XML)


def ask(served, time, *messages):
    system = {"role": "system", "content": f"Time: {time}\n{words(500)}"}
    tools = [{"type": "function", "function": {"name": "read"}}]
    reply = served.openai.chat.completions.create(
        model="hybrid", messages=[system, *messages], tools=tools, max_tokens=1
    )
    return reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens


def user(text):
    return {"role": "user", "content": text}


def step(result):
    call = {"role": "assistant", "reasoning_content": "Look first.", "tool_calls": [CALL]}
    return [call, {"role": "tool", "tool_call_id": "a", "content": result}]


def test_a_clock_costs_everything_after_it_unless_it_is_named(hybrid):
    with serving(hybrid) as served:
        total, _ = ask(served, "10:01", user("Why?"))
        assert ask(served, "10:02", user("Why?"))[1] < total - 500


def test_each_turn_extends_all_that_came_before_the_moved_line(hybrid):
    ending = len("\n\n<system>\nTime: 10:01\n</system>\n</tool_response>__\n_assistant\n<think>\n")
    asked = [user(words(300, 1))]
    looped = [*asked, *step(words(300, 2))]
    turns = [asked, looped, [*looped, *step(words(300, 3))]]
    with serving(hybrid, volatile=(CLOCK,)) as served:
        previous, _ = ask(served, "10:00", *asked)
        for minute, messages in enumerate(turns, start=1):
            total, cached = ask(served, f"10:0{minute}", *messages)
            assert previous - ending - 8 <= cached < total
            previous = total
        # A new question makes the template strip the loop's reasoning, so only the first question is shared.
        _, cached = ask(served, "10:09", *turns[-1], {"role": "assistant", "content": "So."}, user("And?"))
        assert cached >= 500 + 300 - 8


def test_moved_lines_end_the_prompt_and_a_tool_loop_keeps_its_reasoning():
    messages = (
        Message("system", "Be brief.\nTime: 9:30\r\nBe kind."),
        Message("developer", "Load: 3"),
        Message("user", "Time: 1:00"),
        Message("assistant", reasoning="Look first.", tool_calls=(ToolCall("a", "read", "{}"),)),
        Message("tool", "Found.", tool_call_id="a"),
    )
    chat = chat_model(templates.QWEN_XML, templates.QWEN_MARKERS)
    text = Rewriter([CLOCK, "^Load"], None).prompt(chat, Conversation(messages, (tool("read"),))).text
    assert "Be brief.\nBe kind.<|im_end|>\n<|im_start|>user\nTime: 1:00<|im_end|>" in text
    assert "<think>\nLook first.\n</think>" in text
    assert "Found.\n\n<system>\nTime: 9:30\r\nLoad: 3\n</system>\n</tool_response>" in text


def test_the_model_is_never_made_to_say_a_moved_line():
    messages = (Message("system", "Time: 9:30\nHello."), Message("user", "Why?"), Message("assistant", "So."))
    text = Rewriter([CLOCK], None).prompt(chat_model(CHATML), Conversation(messages)).text
    assert "Why?\n\n<system>\nTime: 9:30\n</system><|im_end|>\n<|im_start|>assistant\nSo.<|im_end|>" in text


def test_a_conversation_that_needs_no_change_gets_none():
    conversation = Conversation((Message("system", "Be brief."), Message("user", words(900)), Message("tool", "x")))
    chat = chat_model(templates.HERMES)
    assert Rewriter([CLOCK], 100).prompt(chat, conversation) == chat.prompt(conversation)


def test_patterns_in_a_variable_are_one_to_a_line_and_kept_whole(monkeypatch):
    monkeypatch.setenv("OMLX_VOLATILE", f"{CLOCK}\n id ")
    assert resolve(raw_settings({})).volatile == (CLOCK, " id ")


@pytest.mark.parametrize(("pattern", "why"), [("Time (", "not a regular expression"), ("a|", "matches even an empty")])
def test_a_bad_pattern_is_named(pattern, why):
    with pytest.raises(OmlxError, match=f"--volatile: {re.escape(repr(pattern))} .*{why}"):
        resolve(raw_settings({"volatile": (pattern,)}))


def trimmed(text, limit):
    conversation = Conversation((Message("user", "Go."), Message("tool", text)))
    prompt = Rewriter([], limit).prompt(chat_model(templates.HERMES), conversation)
    return prompt.text.partition("<tool_response>\n")[2].rpartition("\n</tool_response>")[0]


@settings(derandomize=True, max_examples=60, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.text("a é語🙂\n", min_size=60, max_size=400), st.integers(100, 200))
def test_trimming_keeps_a_head_and_a_tail_within_the_limit_and_counts_the_rest(text, limit):
    result = trimmed(text, limit)
    if len(text.encode()) <= limit:
        assert result == text
        return
    head, count, tail = MARKER.split(result)
    assert len(result.encode()) <= limit
    assert head and text.startswith(head) and tail and text.endswith(tail)
    assert len(head) + int(count) + len(tail) == len(text)


def test_trimming_prefers_whole_lines():
    lines = [f"line {number}" for number in range(1000)]
    head, _, tail = MARKER.split(trimmed("\n".join(lines), 150))
    assert (head.split("\n"), tail.split("\n")) == (lines[:6], lines[-5:])


def test_a_result_is_measured_once():
    class Counting:
        num_encoded = 0
        prompt = staticmethod(chat_model(templates.HERMES).prompt)

        def encode(self, text):
            self.num_encoded += 1
            return list(text)

    chat, rewriter = Counting(), Rewriter([], 100)
    conversation = Conversation((Message("user", "Go."), Message("tool", words(5000)), Message("tool", "Short.")))
    first, spent = rewriter.prompt(chat, conversation), chat.num_encoded
    assert rewriter.prompt(chat, conversation) == first
    assert chat.num_encoded == spent > 0


def test_a_result_beyond_the_window_is_served_and_stays_cached_across_a_restart(hybrid):
    history = [user("Why?"), *step(words(100_000))]
    with serving(hybrid, max_tool_result_tokens=200) as served:
        total, _ = ask(served, "10:00", *history)
        assert total < 1200
    with serving(hybrid, max_tool_result_tokens=200) as served:
        assert ask(served, "10:00", *history, *step("More."))[1] >= total - len("__\n_assistant\n<think>\n")

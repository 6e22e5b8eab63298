"""No input gives a 500: good requests, each damaged in a few places, are sent to every route."""

import copy
import json
import os

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from omlx.server.app import ROUTES
from support.protocols import CHAT, MESSAGES, RESPONSES, function

READ = function("read", path="string")
SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"anyOf": [{"type": "null"}]}}}
SAMPLING = {
    "temperature": 1,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "seed": 1,
    "logit_bias": {"5": 1},
    "stream": False,
}
CALL = {"id": "c", "function": {"name": "read", "arguments": '{"path": "a"}'}}

TALK = CHAT.body("thinker", [CHAT.text("Hi")], [READ], force="read", max_tokens=2, effort="low") | SAMPLING
TALK |= {"stop": ["x"], "n": 1, "logprobs": True, "top_logprobs": 1, "chat_template_kwargs": {"a": 1}}
TALK["messages"] += [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "c", "content": "x"}]
CUSTOM = {"type": "custom", "custom": {"name": "c", "format": {"type": "grammar", "grammar": {"definition": "x"}}}}
TALK["tools"] += [CUSTOM]
TALK["messages"][1]["tool_calls"] += [{"id": "d", "type": "custom", "custom": {"name": "c", "input": "x"}}]
ALLOWING = TALK | {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CUSTOM]}}}

RESPONSE = RESPONSES.body("thinker", [RESPONSES.text("Hi")], [READ], SCHEMA, max_tokens=2) | SAMPLING
RESPONSE["tools"] += [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c", "format": {}}]}]
RESPONSE["tool_choice"] = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "n"}]}
RESPONSE["input"] += [
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "x"}], "encrypted_content": "omlx1.eA=="},
    {"type": "function_call", "call_id": "c", **CALL["function"]},
    {"type": "function_call_output", "call_id": "c", "output": "x"},
    {"type": "additional_tools", "tools": [{"type": "function", **function("late"), "strict": True}]},
]

MESSAGE = MESSAGES.body("thinker", [MESSAGES.text("Hi")], [READ], SCHEMA, max_tokens=2)
MESSAGE |= {"system": "x", "thinking": {"type": "enabled", "budget_tokens": 1}, "stop_sequences": ["x"], "top_k": 1}
USE = {"type": "tool_use", "id": "c", "name": "read", "input": {"path": "a"}}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "read"}]}
MESSAGE["messages"] += [
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "omlx1.eA=="}, USE]},
    {"role": "user", "content": [RESULT]},
]

GOOD = {
    CHAT.path: ALLOWING,
    RESPONSES.path: RESPONSE,
    MESSAGES.path: MESSAGE,
    "/v1/messages/count_tokens": MESSAGE,
    "/v1/completions": {"model": "plain", "prompt": [[5, 6]], "max_tokens": 2, "logprobs": 1, "stop": "x", **SAMPLING},
    "/tokenize": TALK,
    "/detokenize": {"model": "plain", "tokens": [5, 200]},
}
OTHER = {"model": "plain", "system": "x", "id": "x", "pid": 1, "input": ["x"], "query": "x", "documents": ["x"]}

WORDS = ["", "\0", "\ud83d", "<|im_end|>", "{{ 1 }}", "../x", "x" * 5000, "omlx1.é", '{"a":', "#", "messages", "tools"]
WORDS += ["type", "$ref", "text", "image", "system", "tool", "assistant", "object", "array", "item_reference", "self"]
NUMBERS = [0, -1, 1, 2**31, 2**63, 2**64 - 1, 10**30, 0.5, 1e-320, 1e308, float("nan")]
VALUES = st.recursive(
    st.sampled_from([None, True, *WORDS, *NUMBERS]) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2),
    max_leaves=3,
)
FUZZ = settings(
    derandomize=True, database=None, deadline=None, phases=[Phase.generate], suppress_health_check=HealthCheck
)
EFFORT = int(os.environ.get("TEST_FUZZ_EFFORT", 1))


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


@st.composite
def damaged(draw, good):
    body = copy.deepcopy(good)
    for _ in range(draw(st.integers(1, 2))):
        spots = list(places(body))
        node, key = spots[draw(st.integers(0, len(spots) - 1))]
        # A grammar could keep a puppet talking to the end of its window.
        if not str(key).startswith("max_"):
            node[key] = draw(VALUES)
    return body


@pytest.mark.parametrize("path", [route.path for route in ROUTES if "POST" in route.methods])
def test_a_damaged_request(http, path):
    @settings(FUZZ, max_examples=(30 if path in GOOD else 4) * EFFORT)
    @given(damaged(GOOD.get(path, OTHER)))
    def check(body):
        reply = http.post(path, content=json.dumps(body))
        assert reply.status_code < 500, reply.text

    assert path not in GOOD or http.post(path, json=GOOD[path]).status_code == 200
    check()
    for raw in (b"[]", b"{", b"\xff\xfe", b'{"model": 1e999}', b"1" * 5000):
        assert http.post(path, content=raw).status_code < 500


@pytest.mark.parametrize("name", ["%00", "%ff", "~nobody", "%2e%2e%2fx", "x" * 5000], ids=lambda name: name[:9])
def test_a_strange_name_in_a_path(http, name):
    assert {http.get(f"/v1/{kind}/{name}").status_code for kind in ("models", "responses")} == {404}


def test_half_a_surrogate_pair_is_replaced(http, protocol, submitted):
    assert http.post(protocol.path, content=json.dumps(protocol.body("plain", "cut \ud83d"))).status_code == 200
    assert "cut \ufffd" in submitted[0].prompt.text

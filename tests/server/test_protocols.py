"""The behaviour that Chat Completions, Responses and Messages share."""

import json
import socket
import threading
from urllib.parse import urlsplit

import anthropic
import jsonschema
import openai
import pytest

from omlx.server import streaming
from support.protocols import CHAT, MESSAGES, PROTOCOLS, RESPONSES, Said, function
from support.server import eventually

READ = function("read", path="string")
CALLED = Said("I need it.", "Looking.", [("read", {"path": "a.py"})], "tool_calls")
BAD_REQUEST = (openai.BadRequestError, anthropic.BadRequestError)
VERDICT = {
    "type": "object",
    "properties": {"sure": {"type": "boolean"}, "colour": {"enum": ["red", "blue"]}},
    "required": ["sure", "colour"],
    "additionalProperties": False,
}


def test_reasoning_is_split_from_the_answer(served, protocol, stream):
    assert protocol.ask(served, protocol.body("thinker"), stream) == Said("Let me see.", "It is 4 ✓. END of it.")


def test_reasoning_that_is_cut_short_is_no_answer(served, protocol, stream):
    assert protocol.ask(served, protocol.body("thinker", max_tokens=2), stream) == Said("Let me", end="length")


def test_thinking_can_be_switched_off(protocol, prompt_of):
    assert prompt_of(protocol, protocol.body("thinker")).text.endswith("<think>\n")
    assert prompt_of(protocol, protocol.body("thinker", effort="none")).text.endswith("</think>\n\n")


def test_reasoning_text_and_a_call(served, protocol, stream):
    assert protocol.ask(served, protocol.body("caller", tools=[READ]), stream) == CALLED


def test_parallel_calls_and_their_refusal(served, protocol, stream):
    body = protocol.body("twice", tools=[READ])
    assert protocol.ask(served, body, stream).calls == [("read", {"path": "a"}), ("read", {"path": "b"})]
    single = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    body |= single if protocol is MESSAGES else {"parallel_tool_calls": False}
    assert protocol.ask(served, body, stream).calls == [("read", {"path": "a"})]


def test_a_malformed_call_is_text_and_no_reason_to_run_a_tool(served, protocol, stream):
    said = protocol.ask(served, protocol.body("fumbler", tools=[READ]), stream)
    assert said.end == "stop" and said.text.endswith('"a", ] oh dear, I lost my way')
    if protocol is RESPONSES:
        assert said.raw.output[0].status == "incomplete"
    elif not stream:
        assert said.calls == []


def test_a_call_that_is_cut_short_is_not_completed(served, protocol):
    said = protocol.ask(served, protocol.body("twice", tools=[READ], max_tokens=17))
    assert said.end == "length"
    assert said.calls == [] if protocol is MESSAGES else said.calls[0][1].startswith('{"pa')


def test_a_tool_loop_is_the_same_tokens_in_every_protocol(served, submitted, prompt_of):
    prompts = []
    for protocol in PROTOCOLS:
        body = protocol.body("caller", tools=[READ])
        said, first = protocol.ask(served, body, stream=True), submitted[-1].prompt
        prompts.append(prompt_of(protocol, protocol.answer(body, said, "x = 1")))
        assert prompts[-1].tokens[: len(first.tokens)] == first.tokens
    assert all(word in prompts[0].text for word in ("I need it.", "Looking.", "a.py", "x = 1"))
    assert prompts[0].tokens == prompts[1].tokens == prompts[2].tokens


def test_a_string_and_a_list_of_one_are_the_same_tokens(protocol, prompt_of):
    listed = prompt_of(protocol, protocol.body("plain", [protocol.text("Why?")]))
    assert listed.tokens == prompt_of(protocol, protocol.body("plain", "Why?")).tokens


def test_a_schema_is_enforced(served, protocol, stream):
    said = protocol.ask(served, protocol.body("babbler", schema=VERDICT), stream)
    jsonschema.validate(json.loads(said.text), VERDICT)


def test_a_named_tool_is_called(served, protocol, stream):
    tools = [READ, {"name": "judge", "description": "", "parameters": VERDICT}]
    said = protocol.ask(served, protocol.body("babbler", tools=tools, force="judge"), stream)
    assert said.calls[0][0] == "judge"
    jsonschema.validate(said.calls[0][1], VERDICT)


def test_a_schema_that_cannot_be_enforced_is_refused_before_any_header(served, protocol):
    with pytest.raises(BAD_REQUEST, match="uniqueItems"):
        protocol.ask(served, protocol.body("babbler", schema={"type": "array", "uniqueItems": True}), stream=True)


def test_an_image_in_the_question_is_refused(served, protocol):
    with pytest.raises(BAD_REQUEST, match=r"\[0\]\.content\[1\]: omlx does not understand image"):
        protocol.ask(served, protocol.body("plain", [protocol.text("This?"), protocol.image("data:,")]))


def test_an_image_in_a_result_or_in_history_is_a_note_and_is_not_fetched(served, protocol, prompt_of):
    with socket.create_server(("127.0.0.1", 0)) as gallery:
        image = protocol.image(f"http://127.0.0.1:{gallery.getsockname()[1]}/cat.png")
        said = protocol.ask(served, protocol.body("caller", tools=[READ]))
        body = protocol.answer(protocol.body("caller", [protocol.text("This?"), image], [READ]), said, [image])
        assert prompt_of(protocol, body).text.count("[image omitted") == 2
        gallery.setblocking(False)
        with pytest.raises(BlockingIOError):
            gallery.accept()


def test_an_overflow_is_refused_in_the_vendors_words_before_any_header(served, http, protocol, stream):
    frame = len(http.post("/tokenize", json=CHAT.body("narrow", "x")).json()["tokens"]) - 1
    reply = http.post(protocol.path, json=protocol.body("narrow", "x" * (256 - frame)) | {"stream": stream})
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error")
    if protocol is MESSAGES:
        assert error["message"].startswith("prompt is too long: 256 tokens > 255 maximum")
    else:
        assert error["code"] == "context_length_exceeded" and "maximum context length is 256" in error["message"]
    said = protocol.ask(served, protocol.body("narrow", "x" * (255 - frame), max_tokens=32000), stream)
    assert (len(said.text), said.end) == (1, "length")


@pytest.mark.parametrize("name", ["claude-haiku-4-5", "gpt-5.5", "default"])
def test_a_vendors_name_is_the_default_model(served, protocol, name):
    loaded = {model["name"] for model in served.status()["models"]}
    assert protocol.ask(served, protocol.body(name)).raw.model == "plain"
    assert {model["name"] for model in served.status()["models"]} == loaded


def test_an_unknown_name_is_a_404_that_lists_the_models(served, protocol, stream):
    with pytest.raises((openai.NotFoundError, anthropic.NotFoundError), match="thinker"):
        protocol.ask(served, protocol.body("nonesuch"), stream)


def test_unknown_fields_are_ignored(http, protocol):
    hints = {"safeguards": {}, "context_management": {"edits": []}, "prompt_cache_key": "k", "client_metadata": {}}
    assert http.post(protocol.path + "?beta=true", json=protocol.body("plain") | hints).status_code == 200


def test_heartbeats_come_before_the_first_token_and_change_no_reply(served, protocol, stalled, monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.001)
    body = protocol.body("caller", tools=[READ]) | ({"thinking": {"type": "adaptive"}} if protocol is MESSAGES else {})
    with stalled("caller") as release:
        said = protocol.ask(served, body, stream=True, watch=lambda events: len(events) == 6 and release.set())
    assert said == CALLED
    for beat in said.events[3:6]:
        if protocol is CHAT:
            assert beat.choices[0].delta.to_dict() == {}
        elif protocol is RESPONSES:
            assert beat.type == "response.in_progress"
        else:
            assert beat.delta.to_dict() == {"type": "thinking_delta", "thinking": ""}


def test_heartbeats_leave_no_trace_in_a_plain_reply(served, stalled, submitted, monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0)
    with stalled("plain") as release:
        threading.Thread(target=lambda: eventually(lambda: submitted) and release.set()).start()
        said = MESSAGES.ask(served, MESSAGES.body("plain") | {"thinking": {"type": "adaptive"}})
    assert [block.type for block in said.raw.content] == ["text"]


def test_a_disconnect_cancels_the_work(served, protocol, stream, submitted):
    body = json.dumps(protocol.body("babbler", max_tokens=30000) | {"stream": stream})
    with socket.create_connection(("127.0.0.1", urlsplit(served.url).port)) as client:
        head = f"POST {protocol.path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        eventually(lambda: submitted and submitted[0].num_output)
    eventually(lambda: submitted[0].outcome)
    assert submitted[0].outcome == "cancelled"


def test_a_failure_after_the_headers_ends_the_stream_with_an_error(served, http, protocol, submitted):
    body = protocol.body("babbler", max_tokens=30000) | {"stream": True}
    with http.stream("POST", protocol.path, json=body) as reply:
        served.server.service.engine.abort(eventually(lambda: submitted)[0].id)
        last = json.loads([line for line in reply.iter_lines() if line][-1].removeprefix("data: "))
    assert last.get("type") == {CHAT: None, RESPONSES: "response.failed", MESSAGES: "error"}[protocol]
    assert "cancelled on the server" in last.get("response", last)["error"]["message"]

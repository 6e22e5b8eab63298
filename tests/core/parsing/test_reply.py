import itertools
import json
import random
from dataclasses import replace
from functools import reduce

import jsonschema
import numpy as np
import pytest

from omlx.core.errors import InvalidRequest
from omlx.core.parsing.scanner import merge_deltas
from omlx.core.parsing.tool_formats import FORMATS, REASONING_FORMATS
from omlx.core.types.conversation import Conversation, Message, Thinking, Tool
from omlx.core.types.events import CallArguments, CallStart, Reasoning, Text
from omlx.server.streaming import Block
from support.chat import chat_model, collected, play, spelled, tool
from support.models import CHATML, END
from support.templates import HARMONY, HARMONY_MARKERS, HERMES, HERMES_MARKERS, QWEN_MARKERS, QWEN_XML

READ = tool("read", path="string")
CALL = FORMATS["hermes"].write([("read", {"path": "a"})])
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
MODELS = {
    "hermes": (HERMES, HERMES_MARKERS),
    "qwen": (QWEN_XML, QWEN_MARKERS),
    "harmony": (HARMONY, HARMONY_MARKERS),
}


def reply_to(chat=None, stop=(), **options):
    chat = chat or chat_model(*MODELS["hermes"])
    conversation = Conversation((Message("user", "Hello"),), **options)
    return chat.output_parser(conversation, chat.prompt(conversation), stop)


def feed(reply, text):
    return merge_deltas([delta for token in spelled(text) for delta in reply.feed(token)])


def refuses(reply, text):
    try:
        play(reply, spelled(text))
    except AssertionError:
        return True
    return False


def sample_randomly(reply, rng, eager):
    """Sample allowed tokens at random, preferring the `eager` ones so that the reply finishes."""
    deltas = []
    for _ in range(3000):
        allowed = np.flatnonzero(reply.token_mask()).tolist()
        liked = [token for token in allowed if token in eager]
        deltas += reply.feed(rng.choice(liked if liked and rng.random() < 0.6 else allowed))
        if reply.finish_reason:
            return merge_deltas(deltas)
    raise AssertionError("The grammar never let the reply end.")


def test_a_character_split_over_tokens_comes_out_whole():
    reply = reply_to()
    assert [reply.feed(token) for token in spelled("😀")] == [[], [], [], [Text("😀")]]
    assert (reply.feed(spelled("😀")[0]), reply.truncate()) == ([], [])


@pytest.mark.parametrize(
    ("text", "answer", "stop"),
    [("aENDb", "a", "END"), ("aEN", "aEN", None), ("aEENDb", "aE", "END"), ("x\n\ny", "x", "\n\n"), ("END", "", "END")],
)
def test_stop_strings_end_the_answer_and_never_leak(text, answer, stop):
    for conversation in ({}, {"tools": (READ,)}):
        reply = reply_to(stop=["END", "\n\n", ""], **conversation)
        assert collected(play(reply, spelled(text))) == ("", answer, [])
        assert (reply.finish_reason, reply.stop_string) == ("stop", stop)


def test_stop_strings_are_not_sought_in_reasoning_or_calls():
    reply = reply_to(stop=["a", "ok!"], tools=(READ,))
    assert collected(play(reply, spelled(f"<think>a</think>ok{CALL}"))) == ("a", "ok", [("read", {"path": "a"})])
    assert reply.finish_reason == "tool_calls"


def test_a_raw_completion_is_only_text():
    chat = chat_model(None)
    text = f" <think>a</think>{CALL}"
    assert play(chat.output_parser(None, None), spelled(text)) == [Text(text)]


def test_the_limit_flushes_what_was_held_and_completes_nothing():
    reply = reply_to(stop=["END"])
    assert (feed(reply, "aEN"), reply.truncate()) == ([Text("a")], [Text("EN")])
    reply = reply_to(tools=(READ,))
    assert merge_deltas(feed(reply, CALL[: CALL.index('a"}')]) + reply.truncate()) == [
        CallStart("read"),
        CallArguments('{"path": "'),
    ]
    assert (reply.finish_reason, reply.broken_call) == (None, True)


def test_a_call_that_the_model_left_unfinished_is_broken():
    reply, text = reply_to(tools=(READ,)), CALL[: CALL.index('"}')]
    assert play(reply, spelled(text))[-1] == Text(text)
    assert (reply.finish_reason, reply.broken_call) == ("stop", True)


def test_a_second_call_ends_a_reply_that_may_have_only_one():
    reply = reply_to(tools=(READ,), parallel_tool_calls=False)
    assert collected(play(reply, spelled(CALL + CALL))) == ("", "", [("read", {"path": "a"})])
    assert reply.finish_reason == "tool_calls"


def test_tool_choice_none_keeps_the_prompt_and_gives_no_call():
    chat = chat_model(*MODELS["hermes"])
    conversation = Conversation((Message("user", "Hello"),), (READ,))
    assert chat.prompt(conversation).tokens == chat.prompt(replace(conversation, tool_choice="none")).tokens
    reply = reply_to(tools=(READ,), tool_choice="none")
    assert np.flatnonzero(~reply.token_mask()).tolist() == chat.encode("<tool_call>")
    assert play(reply, spelled(CALL)) == [Text(CALL)]


def test_an_ordinary_reply_is_not_constrained():
    reply = reply_to(chat_model(*MODELS["qwen"]), tools=(READ,))
    assert (reply.constrained, reply.token_mask()) == (False, None)
    assert feed(reply, "Hmm") + reply.truncate() == [Reasoning("Hmm")]
    assert reply.num_reasoning_tokens == 3


@pytest.mark.parametrize("schema", [None, CITY])
@pytest.mark.parametrize(("name", "opening"), [("qwen", ""), ("harmony", "<|channel|>analysis<|message|>")])
def test_a_budget_closes_reasoning_between_characters(name, opening, schema):
    chat = chat_model(*MODELS[name])
    reply = reply_to(chat, thinking=Thinking(budget=3), schema=schema)
    deltas = []
    for token in chat.encode(opening) + spelled("abé"):
        assert reply.token_mask() is None or reply.token_mask()[token]
        deltas += reply.feed(token)
    while (mask := reply.token_mask()) is not None and mask.sum() == 1:
        deltas += reply.feed(int(mask.argmax()))
    answer = "<|channel|>final<|message|>" * bool(opening) + '{"city": "x"}'
    assert collected(merge_deltas(deltas + play(reply, spelled(answer)))) == ("abé", '{"city": "x"}', [])


@pytest.mark.parametrize("closing", ["</think>", "[BEGIN FINAL RESPONSE]"])
def test_a_budget_finishes_a_closing_marker_that_the_model_began(closing):
    reasoning_format = next(
        reasoning_format
        for reasoning_format in REASONING_FORMATS.values()
        if reasoning_format.closing == closing and not reasoning_format.answer
    )
    reply = reply_to(
        chat_model(f"{{# {closing} #}}{CHATML}{reasoning_format.opening}"), thinking=Thinking(budget=4), schema=CITY
    )
    assert collected(play(reply, spelled(f'ab{closing}{{"city": "x"}}'))) == ("ab", '{"city": "x"}', [])


def test_a_budget_constrains_only_the_tokens_near_it():
    reply, constrained = reply_to(chat_model(*MODELS["qwen"]), thinking=Thinking(budget=100)), []
    for token in spelled("x" * 100 + "\n</think>\n\n" + "y" * 50):
        constrained.append(reply.constrained)
        reply.feed(token)
    assert not any(constrained[:75]) and all(constrained[85:105]) and not any(constrained[-45:])


def test_effort_is_a_budget_where_the_template_has_no_word_for_it():
    reply = reply_to(chat_model(*MODELS["qwen"]), thinking=Thinking(effort="minimal"))
    feed(reply, "x" * 255)
    assert reply.token_mask() is None
    feed(reply, "x")
    assert reply.token_mask().sum() == 1
    assert not reply_to(chat_model(*MODELS["harmony"]), thinking=Thinking(effort="minimal")).constrained


@pytest.mark.parametrize("whole_markers", [True, False])
@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("hermes", ""),
        ("qwen", "Not {JSON}.\n</think>\n\n"),
        ("harmony", "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("harmony", "<|channel|>final<|message|>"),
    ],
)
def test_a_schema_holds_from_the_end_of_reasoning(name, before, whole_markers):
    chat = chat_model(*MODELS[name])
    answer = json.dumps({"city": f"<|end|></think>{CALL}"})
    tokens = (chat.encode if whole_markers else spelled)(before) + spelled(answer)
    assert collected(play(reply_to(chat, schema=CITY, tools=(READ,)), tokens))[1:] == (answer, [])
    for wrong in (
        "",
        "Paris",
        '{"city": 1}',
        '{"city": "a"} Done.',
        '{"city":' + " " * 60 + '"a"}',
        '{\n\n"city": "a"}',
    ):
        assert refuses(reply_to(chat, schema=CITY), before + wrong)


def test_a_token_may_straddle_the_end_of_reasoning():
    chat = chat_model(QWEN_XML, pieces=(b">{", b">No"))
    good, bad = (chat.vocab_size - 2, chat.vocab_size - 1)
    reply = reply_to(chat, schema=CITY)
    feed(reply, "Hmm</think")
    assert (reply.token_mask()[good], reply.token_mask()[bad]) == (True, False)


def test_a_constrained_answer_starts_with_its_json():
    assert play(reply_to(schema=CITY), spelled(' \n {"city": "a"}')) == [Text('{"city": "a"}')]


def test_a_schema_leaves_room_for_calls():
    assert collected(play(reply_to(schema=CITY, tools=(READ,)), spelled(CALL)))[2] == [("read", {"path": "a"})]


@pytest.mark.parametrize("whole_markers", [True, False])
@pytest.mark.parametrize(("name", "before"), [("hermes", ""), ("qwen", "Hmm</think>\n"), ("harmony", "")])
@pytest.mark.parametrize("choice", [{"tool_choice": "required"}, {"required_tool": "read"}, {}])
def test_constrained_calls_are_taken_in_either_spelling(name, before, choice, whole_markers):
    chat = chat_model(*MODELS[name])
    fmt, options = FORMATS[chat.tool_format], {"tools": (replace(READ, strict=True), tool("ls")), **choice}
    tokens = (chat.encode if whole_markers else spelled)(before + fmt.write([("read", {"path": "a"})]))
    assert collected(play(reply_to(chat, **options), tokens))[2] == [("read", {"path": "a"})]
    for wrong in (("burn", {}), ("read", {}), ("read", {"file": "a"})):
        assert refuses(reply_to(chat, **options), before + fmt.write([wrong]))
    assert refuses(reply_to(chat, **options), before + fmt.write([("ls", {})])) == ("required_tool" in choice)
    prose = "<|channel|>final<|message|>" * (name == "harmony") + "No {need}."
    assert refuses(reply_to(chat, **options), before + prose) == bool(choice)


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize("format", FORMATS)
def test_no_tool_but_an_allowed_one_is_called(format, mode):
    chat, fmt = chat_model(CHATML, (), format), FORMATS[format]
    options = {"tools": (READ, tool("ls")), "allowed_tools": ("read",), "tool_choice": mode}
    calls = [("read", {"path": "a"})] * 2
    assert collected(play(reply_to(chat, **options), spelled(fmt.write(calls))))[2] == calls
    assert refuses(reply_to(chat, **options), "No need.") == (mode == "required")
    for head in (fmt.head, *fmt.other_heads):
        text = replace(fmt, head=head.replace("$type", "json")).write([("ls", {})])
        if not refuses(reply_to(chat, **options), text):
            assert play(reply_to(chat, **options), spelled(text)) == [Text(text)]


@pytest.mark.parametrize("format", FORMATS)
def test_forced_calls_give_no_text_wherever_the_limit_cuts_them(format):
    chat, tokens = chat_model(CHATML, (), format), spelled(FORMATS[format].write([("read", {"path": "a"})] * 2))
    for length in (2, 8, len(tokens) // 2 + 4, len(tokens) - 2):
        reply = reply_to(chat, tools=(READ,), tool_choice="required")
        deltas = [delta for token in tokens[:length] for delta in reply.feed(token)] + reply.truncate()
        assert not [delta for delta in deltas if isinstance(delta, Text)]


def test_what_follows_an_answer_that_no_grammar_held_is_no_call():
    reply = reply_to(chat_model(*MODELS["harmony"]), tools=(replace(READ, strict=True),))
    text = "<|channel|>final<|message|>Hi<|end|><|start|>assistant" + FORMATS["harmony"].write([("read", {"n": 1})])
    assert (collected(play(reply, spelled(text)))[2], reply.finish_reason) == ([], "stop")


@pytest.mark.parametrize("format", FORMATS)
def test_whatever_a_grammar_allows_is_read_as_a_valid_call(format):
    parameters = {
        "type": "object",
        "properties": {
            "note": {"type": "string"},
            "mode": {"enum": ["a", "ab", 3]},
            "code": {"type": "string", "pattern": "^[a-c/]+$", "maxLength": 3},
            "on": {"type": ["boolean", "null"]},
            "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
        },
        "required": ["mode", "code"],
        "$defs": {"point": {"type": "integer", "minimum": 0, "maximum": 9}},
    }
    fmt = FORMATS[format]
    closer = fmt.codec.around("note", "string")[1].encode() or b'"}'
    chat, rng = chat_model(CHATML, (), format, (closer,)), random.Random(format)
    eager = {END, chat.vocab_size - 1, *spelled('"]})')}
    for _ in range(3):
        reply = reply_to(chat, tools=(Tool("set", "", parameters, strict=True), tool("ls")), required_tool="set")
        _, text, [(name, arguments)] = collected(sample_randomly(reply, rng, eager))
        assert (text, name, reply.finish_reason) == ("", "set", "tool_calls")
        jsonschema.validate(arguments, parameters)


@pytest.mark.parametrize(
    ("options", "field", "cause"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "response_format", "uniqueItems"),
        ({"schema": {"$ref": "#/nowhere"}}, "response_format", "nowhere"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "response_format", "minimum"),
        ({"tools": (tool("f", True, v={"type": "array", "uniqueItems": True}),)}, "tools", "'f'.*uniqueItems"),
        ({"tools": (tool("f", True, v={"type": "string", "format": "ipv6"}),)}, "tools", "'f'.*format"),
        ({"tools": (tool("f", True, v={"type": "string", "enum": 5}),)}, "tools", "'f'.*enum"),
        ({"tools": (tool("f", True, v={"type": "string", "enum": [1]}),)}, "tools", "'f'.*enum"),
        ({"tools": (tool("f", True, v=reduce(lambda item, _: {"items": item}, range(900), {})),)}, None, "nested"),
        ({"tools": (READ,), "required_tool": "burn"}, "tool_choice", "'burn'.*read"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_the_reason(options, field, cause):
    with pytest.raises(InvalidRequest, match=cause) as raised:
        reply_to(chat_model(*MODELS["qwen"]), **options)
    assert raised.value.field == field


def test_a_tool_that_is_not_strict_can_be_required_whatever_its_schema():
    reply = reply_to(tools=(tool("f", v={"type": "array", "uniqueItems": True}),), tool_choice="required")
    assert collected(play(reply, spelled(FORMATS["hermes"].write([("f", {"v": [1]})]))))[2] == [("f", {"v": [1]})]


@pytest.mark.parametrize("format", FORMATS)
def test_the_reason_is_tool_calls_only_when_every_call_is_whole(format):
    rng, chat = random.Random(format), chat_model(*MODELS["hermes"], tool_parser=format)
    good = FORMATS[format].write([("read", {"path": "a b", "n": [1, {"k": 2.5}]})] * 2)
    conversation = Conversation((Message("user", "Hello"),), (READ,))
    prompt, reasons = chat.prompt(conversation), set()
    for _ in range(40):
        start = rng.randrange(len(good))
        junk = rng.choice(["", '"', "}", "]", "\\ud800", "1e999", "\0", "<", "STOP"])
        text = good[:start] + junk + good[start + rng.choice([0, 1, 5, len(good)]) :]
        reply = chat.output_parser(replace(conversation, parallel_tool_calls=rng.random() < 0.5), prompt, ["STOP"])
        deltas = [*play(reply, spelled(text)), Text("")]
        whole = [
            isinstance(following, CallArguments) and not Block("call", pieces=[following.text]).is_broken
            for delta, following in itertools.pairwise(deltas)
            if isinstance(delta, CallStart)
        ]
        assert (reply.finish_reason == "tool_calls") == (bool(whole) and all(whole)), text
        reasons.add(reply.finish_reason)
    assert reasons == {"stop", "tool_calls"}

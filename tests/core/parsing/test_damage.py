"""Tool calls with damaged markup. Each is either parsed as the model meant it, or is not a call."""

import re

import pytest

from omlx.core.parsing.json_schema import Schema
from omlx.core.parsing.scanner import Scanner, Syntax, merge_deltas
from omlx.core.parsing.tool_formats import FORMATS, REASONING_FORMATS, THINK
from support.chat import collected, scan

STRING = {"type": "string"}
TOOLS = {
    "ls": Schema.of({"properties": {}}),
    "grep": Schema.of({"properties": {"for": STRING, "in": STRING, "max": {"type": "integer"}}, "required": ["for"]}),
    "save": Schema.of({"properties": {"name": STRING, "text": STRING}, "required": ["name", "text"]}),
}
GREP, SAVE = ("grep", {"for": "two words"}), ("save", {"name": "a", "text": "b"})
CALLS = [("grep", {"for": "two words", "in": "src", "max": 3}), SAVE, GREP, ("grep", {"for": "x", "in": "y"})]
HARMONY = REASONING_FORMATS["<|channel|>"]
TURN = "<|end|><|start|>assistant"


def read(format, text, reasoning_format=THINK, **options):
    """Return the parsed reply, or None if a call is flagged as broken, which no API reports as a call."""
    syntax = Syntax(reasoning_format, FORMATS[format], TOOLS, **options)
    scanner = Scanner(syntax)
    deltas = merge_deltas(scanner.feed(text) + scanner.end())
    assert scan(syntax, text) == deltas, repr((format, text, deltas, scan(syntax, text)))
    return None if scanner.first_broken_call else collected(deltas)


@pytest.mark.parametrize("format", FORMATS)
def test_no_missing_tag_or_bracket_gives_a_call_with_wrong_arguments(format):
    text = FORMATS[format].write(CALLS)
    for piece in re.finditer(r"""(\]<\]minimax\[>\[)?<[^<>]*>|\[[A-Z_]+\]|[][{}()"]""", text):
        before, after = text[: piece.start()], text[piece.end() :]
        damaged = before + (after.removeprefix("\n") if before.endswith("\n") else after)
        _, _, calls = read(format, damaged) or ("", "", [])
        assert all(call in CALLS for call in calls), repr((format, piece, [c for c in calls if c not in CALLS]))


def xml(body, name="save"):
    return f"<tool_call>\n<function={name}>\n{body}\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("format", "text", "calls"),
    [
        ("qwen_xml", xml("<parameter=name>\na\n<parameter=text>\nb\n</parameter>"), [SAVE]),
        ("qwen_xml", xml("<parameter=name>\na\n</name>\n<parameter=text>\nb\n</text>"), [SAVE]),
        ("qwen_xml", xml("<parameter=name>\na\n</paramter>\n<parameter=text>\nb\n</parameter"), [SAVE]),
        ("qwen_xml", xml('<parameter name="name">\na\n</parameter>\n<parameter="text">b</parameter>'), [SAVE]),
        ("qwen_xml", xml('{"name": "a", "text": "b"}'), [SAVE]),
        ("qwen_xml", xml("<parameter=for>\ntwo words", "grep") * 2, [GREP, GREP]),
        (
            "qwen_xml",
            xml("<parameter=name>\n<b>a</b>\n<parameter=text>\nb\n</parameter>"),
            [("save", {"name": "<b>a</b>", "text": "b"})],
        ),
        ("glm", "<tool_call>grep<arg_key>for</arg_key>two words</arg_value></tool_call>", [GREP]),
        ("glm", "<tool_call>ls</arg_value></tool_call>", [("ls", {})]),
        ("gemma4", '<|tool_call>call:grep{for:two words<|"|>}<tool_call|>', [GREP]),
        ("gemma4", '<|tool_call>call:grep{max:3,for:a, b<|"|>}<tool_call|>', [("grep", {"max": 3, "for": "a, b"})]),
        ("deepseek_v4", FORMATS["deepseek_v4"].write([SAVE]).replace("｜", "|"), [SAVE]),
        ("deepseek_v31", FORMATS["deepseek_v31"].write([SAVE]).replace("▁", "_"), [SAVE]),
        ("deepseek_v4", FORMATS["deepseek_v4"].write([SAVE]).replace("tool_calls", "toolcall"), [SAVE]),
        ("kimi_k2", FORMATS["kimi_k2"].write([SAVE]).replace("calls_section", "call_section"), [SAVE]),
        ("hermes", '<tool_call>\n{{"name": "grep", "arguments": {"for": "two words"}}}\n</tool_call>', [GREP]),
        ("hermes", "<tool_call>" + FORMATS["hermes"].write([GREP]) + "</tool_call>", [GREP]),
    ],
)
def test_a_mistake_with_one_reading_is_repaired_and_leaves_no_markup(format, text, calls):
    assert read(format, f"Looking.\n{text}") == ("", "Looking.", calls)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        # The tag may be part of the string, since the argument is optional.
        ("qwen_xml", xml("<parameter=for>\na\n<parameter=in>\nb\n</parameter>", "grep")),
        ("qwen_xml", xml("<parameter=for>\na\n</parameter>\n<parameter=for>\nb\n</parameter>", "grep")),
        ("qwen_xml", xml("<parameter=name>\na\n</div>\n<parameter=text>\nb\n</parameter>")),
        ("hermes", '<tool_call>{"name": "grep", "arguments": {"for": "a"}, "in": "b"}}</tool_call>'),
        ("mistral", '[TOOL_CALLS]grep[ARGS]{"for": "a"}, "in": "b"}'),
    ],
)
def test_a_mistake_with_two_readings_gives_no_call(format, text):
    assert read(format, text) is None


@pytest.mark.parametrize("format", ["qwen_xml", "seed", "glm", "minimax_m2", "deepseek_v41"])
def test_a_string_may_hold_whole_calls_of_any_tool(format):
    calls = [("grep", {"for": f"Like this:\n{FORMATS[format].write(CALLS)}\nSee?"}), SAVE]
    assert read(format, FORMATS[format].write(calls)) == ("", "", calls)


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.grep<|channel|>commentary <|constrain|>json",
        "<|channel|>analysis to=functions.grep<|channel|>analysis",
        "<|channel|>commentary? to=grep json",
        " to=functions.grep <|constrain|>json",
    ],
)
def test_a_damaged_header_of_gpt_oss_still_opens_its_call(header):
    text = f'<|channel|>analysis<|message|>Hmm{TURN}{header}<|message|>{{"for":"two words"}}'
    assert read("harmony", text, HARMONY) == ("Hmm", "", [GREP])


@pytest.mark.parametrize(
    ("reasoning_format", "text"),
    [
        (HARMONY, f"<|channel|>analysis?<|message|>Hmm{TURN}<|channel|>comment<|message|>Yes."),
        (HARMONY, "<|channel|>analysis<|message|>Hmm<|channel|>final<|message|>Yes."),
        (HARMONY, "<|channel|>analysis<|message|>Hmm<|end|><|channel|>final json<|message|>Yes.<|return|>"),
        (THINK, "<think>\n<think>\nHmm\n</think>\n</think>\nYes."),
        (REASONING_FORMATS["<channel|>"], "Yes.<|channel>thought\nHmm<channel|>"),
    ],
)
def test_damaged_markers_around_reasoning_stay_out_of_the_answer(reasoning_format, text):
    assert read("harmony" if reasoning_format is HARMONY else "hermes", text, reasoning_format) == ("Hmm", "Yes.", [])


def test_reasoning_that_the_prompt_opened_may_be_opened_again():
    assert read("hermes", "<think>\nHmm\n</think>\n\nYes.", starts_thinking=True) == ("Hmm", "Yes.", [])


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", '<tool_call>{"name": "grep", "arguments": {"for": "x"} "in": "src"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "grep", "arguments": {"for": "c == "}": pass"}}</tool_call>'),
        ("mistral", '[TOOL_CALLS]grep[ARGS]{"for": "a"} in b"}'),
        ("qwen_xml", xml("<parameter=name>\na\n</parameter>\n</parameter>\n<parameter=text>\nb\n</parameter>")),
        ("qwen_xml", xml("<parameter=for>\nx\n<parameter=in>\nsrc\n</parameter>\n</parameter>", "grep")),
        ("qwen_xml", xml("<parameter=for ls > a\n</parameter>", "grep")),
        ("glm", "<tool_call>grep<arg_key>for</arg_key><arg_value>a</arg_value></arg_value></tool_call>"),
        ("glm", "<tool_call>grep<arg_key>for</arg_key><arg_value><arg_value>a</arg_value></tool_call>"),
    ],
)
def test_a_stray_brace_or_a_doubled_tag_never_ends_up_in_a_call(format, text):
    assert not (read(format, text) or ("", "", []))[2]


@pytest.mark.parametrize("format", ["qwen_xml", "glm", "minimax_m2"])
def test_a_closing_tag_in_a_string_is_text_where_no_missing_argument_could_follow_it(format):
    calls = [("grep", {"for": "Tags:\n</parameter>\n</arg_value>\nend", "in": "src"})]
    assert read(format, FORMATS[format].write(calls)) == ("", "", calls)


@pytest.mark.parametrize("format", ["hermes", "qwen_xml", "glm", "mistral"])
@pytest.mark.parametrize(
    ("before", "under_a_grammar"),
    [
        ("It has an unclosed ``` fence. I will fix it.\n\n", True),
        ("Plan:\n```sh\nls```\n", True),
        ("> ```sh\n> ls\n> ```\n\nRunning.\n", True),
        ("It says:\n    f(x)\n    ~~~^^^\n", True),
        ("I`ll run it.", True),
        ("Title\n~~~~~\nI will fix it.\n", False),
        ("Plan:\n```sh\nls\n", False),
    ],
)
def test_a_stray_backtick_does_not_lose_the_call_that_ends_the_turn(format, before, under_a_grammar):
    for recover in {True, not under_a_grammar}:
        assert read(format, before + FORMATS[format].write([GREP]), recover=recover) == ("", before.rstrip(), [GREP])


BODY = '{"name": "grep", "arguments": {"for": "two words"}}'
CALL = f"<tool_call>{BODY}</tool_call>"


@pytest.mark.parametrize(
    "text",
    [
        f"Not run:\n\n    {CALL}\n\nShall I?",
        f"Not run:\n```markdown\n# Use\n```xml\n{CALL}\n```\n```",
        f"Not run:\n> ~~~\n> {CALL}\n> ~~~",
        f"Not run: `see\n{CALL}` here.",
        f"Not run:\n```xml\n{CALL}",
        f"Not run. The body is {BODY} </tool_call> comes after.",
        f"Not run. MiniMax writes <tool_calls>{BODY}</tool_calls> instead.",
    ],
)
def test_an_example_stays_text(text):
    assert read("hermes", text) == ("", text, [])


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("json", f"functools[{BODY}]"),
        ("json", f"<|tool_call|>[{BODY}]<|/tool_call|>"),
        ("pythonic", '<|python_start|>[grep(for="two words")]<|python_end|>'),
        ("glm", "<tool_call>" + FORMATS["glm"].write([GREP])),
        ("minimax_m2", FORMATS["minimax_m2"].write([GREP]).replace("minimax:", "")),
        ("harmony", '<|channel|>commentary to=functions/grep<|message|>{"for": "two words"}'),
    ],
)
def test_a_familys_other_wrappers_and_namespaces_are_read(format, text):
    assert read(format, text) == ("", "", [GREP])


def test_a_backtick_does_not_outlast_its_message():
    text = f"<|channel|>commentary<|message|>The ` char.{TURN}{FORMATS['harmony'].write([GREP])}"
    assert read("harmony", text, HARMONY) == ("", "The ` char.", [GREP])


@pytest.mark.parametrize(
    "text", ["<|channel><|channel>thought\nHm<channel|>Yes.", "<|channel>thought\nHm<channel|>Yes.<channel|>"]
)
def test_gemmas_stray_markers_stay_out_of_the_answer(text):
    assert read("gemma4", text, REASONING_FORMATS["<channel|>"]) == ("Hm", "Yes.", [])

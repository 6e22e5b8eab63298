import json
import random
import re
from dataclasses import replace

import pytest

from omlx.core.parsing.json_schema import Schema
from omlx.core.parsing.scanner import Scanner, Syntax
from omlx.core.parsing.text_stream import TextStream, prefix_of
from omlx.core.parsing.tool_formats import FORMATS, REASONING_FORMATS
from omlx.core.types.events import CallArguments, CallStart, Reasoning, Text
from support.chat import collected, scan, tool

TOOLS = {
    each.name: Schema.of(each.parameters)
    for each in (tool("ls"), tool("read", path="string"), tool("mcp__a-b.c", **{"file-path": "string"}))
}
READ = ("read", {"path": "a.py"})
READ_JSON = '{"name": "read", "arguments": {"path": "a.py"}}'

UNMARKED = ("llama", "json", "json_list", "pythonic", "functionary32")


def syntax(format="hermes", tools=TOOLS, **options):
    return Syntax(format=FORMATS[format], tools=tools, **options)


def read(text, syntax):
    """Return the parsed reply, and check that it is the same however the text is split."""
    whole = scan(syntax, [text])
    assert scan(syntax, text) == whole
    for at in range(0, len(text), 1 + len(text) // 6):
        assert scan(syntax, [text[:at], text[at:]]) == whole
    return collected(whole)


def with_value(schema, **root):
    return {"set": Schema.of({"properties": {"v": schema}, **root})}


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_reads_what_it_writes(format):
    values = {
        "code": '    if a < b:\n\t\t"é😀\\n"\n',
        "zip": "007",
        "n": -3,
        "x": 0.25,
        "on": True,
        "list": ["a, b", 1],
    }
    values |= {"map": {"k": [None, {"deep": "}"}]}, "empty": ""}
    kinds = ("string", "string", "integer", "number", "boolean", "array", "object", "string")
    tools = TOOLS | {"set": Schema.of(tool("set", **dict(zip(values, kinds, strict=True))).parameters)}
    calls = [("set", values), ("ls", {}), ("mcp__a-b.c", {"file-path": "x"})]
    assert read(FORMATS[format].write(calls), syntax(format, tools)) == ("", "", calls)


@pytest.mark.parametrize("format", FORMATS)
def test_a_string_may_hold_closing_markers(format):
    fmt = FORMATS[format]
    closers = (getattr(fmt.codec, "tail", "").replace("$key", "path"), fmt.tail, fmt.closing, "</think>")
    for value in ("a " + " b ".join(closers) + " c", "a" + "".join(closers[:3]) + "\nand so on", "a]]>"):
        calls = [("read", {"path": value}), READ]
        assert read(fmt.write(calls), syntax(format)) == ("", "", calls)


@pytest.mark.parametrize("format", ["qwen_xml", "seed", "glm", "minimax_m2", "deepseek_v4"])
def test_a_string_may_hold_what_looks_like_another_argument(format):
    fmt, tools = FORMATS[format], {"write": Schema.of(tool("write", path="string", text="string").parameters)}
    inline = f"a{fmt.codec.tail}{fmt.codec.around('x', 'string')[0]}b"
    for value in (inline, fmt.write([("write", {"path": "other", "text": "c"})])):
        calls = [("write", {"path": "p", "text": value})]
        assert read(fmt.write(calls), syntax(format, tools)) == ("", "", calls)


@pytest.mark.parametrize("format", ["qwen_xml", "glm", "minimax_m2"])
def test_a_string_that_holds_the_next_arguments_tag_is_the_same_text_as_two_arguments(format):
    fmt, tools = FORMATS[format], {"write": Schema.of(tool("write", path="string", text="string").parameters)}
    joint = fmt.codec.around("path", "string")[1] + fmt.codec.separator + fmt.codec.around("text", "string")[0]
    two = [("write", {"path": "a", "text": "b"})]
    assert fmt.write([("write", {"path": f"a{joint}b"})]) == fmt.write(two)
    assert read(fmt.write(two), syntax(format, tools))[2] == two


@pytest.mark.parametrize("gap", ["\n", ""])
@pytest.mark.parametrize("format", ["qwen_xml", "glm", "minimax_m2"])
def test_an_undeclared_argument_is_not_joined_to_the_string_before_it(format, gap):
    calls = [("read", {"path": "a.py", "mode": "r"})]
    assert read(FORMATS[format].write(calls).replace("\n", gap), syntax(format)) == ("", "", calls)


@pytest.mark.parametrize(
    "text",
    [
        "```yaml\n- tool: set\n  args:\n    v:\n    - 1\n    - 2\n- tool: set\n  args: {v: []}\n```",
        "tool_calls:\n- name: set\n  arguments:\n    v: [1, 2]\n- name: set\n  arguments:\n    v: []",
        "```yaml\ntool_calls:\n  - name: set\n    args:\n      v:\n        - 1\n        - 2\n"
        "  - name: set\n    args: {v: []}\n```",
        '{"tool_calls": [{"name": "set", "args": {"v": [1, 2]}}, {"name": "set", "args": {"v": []}}]}',
    ],
)
def test_fallback_calls_and_their_values_may_be_lists(text):
    rules = syntax(tools=with_value({"type": "array", "items": {"type": "integer"}}))
    assert read(text + "\n", rules) == ("", "", [("set", {"v": [1, 2]}), ("set", {"v": []})])
    assert read(text, syntax()) == ("", text, [])


@pytest.mark.parametrize("format", ["hermes", "qwen_xml", "glm", "gemma4", "pythonic"])
def test_a_key_need_not_be_an_identifier(format):
    calls = [("ls", {"text/html": 1, "é k": 2})]
    assert read(FORMATS[format].write(calls), syntax(format)) == ("", "", calls)


@pytest.mark.parametrize("format", ["qwen_xml", "glm", "minimax_m2"])
def test_the_end_of_the_turn_closes_a_value_that_lacks_its_tag(format):
    text = FORMATS[format].write([READ]).replace(FORMATS[format].codec.tail + "\n", "")
    assert read(text, syntax(format))[2] == [("read", {"path": "a.py"})]


def test_text_after_a_call_may_speak_of_its_tags():
    after = "It ends with </parameter>, as you see."
    assert read(FORMATS["qwen_xml"].write([READ]) + after, syntax("qwen_xml")) == ("", after, [READ])


@pytest.mark.parametrize("arguments", ["", ', "arguments": null', ', "arguments": ""', ', "arguments": []'])
def test_no_arguments_can_be_written_in_several_ways(arguments):
    assert read(f'<tool_call>{{"name": "ls"{arguments}}}</tool_call>', syntax()) == ("", "", [("ls", {})])


def test_a_fence_may_hold_several_calls():
    assert read(f"```json\n{READ_JSON}\n{READ_JSON}\n```", syntax()) == ("", "", [READ, READ])


@pytest.mark.parametrize("format", [name for name, fmt in FORMATS.items() if name not in UNMARKED])
def test_a_long_argument_streams_before_its_call_ends(format):
    text = FORMATS[format].write([("read", {"path": "x" * 100 + "END"})])
    deltas = Scanner(syntax(format)).feed(text[: text.index("END", 100)])
    assert deltas == [CallStart("read"), CallArguments('{"path": "' + "x" * 100)]


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '{"a":1}', '{"a":1}'),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "\n x\n", "\n x\n"),
        ({"type": "string"}, "</parameter>\n</function> is how it ends", "</parameter>\n</function> is how it ends"),
        ({"type": "integer"}, "2026-01-15", "2026-01-15"),
        ({"type": "integer"}, "", ""),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', (1, None)]", ["a", [1, None]]),
        ({"type": "array"}, "[1, 2", "[1, 2"),
        ({"type": "array"}, "__import__('os')", "__import__('os')"),
        ({"type": ["array", "null"]}, "[1,2]", [1, 2]),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nullify", "nullify"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "007", "007"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"anyOf": [{"$ref": "#/$defs/count"}, {"type": "null"}]}, "7", 7),
        ({"allOf": [{"$ref": "#/$defs/word"}]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"allOf": [{"minLength": 1}, {"$ref": "#/$defs/word"}]}, "7", "7"),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "number"}]}, "7", 7),
        ({"type": "STRING"}, "7", "7"),
        ({"type": "str"}, "true", "true"),
        ({"type": "List[int]"}, "[7]", [7]),
        ({"type": ["Float", "None"]}, "0.5", 0.5),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]}, "70", 70),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"$ref": "#/$defs/loop"}, "7", 7),
        ({"type": 5, "enum": "x", "anyOf": 3}, "7", 7),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "plain words", "plain words"),
    ],
)
def test_the_schema_gives_a_raw_value_its_type(schema, raw, value):
    defs = {"count": {"type": "integer"}, "word": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    text = f"<tool_call>\n<function=set>\n<parameter=v>\n{raw}\n</parameter>\n</function>\n</tool_call>"
    assert read(text, syntax("qwen_xml", with_value(schema, **{"$defs": defs})))[2] == [("set", {"v": value})]


@pytest.mark.parametrize(
    ("kind", "written", "value"),
    [
        ("integer", '"3"', 3),
        ("object", '"{\\"a\\": 1}"', {"a": 1}),
        ("string", '{"a":1}', '{"a":1}'),
        ("string", "1.10", "1.10"),
        ("string", "null", None),
        ("string", '"raw\nline"', "raw\nline"),
        ("string", r'"\ud83d\ude00 \ud83d \u00e9 \d \u12"', "😀 \ufffd é \\d \\u12"),
        ("array", "[1, 2,]", [1, 2]),
        ("array", "[1e999, -1.5e-7]", ["1e999", -1.5e-7]),
    ],
)
def test_json_values_are_repaired_and_typed(kind, written, value):
    text = f'<tool_call>{{"name": "set", "arguments": {{"v": {written}}}}}</tool_call>'
    assert read(text, syntax(tools=with_value({"type": kind})))[2] == [("set", {"v": value})]


def test_nested_tags_become_lists_and_objects():
    item = {"type": "object", "properties": {"id": {"type": "string"}, "n": {"type": "integer"}}}
    text = '<tool_call><invoke name="set"><v><item><id>1</id><n>2</n></item></v></invoke></tool_call>'
    tools = with_value({"type": "array", "items": item})
    calls = read(text.replace("<", "]<]minimax[>[<"), syntax("minimax_m3", tools))[2]
    assert calls == [("set", {"v": [{"id": "1", "n": 2}]})]


FALLBACK_CALLS = [
    READ_JSON,
    f"[{READ_JSON}]",
    f"```json\n{READ_JSON}\n```",
    f"```\n[{READ_JSON}]\n```",
    f"{READ_JSON}\n</tool_call>",
    f"<tool_call>\n{READ_JSON}",
    '<tool_call>{"arguments": {"path": "a.py"}, "name": "read"}</tool_call>',
    '{"type": "function", "function": {"name": "read", "arguments": "{\\"path\\": \\"a.py\\"}"}}',
    "{'tool': 'read', 'args': {'path': 'a.py'}}",
    f"<tool_use>{READ_JSON}</tool_use>",
    f"<tools>\n{READ_JSON}\n</tools>",
    f"<tool_call>\n```json\n{READ_JSON}\n```\n</tool_call>",
    f"<|python_tag|>{READ_JSON}",
    f"[TOOL_CALLS][{READ_JSON}]",
    '<tool_use>\n<name>read</name>\n<arguments>{"path": "a.py"}</arguments>\n</tool_use>',
    "<tool_use><tool_name>read</tool_name><parameters><path>a.py</path></parameters></tool_use>",
    '<tool_use name="read">{"path": "a.py"}</tool_use>',
    '<function_calls><invoke name="read"><parameter name="path">a.py</parameter></invoke></function_calls>',
    "<function=read>\n<parameter=path>\na.py\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>\n<function=read>\n<parameter=path>\na.py\n</parameter>",
    "```yaml\ntool: read\narguments:\n  path: a.py\n```",
    "tool_call:\n  name: read\n  args: {path: a.py}",
    'TOOL: read ARGS: {"path": "a.py"}',
    'TOOL: read\nARGS: {"path": "a.py"}',
]


@pytest.mark.parametrize("format", ["hermes", "qwen_xml"])
@pytest.mark.parametrize("call", FALLBACK_CALLS)
def test_a_fallback_call_counts_as_the_whole_answer_or_in_the_models_own_markers(call, format):
    assert read(f"Hmm.</think>\n{call}\n", syntax(format, starts_thinking=True)) == ("Hmm.", "", [READ])
    is_own = call.startswith("<tool_call>") or call.endswith("</tool_call>")
    text = f"Looking.\n{call}"
    assert read(text, syntax(format)) == (("", "Looking.", [READ]) if is_own else ("", text, []))
    if not is_own:
        assert read(f"{call}\n\nI have not run it.", syntax(format)) == ("", f"{call}\n\nI have not run it.", [])


@pytest.mark.parametrize("tag", ["tool_use", "tools", "function_call"])
@pytest.mark.parametrize("body", [READ_JSON, f"[{READ_JSON}]"])
def test_a_fallback_wrapper_may_hold_a_call_or_a_list_of_calls(tag, body):
    assert read(f"<{tag}>{body}</{tag}>", syntax()) == ("", "", [READ])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "frame",
    [
        "Write `{}` for that.",
        "So:\n```xml\n{}\n```\nI have not run it.",
        "```\n{}\n```\nI have not run it.",
        "So:\n~~~\n{}\n~~~",
        "````md\n```\n{}\n```\n````\nNot run.",
    ],
)
def test_the_models_own_markup_in_code_is_an_example(format, frame):
    text = frame.replace("{}", FORMATS[format].write([READ]).replace("\n", " " if "`{}`" in frame else "\n"))
    assert read(text, syntax(format)) == ("", text, [])
    assert read(text, syntax(format, starts_thinking=True)) == (text, "", [])


@pytest.mark.parametrize("format", [name for name in FORMATS if name not in UNMARKED])
@pytest.mark.parametrize("before", ["Use `ls`.", "A lone ` is no code.", "```sh\nls ``` x\n```", "~~old~~ ```ls```."])
def test_a_call_may_follow_code(format, before):
    assert read(f"{before}\n{FORMATS[format].write([READ])}", syntax(format)) == ("", before, [READ])


@pytest.mark.parametrize("format", UNMARKED)
def test_a_format_with_no_markers_must_be_the_whole_answer(format):
    call = FORMATS[format].write([READ])
    for text in (f"Try this: {call}", f"{call} is how it looks."):
        assert read(text, syntax(format)) == ("", text, [])


@pytest.mark.parametrize("call", FALLBACK_CALLS)
def test_a_fallback_call_to_an_undeclared_tool_is_text(call):
    text = "Looking.\n" + call.replace("read", "burn")
    assert read(text, syntax("gemma4")) == ("", text, [])


@pytest.mark.parametrize(
    "text",
    [
        "Use the <think> tag, or </think>.",
        "  A <tool_call> is a tag.\n\n",
        '{"name": "ls"}',
        '{"name": "read", "description": "A definition.", "parameters": {"type": "object"}}',
        '<tool_call>{"name": "read"}</tool_call>',
        '```json\n{"name": "read", "arguments": {"path": \n```',
        "name: read\nage: 3",
        "filename: read\nargs: {path: a.py}",
        "tool: read\narguments: &a\n  path: *a",
        "TOOL: read ARGS: none",
        "tool_calls: read",
        '{"tool_calls": []}',
        "```yaml\n- name: read\n- name: ls\n```",
        'tool: read\nargs: {path: "\\ud800"}',
        'tool: read\nargs: {path: "\\UFFFFFFFF"}',
        '{"name": "read", "arguments": ' + "[" * 200,
    ],
)
def test_what_is_no_call_is_kept_exactly(text):
    assert read(text, syntax("qwen_xml")) == ("", text, [])


def test_well_formed_markup_may_name_any_tool_unless_none_is_declared():
    text = FORMATS["hermes"].write([("burn", {})])
    assert read(text, syntax()) == ("", "", [("burn", {})])
    assert read(text, syntax(tools={})) == ("", text, [])


def test_text_around_calls_is_kept():
    text = f"Before.\n<tool_call>{READ_JSON}</tool_call>\nAfter."
    assert read(text, syntax()) == ("", "Before.\nAfter.", [READ])


@pytest.mark.parametrize(
    ("rest", "counts"), [("", True), ("\n</think>\n", True), ("\n</think>\nNo.", False), (" Or not.", False)]
)
def test_a_call_in_reasoning_counts_only_if_the_turn_ends_there(rest, counts):
    call = f"<tool_call>{READ_JSON}</tool_call>"
    reasoning, _, calls = read(f"Hmm. {call}{rest}", syntax(starts_thinking=True))
    assert (calls, call in reasoning) == ([READ] * counts, not counts)


def test_reasoning_that_the_limit_cut_is_only_reasoning():
    text = f"Hmm. <tool_call>{READ_JSON}</tool_call>"
    assert scan(syntax(starts_thinking=True), text, truncated=True) == [Reasoning(text)]


@pytest.mark.parametrize("reasoning_format", REASONING_FORMATS.values())
def test_every_reasoning_format_splits_reasoning_from_the_answer(reasoning_format):
    text = f"\nWhy\n\nnot.\n{reasoning_format.closing}{reasoning_format.answer}\n\n  Four."
    assert read(reasoning_format.opening + text, syntax(reasoning=reasoning_format)) == ("Why\n\nnot.", "  Four.", [])
    assert read(text, syntax(reasoning=reasoning_format, starts_thinking=True)) == ("Why\n\nnot.", "  Four.", [])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.read <|constrain|>json",
        "<|channel|>commentary to=functions.read",
        "<|channel|>analysis to=functions.read code",
        " to=functions.read<|channel|>commentary json",
    ],
)
def test_harmony_calls_are_read_in_either_order(header):
    turn = "<|end|><|start|>assistant"
    text = f"<|channel|>analysis<|message|>Hmm{turn}<|channel|>commentary<|message|>Wait.{turn}{header}"
    harmony = syntax("harmony", reasoning=REASONING_FORMATS["<|channel|>"])
    assert read(text + '<|message|>{"path":"a.py"}<|call|>', harmony) == ("Hmm", "Wait.", [READ])


@pytest.mark.parametrize("format", FORMATS)
def test_a_call_cut_anywhere_is_never_completed(format):
    text = FORMATS[format].write([("read", {"path": "some/file"})])
    for end in range(text.index("file") + 4):
        scanner = Scanner(syntax(format))
        deltas = scanner.feed(text[:end]) + scanner.end(truncated=True)
        arguments = "".join(delta.text for delta in deltas if isinstance(delta, CallArguments))
        assert not arguments.endswith("}")
        assert scanner.first_broken_call == (CallStart("read") in deltas)


def random_markup(rng, fmt, reasoning_format):
    call = fmt.write([READ])
    words = [
        call,
        reasoning_format.opening,
        reasoning_format.closing,
        reasoning_format.answer,
        *reasoning_format.framing,
        rng.choice(FALLBACK_CALLS),
    ]
    pieces = [*words, *re.findall(r"<[^<>]*>|\w+|.", "".join(words), re.DOTALL), "\\", "\\u", "'", "\n", " "]
    parts = (rng.choice([rng.choice(pieces), rng.choice(words), call[: rng.randrange(len(call))]]) for _ in range(8))
    return "".join(part + f" Q{index}Q " * (rng.random() < 0.4) for index, part in enumerate(parts))


@pytest.mark.parametrize("format", FORMATS)
def test_any_text_gives_one_result_however_it_is_split_and_none_is_lost(format):
    rng = random.Random(format)
    for _ in range(20):
        reasoning_format = rng.choice([*REASONING_FORMATS.values()])
        rules = syntax(format, reasoning=reasoning_format, starts_thinking=rng.random() < 0.3)
        text, truncated = random_markup(rng, rules.format, reasoning_format), rng.random() < 0.3
        cuts = sorted(rng.randrange(len(text)) for _ in range(len(text) // 3))
        deltas = scan(rules, [text], truncated)
        assert scan(rules, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], truncated) == deltas
        out = "".join(delta.name if isinstance(delta, CallStart) else delta.text for delta in deltas)
        outside_headers = re.sub(r"(<\|channel\|>|<\|constrain\|>|to=).{0,99}?<\|message\|>", "", text)
        assert all(word in out for word in re.findall(r"Q\dQ", outside_headers)), (text, deltas)
        if all(isinstance(delta, Text) for delta in deltas) and not any(
            each in text for each in markers(reasoning_format)
        ):
            assert out == text


def markers(reasoning_format):
    framing = (
        reasoning_format.opening,
        reasoning_format.closing,
        reasoning_format.answer,
        *reasoning_format.framing,
        *reasoning_format.damaged_framing,
    )
    return [prefix_of(each) for each in framing if each]


@pytest.mark.parametrize(
    ("format", "start", "unit"),
    [
        ("hermes", '<tool_call>{"name": "read", "arguments": {"path": "', "a\\n"),
        ("qwen_xml", "<tool_call><function=read><parameter=path>", "</parameter> x"),
        ("qwen_xml", "<tool_call><function=read><parameter=path>", "</parameter></function></tool_call> x"),
        ("hermes", "", '{"name": '),
        ("hermes", "", "name: read\n"),
        ("hermes", "tool_calls:\n", "- name: read\n"),
        ("qwen_xml", "<tool_call><function=read><parameter=path>", "</parameter><parameter=path>"),
        ("qwen_xml", "<think>", "<tool_call><function=ls></function></tool_call>"),
        ("gemma4", "", "<function=read><parameter=path>"),
        ("qwen_xml", "", "<tool_call>\n<function=read>\n<parameter=path>\na\n</function>\n</tool_call>\n"),
        ("qwen_xml", "<tool_call>\n<function=read>\n<parameter=path>\n", "a <parameter=x> b </parameter> </p>"),
        ("qwen_xml", "<tool_call>\n<function=read>\n<parameter=path>\n", "a <parameter=x>"),
        ("hermes", "", READ_JSON + " "),
        ("harmony", "", "<|channel|>to="),
    ],
)
def test_work_grows_no_faster_than_the_text(format, start, unit, monkeypatch):
    """Work is measured as the characters that are buffered plus those that are backtracked over."""
    work = []

    class Counting(TextStream):
        def seek(self, position):
            work[-1] += self.position - position + 1
            super().seek(position)

        def feed(self, text):
            super().feed(text)
            work[-1] += len(self._text)

    monkeypatch.setattr("omlx.core.parsing.scanner.TextStream", Counting)
    for count in (100, 400):
        work.append(0)
        scan(syntax(format), [start, *[unit] * count, "."])
    assert work[1] < 4.5 * work[0]


def test_a_malformed_call_is_flagged_and_kept_as_text():
    text = '<tool_call>{"name": "read", "arguments": {"path": "a" "b"}}</tool_call>'
    scanner = Scanner(replace(syntax(), recover=False))
    start, arguments, kept = scanner.feed(text) + scanner.end()
    assert (start, kept, scanner.first_broken_call) == (CallStart("read"), Text(text), 1)
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments.text)

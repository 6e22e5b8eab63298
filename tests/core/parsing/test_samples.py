"""Each format as its models write it. Nothing here comes from the format table, so a wrong entry fails."""

import pytest

from omlx.core.parsing.json_schema import Schema
from omlx.core.parsing.scanner import Syntax
from omlx.core.parsing.tool_formats import FORMATS, REASONING_FORMATS
from support.chat import collected, scan

TOOLS = {
    "find": Schema.of({"properties": {"id": {"type": "string"}, "n": {"type": "integer"}}}),
    "pwd": Schema.of({"properties": {}}),
}
# Formats without quotes have only the schema to tell that the first value is a string and the second a number.
CALLS = [("find", {"id": "007", "n": 7}), ("pwd", {})]

SAMPLES = {
    "hermes": '<tool_call>\n{"name": "find", "arguments": {"id": "007", "n": 7}}\n</tool_call>\n'
    '<tool_call>\n{"name": "pwd", "arguments": {}}\n</tool_call>',
    "qwen_xml": "<tool_call>\n<function=find>\n<parameter=id>\n007\n</parameter>\n<parameter=n>\n7\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call>\n<function=pwd>\n</function>\n</tool_call>",
    "seed": "<seed:tool_call>\n<function=find>\n<parameter=id>007</parameter>\n<parameter=n>7</parameter>\n"
    "</function>\n</seed:tool_call>\n<seed:tool_call>\n<function=pwd>\n</function>\n</seed:tool_call>",
    "glm": "<tool_call>find<arg_key>id</arg_key><arg_value>007</arg_value><arg_key>n</arg_key><arg_value>7</arg_value>"
    "</tool_call><tool_call>pwd</tool_call>",
    "longcat": "<longcat_tool_call>find\n<longcat_arg_key>id</longcat_arg_key>\n"
    "<longcat_arg_value>007</longcat_arg_value>\n<longcat_arg_key>n</longcat_arg_key>\n"
    "<longcat_arg_value>7</longcat_arg_value>\n</longcat_tool_call>\n<longcat_tool_call>pwd\n</longcat_tool_call>",
    "hy3": "<tool_calls:opensource>\n<tool_call:opensource>find<tool_sep:opensource>\n"
    "<arg_key:opensource>id</arg_key:opensource>\n<arg_value:opensource>007</arg_value:opensource>\n"
    "<arg_key:opensource>n</arg_key:opensource>\n<arg_value:opensource>7</arg_value:opensource>\n"
    "</tool_call:opensource>\n<tool_call:opensource>pwd<tool_sep:opensource>\n</tool_call:opensource>\n"
    "</tool_calls:opensource>",
    "gemma4": '<|tool_call>call:find{id:<|"|>007<|"|>,n:7}<tool_call|><|tool_call>call:pwd{}<tool_call|>',
    "functiongemma": "<start_function_call>call:find{id:<escape>007<escape>,n:7}<end_function_call>"
    "<start_function_call>call:pwd{}<end_function_call>",
    "harmony": '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"id":"007","n":7}<|end|>'
    "<|start|>assistant to=functions.pwd<|channel|>commentary json<|message|>{}",
    "deepseek_v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>find\n"
    '```json\n{"id": "007", "n": 7}\n```<｜tool▁call▁end｜>\n'
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>pwd\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v31": '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>find<｜tool▁sep｜>{"id": "007", "n": 7}'
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>pwd<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v32": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="find">\n'
    '<｜DSML｜parameter name="id" string="true">007</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="n" string="false">7</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="pwd">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    "deepseek_v4": '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="find">\n'
    '<｜DSML｜parameter name="id" string="true">007</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="n" string="false">7</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="pwd">\n\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
    "deepseek_v41": '<｜DSML｜ calls>\n<｜DSML｜ invoke name="find">\n'
    '<｜DSML｜ parameter name="id" string="true">007</｜DSML｜ parameter>\n'
    '<｜DSML｜ parameter name="n" string="false">7</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n'
    '<｜DSML｜ invoke name="pwd">\n\n</｜DSML｜ invoke>\n</｜DSML｜ calls>',
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0<|tool_call_argument_begin|>"
    '{"id": "007", "n": 7}<|tool_call_end|><|tool_call_begin|>functions.pwd:1<|tool_call_argument_begin|>{}'
    "<|tool_call_end|><|tool_calls_section_end|>",
    "kimi_k3": '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="find" index="1"<|sep|>'
    '<|open|>argument key="id" type="string"<|sep|>007<|close|>argument<|sep|>'
    '<|open|>argument key="n" type="number"<|sep|>7<|close|>argument<|sep|><|close|>call<|sep|>'
    '<|open|>call tool="pwd" index="2"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>',
    "minimax_m1": '<tool_calls>\n{"name": "find", "arguments": {"id": "007", "n": 7}}\n'
    '{"name": "pwd", "arguments": {}}\n</tool_calls>',
    "minimax_m2": '<minimax:tool_call>\n<invoke name="find">\n<parameter name="id">007</parameter>\n'
    '<parameter name="n">7</parameter>\n</invoke>\n<invoke name="pwd">\n</invoke>\n</minimax:tool_call>',
    "minimax_m3": ']<]minimax[>[<tool_call>\n]<]minimax[>[<invoke name="find">]<]minimax[>[<id>007]<]minimax[>[</id>'
    "]<]minimax[>[<n>7]<]minimax[>[</n>]<]minimax[>[</invoke>\n"
    ']<]minimax[>[<invoke name="pwd">]<]minimax[>[</invoke>\n]<]minimax[>[</tool_call>',
    "mistral": '[TOOL_CALLS]find[CALL_ID]a1B2c3D4e[ARGS]{"id": "007", "n": 7}[TOOL_CALLS]pwd[ARGS]{}',
    "mistral_json": '[TOOL_CALLS][{"name": "find", "arguments": {"id": "007", "n": 7}, "id": "a1B2c3D4e"}, '
    '{"name": "pwd", "arguments": {}}]',
    "llama": '<|python_tag|>{"name": "find", "parameters": {"id": "007", "n": 7}}; {"name": "pwd", "parameters": {}}',
    "json": '{"name": "find", "arguments": {"id": "007", "n": 7}},{"name": "pwd", "arguments": {}}',
    "json_list": '[{"name": "find", "arguments": {"id": "007", "n": 7}}, {"name": "pwd", "arguments": {}}]',
    "pythonic": '[find(id="007", n=7), pwd()]',
    "olmo3": '<function_calls>find(id="007", n=7)\npwd()</function_calls>',
    "lfm2": "<|tool_call_start|>[find(id='007', n=7), pwd()]<|tool_call_end|>",
    "cohere": '<|START_ACTION|>[\n    {"tool_call_id": "0", "tool_name": "find", "parameters": {"id": "007", "n": 7}},'
    '\n    {"tool_call_id": "1", "tool_name": "pwd", "parameters": {}}\n]<|END_ACTION|>',
    "command_r": 'Action: ```json\n[\n  {\n    "tool_name": "find",\n    "parameters": {"id": "007", "n": 7}\n  },\n'
    '  {\n    "tool_name": "pwd",\n    "parameters": {}\n  }\n]\n```',
    "apertus": '<|tools_prefix|>[{"find": {"id": "007", "n": 7}}, {"pwd": {}}]<|tools_suffix|>',
    "apriel": '<tool_calls>[{"name": "find", "arguments": {"id": "007", "n": 7}}, {"name": "pwd", "arguments": {}}]'
    "</tool_calls>",
    "nemotron": '<TOOLCALL>[{"name": "find", "arguments": {"id": "007", "n": 7}}, {"name": "pwd", "arguments": {}}]'
    "</TOOLCALL>",
    "granite": '<|tool_call|>[{"name": "find", "arguments": {"id": "007", "n": 7}}, {"name": "pwd", "arguments": {}}]',
    "firefunction": ' functools[{"name": "find", "arguments": {"id": "007", "n": 7}}, '
    '{"name": "pwd", "arguments": {}}]',
    "internlm": '<|action_start|><|plugin|>\n{"name": "find", "arguments": {"id": "007", "n": 7}}<|action_end|>'
    '<|action_start|><|plugin|>\n{"name": "pwd", "arguments": {}}<|action_end|>',
    "gigachat3": '<|message_sep|>\n\nfunction call<|role_sep|>\n{"name": "find", "arguments": {"id": "007", "n": 7}}'
    '<|message_sep|>\n\nfunction call<|role_sep|>\n{"name": "pwd", "arguments": {}}',
    "gigachat31": '<|function_call|>{"name": "find", "arguments": {"id": "007", "n": 7}}'
    '<|function_call|>{"name": "pwd", "arguments": {}}',
    "functionary31": '<function=find>{"id": "007", "n": 7}</function><function=pwd>{}</function>',
    "functionary32": 'find\n{"id": "007", "n": 7}>>>pwd\n{}',
    "minicpm": '<function name="find"><param name="id"><![CDATA[007]]></param><param name="n">7</param></function>\n'
    '<function name="pwd"></function>',
    "mirothinker": "<use_mcp_tool>\n<server_name>files</server_name>\n<tool_name>find</tool_name>\n<arguments>\n"
    '{"id": "007", "n": 7}\n</arguments>\n</use_mcp_tool>\n<use_mcp_tool>\n<server_name>files</server_name>\n'
    "<tool_name>pwd</tool_name>\n<arguments>\n{}\n</arguments>\n</use_mcp_tool>",
    "solar": '<|tool_calls|><|tool_call:begin|>k3x9<|tool_call:name|>find<|tool_call:args|>{"id": "007", "n": 7}'
    "<|tool_call:end|><|tool_call:begin|>p0q1<|tool_call:name|>pwd<|tool_call:args|>{}<|tool_call:end|>",
    "muse": ' to=find<|message|><atem:function_calls>\n<atem:invoke name="find">\n'
    '<atem:parameter name="id">007</atem:parameter>\n<atem:parameter name="n">7</atem:parameter>\n</atem:invoke>\n'
    "</atem:function_calls><|eom|><|start|>assistant to=pwd<|message|><atem:function_calls>\n"
    '<atem:invoke name="pwd">\n</atem:invoke>\n</atem:function_calls>',
}

REASONING_SAMPLES = {
    "<|channel|>": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
    "to=self": " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes.",
    "<|begin|>assistant": "<|think|>Hm.<|end|><|begin|>assistant<|content|>Yes.",
    "<|open|>response": "<|open|>think<|sep|>Hm.<|close|>think<|sep|><|open|>response<|sep|>Yes."
    "<|close|>response<|sep|><|close|>message<|sep|>",
    "<|START_TEXT|>": "<|START_THINKING|>Hm.<|END_THINKING|><|START_TEXT|>Yes.<|END_TEXT|>",
    "<|START_RESPONSE|>": "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Yes.<|END_RESPONSE|>",
    "<channel|>": "<|channel>thought\nHm.\n<channel|>Yes.",
    "[BEGIN FINAL RESPONSE]": "Here are my reasoning steps:\nHm.\n[BEGIN FINAL RESPONSE]\nYes.\n[END FINAL RESPONSE]",
    "[/THINK]": "[THINK]Hm.[/THINK]Yes.",
    "</seed:think>": "<seed:think>Hm.</seed:think>Yes.",
    "</mm:think>": "<mm:think>Hm.</mm:think>Yes.",
    "</think:opensource>": "<think:opensource>Hm.</think:opensource>Yes.",
    "</longcat_think>": "<longcat_think>\nHm.\n</longcat_think>\nYes.",
    "<|inner_prefix|>": "<|inner_prefix|>Hm.<|inner_suffix|>Yes.",
    "助手：": "<think>\nHm.\n</think>\n<answer>\nYes.\n</answer>",
    ">>>all": "<think>Hm.</think>all\nYes.",
    "think>": "<think>\nHm.\n</think>\n\nYes.",
}


@pytest.mark.parametrize("recover", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_the_sample_of_each_format_is_read(format, recover):
    syntax = Syntax(format=FORMATS[format], tools=TOOLS, recover=recover)
    for pieces in ([SAMPLES[format]], SAMPLES[format]):
        assert collected(scan(syntax, pieces)) == ("", "", CALLS)


@pytest.mark.parametrize("reasoning_format", REASONING_FORMATS)
def test_the_sample_of_each_reasoning_format_is_read(reasoning_format):
    for pieces in ([REASONING_SAMPLES[reasoning_format]], REASONING_SAMPLES[reasoning_format]):
        reasoning, text, _ = collected(scan(Syntax(REASONING_FORMATS[reasoning_format]), pieces))
        assert (reasoning, text.rstrip()) == ("Hm.", "Yes.")

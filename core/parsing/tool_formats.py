"""Tables of the markup that each model family uses for tool calls and for reasoning.

`tokenization.detect` picks one entry of each table for a model. That entry then drives the parser, the grammar, and the
rendering of earlier calls where the chat template cannot render them.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from string import Template
from typing import Any

from omlx.core.parsing.arguments import JSON, BracketCodec
from omlx.core.parsing.json_schema import kind_of
from omlx.core.parsing.tags import TagCodec
from omlx.core.parsing.text_stream import prefix_of

Codec = BracketCodec | TagCodec

_MARKERS = re.compile(r"<[^<>\s$]+>?|\[[A-Z_]+\]|^(?:Action:|functools|>>>)")


@dataclass(frozen=True)
class ToolFormat:
    """One family's markup: `opening head arguments tail (separator head arguments tail)* closing`.

    Each piece is a shape (see `text_stream`). `other_heads` and `other_tails` are parsed but never written. So are
    `damaged_heads` and the alternative (opening, closing) pairs in `wrappers`, except under a grammar. `call_id` is the
    pattern for the ids of earlier calls in a prompt.
    """

    opening: str
    head: str
    codec: Codec = JSON
    tail: str = ""
    separator: str = "\n"
    closing: str = ""
    other_heads: tuple[str, ...] = ()
    other_tails: tuple[str, ...] = ()
    call_id: str = "call{index:05d}"
    damaged_heads: tuple[str, ...] = ()
    wrappers: tuple[tuple[str, str], ...] = ()

    @property
    def marker(self) -> str:
        """The text that calls start with, or "" if ordinary prose could contain that text."""
        first = prefix_of(self.opening or self.head)
        return first if "<" in first or first.isupper() else ""

    @property
    def markers(self) -> set[str]:
        """The tags that only ever open or close a call. Text with none of them may be an example."""
        shapes = (self.opening, self.head, *self.other_heads, self.tail, self.closing, *chain(*self.wrappers))
        return {marker for shape in shapes for marker in _MARKERS.findall(shape)}

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        written = (
            Template(self.head).substitute(name=name, index=index, id=f"call{index:05d}")
            + self._write_arguments(arguments)
            + self.tail
            for index, (name, arguments) in enumerate(calls)
        )
        return self.opening + self.separator.join(written) + self.closing

    def _write_arguments(self, arguments: Mapping[str, Any]) -> str:
        codec = self.codec
        if codec == JSON:
            return json.dumps(arguments, ensure_ascii=False)
        fields = []
        for key, value in arguments.items():
            before, after = codec.around(key, kind_of(value))
            is_raw = isinstance(value, str) and codec.raw_strings
            fields.append(before + (value if is_raw else json.dumps(value, ensure_ascii=False)) + after)
        return codec.opening + codec.separator.join(fields) + codec.closing


_NAMED = '{"name": "$name", "arguments": '


def _wrapped(opening: str, head: str, codec: Codec, tail: str, closing: str) -> ToolFormat:
    """Return a format in which each call has its own wrapper."""
    return ToolFormat(opening, head, codec, tail, f"{closing}\n{opening}", closing)


def _json_list(opening: str, closing: str = "", head: str = _NAMED) -> ToolFormat:
    """Return a format in which the calls form one JSON list."""
    return ToolFormat(opening + "[", head, JSON, "}", ", ", "]" + closing, other_tails=(', "id": "$id"}',))


def _invoke_xml(prefix: str, wrapper: str, hint: str = "") -> ToolFormat:
    tags = TagCodec(f'<{prefix}parameter name="$key"{hint}>', f"</{prefix}parameter>")
    head, tail = f'<{prefix}invoke name="$name">\n', f"\n</{prefix}invoke>"
    return ToolFormat(
        f"<{wrapper}>\n", head, tags, tail, "\n", f"\n</{wrapper}>", wrappers=(("<tool_call>", "</tool_call>"),)
    )


def _arg_tags(prefix: str) -> ToolFormat:
    tags = TagCodec(f"<{prefix}arg_key>$key</{prefix}arg_key>\n<{prefix}arg_value>", f"</{prefix}arg_value>")
    tag = f"<{prefix}tool_call>"
    return ToolFormat("", f"{tag}$name\n", tags, f"\n</{prefix}tool_call>", damaged_heads=(f"{tag} {tag}$name\n",))


def _deepseek(head: str, tail: str) -> ToolFormat:
    head, tail = "<｜tool▁call▁begin｜>" + head, tail + "<｜tool▁call▁end｜>"
    return ToolFormat("<｜tool▁calls▁begin｜>", head, JSON, tail, closing="<｜tool▁calls▁end｜>")


_LLAMA = '{"name": "$name", "parameters": '
_COHERE = '{"tool_name": "$name", "parameters": '
_PYTHON = BracketCodec("(", ")", "=", separator=", ")
_PARAMETER = TagCodec("<parameter=$key>", "</parameter>")
_MCP = "<server_name>tools</server_name>\n<tool_name>$name</tool_name>\n<arguments>\n"
_M3 = "]<]minimax[>["

FORMATS = {
    "hermes": _wrapped("<tool_call>\n", _NAMED, JSON, "}", "\n</tool_call>"),
    "qwen_xml": _wrapped(
        "<tool_call>\n",
        "<function=$name>\n",
        replace(_PARAMETER, frame=("\n", "\n")),
        "\n</function>",
        "\n</tool_call>",
    ),
    "seed": _wrapped("<seed:tool_call>\n", "<function=$name>\n", _PARAMETER, "\n</function>", "\n</seed:tool_call>"),
    "glm": _arg_tags(""),
    "longcat": _arg_tags("longcat_"),
    "hy3": ToolFormat(
        "<tool_calls:opensource>\n",
        "<tool_call:opensource>$name<tool_sep:opensource>\n",
        TagCodec("<arg_key:opensource>$key</arg_key:opensource>\n<arg_value:opensource>", "</arg_value:opensource>"),
        "\n</tool_call:opensource>",
        closing="\n</tool_calls:opensource>",
    ),
    "gemma4": ToolFormat("", "<|tool_call>call:$name", BracketCodec(quote='<|"|>', sorts_keys=True), "<tool_call|>"),
    "functiongemma": ToolFormat(
        "", "<start_function_call>call:$name", BracketCodec(quote="<escape>", sorts_keys=True), "<end_function_call>"
    ),
    "harmony": ToolFormat(
        "",
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
        separator="<|end|><|start|>assistant",
        other_heads=tuple(
            f"{route} {kind}<|message|>"
            for route in ("<|channel|>$id to=functions.$name", "to=functions.$name <|channel|>$id")
            for kind in ("", "$type", "<|constrain|> $type")
        ),
        damaged_heads=tuple(
            f"{start}to={namespace}$name $junk<|message|>"
            for start in ("<|channel|>$junk ", "")
            for namespace in ("functions.", "")
        ),
    ),
    "deepseek_v3": _deepseek("function<｜tool▁sep｜>$name\n```json\n", "\n```"),
    "deepseek_v31": _deepseek("$name<｜tool▁sep｜>", ""),
    "deepseek_v32": _invoke_xml("｜DSML｜", "｜DSML｜function_calls", ' string="$string"'),
    "deepseek_v4": _invoke_xml("｜DSML｜", "｜DSML｜tool_calls", ' string="$string"'),
    "deepseek_v41": _invoke_xml("｜DSML｜ ", "｜DSML｜ calls", ' string="$string"'),
    "kimi_k2": ToolFormat(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
        other_heads=("<|tool_call_begin|> $name:$index <|tool_call_argument_begin|>",),
        call_id="functions.{name}:{index}",
    ),
    "kimi_k3": ToolFormat(
        "<|close|>response<|sep|><|open|>tools<|sep|>",
        '<|open|>call tool="$name" index="$index"<|sep|>',
        TagCodec('<|open|>argument key="$key" type="$type"<|sep|>', "<|close|>argument<|sep|>"),
        "<|close|>call<|sep|>",
        closing="<|close|>tools<|sep|>",
    ),
    "minimax_m1": ToolFormat("<tool_calls>\n", _NAMED, JSON, "}", closing="\n</tool_calls>"),
    "minimax_m2": _invoke_xml("", "minimax:tool_call"),
    "minimax_m3": ToolFormat(
        f"{_M3}<tool_call>\n",
        f'{_M3}<invoke name="$name">',
        TagCodec(f"{_M3}<$key>", f"{_M3}</$key>", nesting=_M3),
        f"{_M3}</invoke>",
        closing=f"\n{_M3}</tool_call>",
    ),
    "mistral": ToolFormat(
        "", "[TOOL_CALLS]$name[ARGS]", other_heads=("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]", "[TOOL_CALLS]$name")
    ),
    "mistral_json": _json_list("[TOOL_CALLS] "),
    "llama": ToolFormat("", _LLAMA, JSON, "}", other_heads=("<|python_tag|> " + _LLAMA, "; " + _LLAMA)),
    "json": ToolFormat(
        "", _NAMED, JSON, "}", ",", wrappers=(("functools[", "]"), ("<|tool_call|> [", "] <|/tool_call|>"))
    ),
    "json_list": _json_list(""),
    "pythonic": ToolFormat(
        "[", "$name", _PYTHON, "", ", ", "]", wrappers=(("<|python_start|> [", "] <|python_end|>"),)
    ),
    "olmo3": ToolFormat("<function_calls>", "$name", _PYTHON, "", "\n", "</function_calls>"),
    "lfm2": ToolFormat("<|tool_call_start|>[", "$name", _PYTHON, "", ", ", "]<|tool_call_end|>"),
    "cohere": replace(
        _json_list("<|START_ACTION|>", "<|END_ACTION|>", '{"tool_call_id": "$index", ' + _COHERE[1:]),
        other_heads=(_COHERE,),
    ),
    "command_r": _json_list("Action:\n```json\n", "\n```", _COHERE),
    "apertus": _json_list("<|tools_prefix|>", "<|tools_suffix|>", '{"$name": '),
    "apriel": _json_list("<tool_calls>", "</tool_calls>"),
    "nemotron": _json_list("<TOOLCALL>", "</TOOLCALL>"),
    "granite": _json_list("<|tool_call|>"),
    "firefunction": _json_list("functools"),
    "internlm": _wrapped("<|action_start|><|plugin|>\n", _NAMED, JSON, "}", "<|action_end|>"),
    "gigachat3": _wrapped("<|message_sep|>\n\nfunction call<|role_sep|>\n", _NAMED, JSON, "}", ""),
    "gigachat31": _wrapped("<|function_call|>", _NAMED, JSON, "}", ""),
    "functionary31": ToolFormat("", "<function=$name>", JSON, "</function>"),
    "functionary32": ToolFormat("", "$name\n", separator=">>>", other_heads=(">>>$name\n",)),
    "minicpm": ToolFormat(
        "", '<function name="$name">', TagCodec('<param name="$key">', "</param>", ("<![CDATA[", "]]>")), "</function>"
    ),
    "mirothinker": replace(
        _wrapped("<use_mcp_tool>\n", _MCP, JSON, "\n</arguments>", "\n</use_mcp_tool>"),
        other_heads=(_MCP.replace("tools", "$id"),),
    ),
    "solar": ToolFormat(
        "<|tool_calls|>", "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>", JSON, "<|tool_call:end|>"
    ),
    "muse": replace(
        _invoke_xml("atem:", "atem:function_calls"),
        opening="",
        head=' to=$name<|message|><atem:function_calls>\n<atem:invoke name="$name">\n',
        separator="\n</atem:function_calls><|eom|><|start|>assistant",
        other_heads=('<atem:invoke name="$name">',),
    ),
}

# Formats that models of any family write instead of their native one.
_TOOL_USE = "<tool_use> <$id> $name </$id> <$id>"
FALLBACK_FORMATS = (
    FORMATS["qwen_xml"],
    _invoke_xml("", "function_calls"),
    ToolFormat("", _TOOL_USE, JSON, "</$id> </tool_use>"),
    ToolFormat("", _TOOL_USE, TagCodec("<$key>", "</$key>"), "</$id> </tool_use>"),
    ToolFormat("", '<tool_use name="$name">', JSON, "</tool_use>"),
    ToolFormat("", '<tool_use name="$name">', TagCodec('<parameter name="$key">', "</parameter>"), "</tool_use>"),
    ToolFormat("", "TOOL: $name ARGS:"),
)


@dataclass(frozen=True)
class ReasoningFormat:
    """One family's markup for reasoning, which lies between `opening` and `closing`.

    `answer` is the header of the answer, if the family has one. `framing` lists other markers that separate the parts
    of a reply and are dropped. The `damaged_` markers are parsed but never written.
    """

    opening: str
    closing: str
    answer: str = ""
    framing: tuple[str, ...] = ()
    damaged_openings: tuple[str, ...] = ()
    damaged_framing: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opening, self.closing, self.answer, *self.framing)

    @property
    def may_open_late(self) -> bool:
        """Whether reasoning can start after answer text. A `<think>` there is more likely to be a mention."""
        return bool(self.answer) or self.opening.startswith("<|")

    def opened_by(self, prompt: str) -> bool:
        return prompt[-200:].rstrip().endswith(self.opening.strip())

    def closed_by(self, prompt: str) -> bool:
        """Return whether the prompt ends by closing the reasoning.

        In channel formats every prompt ends with the closing marker, so only a whole empty block counts.
        """
        tail = prompt[-200:].rstrip()
        return tail.endswith(self.closing) and (not self.answer or self.opened_by(tail.removesuffix(self.closing)))


def _channels(thought: str, end: str, start: str, answer: str, *framing: str) -> ReasoningFormat:
    """Return a channel format, in which each part of the reply is a separate message."""
    return ReasoningFormat(thought, end + start, answer, (end, start, *framing))


THINK = ReasoningFormat("<think>", "</think>")

# The first entry whose key occurs in a chat template's source or output is chosen.
REASONING_FORMATS = {
    "<|channel|>": replace(
        _channels(
            "<|channel|>analysis<|message|>",
            "<|end|>",
            "<|start|>assistant",
            "<|channel|>final<|message|>",
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>$type<|message|>",
            "<|call|>",
            "<|return|>",
        ),
        damaged_openings=("<|channel|> analysis$junk<|message|>",),
        damaged_framing=("<|channel|>$junk<|message|>", "<|constrain|>$junk<|message|>", "<|message|>", "<|start|>"),
    ),
    "to=self": _channels(
        " to=self<|message|>", "<|eom|>", "<|start|>assistant", " to=user<|message|>", "to=commentary<|message|>"
    ),
    "<|begin|>assistant": _channels("<|think|>", "<|end|>", "<|begin|>assistant", "<|content|>"),
    "<|open|>response": ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|><|open|>response<|sep|>",
        "",
        ("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    "<|START_TEXT|>": ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>", "<|START_TEXT|>", ("<|END_TEXT|>",)),
    "<|START_RESPONSE|>": ReasoningFormat(
        "<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", ("<|END_RESPONSE|>",)
    ),
    "<channel|>": ReasoningFormat("<|channel>thought\n", "<channel|>", damaged_framing=("<channel|>", "<|channel>")),
    "[BEGIN FINAL RESPONSE]": ReasoningFormat(
        "Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]", "", ("[END FINAL RESPONSE]",)
    ),
    "[/THINK]": ReasoningFormat("[THINK]", "[/THINK]"),
    "</seed:think>": ReasoningFormat("<seed:think>", "</seed:think>"),
    "</mm:think>": ReasoningFormat("<mm:think>", "</mm:think>"),
    "</think:opensource>": ReasoningFormat("<think:opensource>", "</think:opensource>"),
    "</longcat_think>": ReasoningFormat("<longcat_think>", "</longcat_think>"),
    "<|inner_prefix|>": ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
    "助手：": replace(THINK, framing=("<answer>", "</answer>", "助手：")),
    ">>>all": replace(THINK, answer="all\n"),
    "think>": THINK,
}

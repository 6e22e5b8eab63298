"""Parses tool calls that a model writes as ad hoc JSON or YAML instead of in its native format.

`ToolCallParser` tries this last, and keeps the result only if the text has native markers or is the whole answer.
Nothing here streams, since the tool's name may come after its arguments.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import yaml

from omlx.core.parsing.arguments import JSON, LiteralParser, coerce_tree
from omlx.core.parsing.json_schema import Schema
from omlx.core.parsing.text_stream import SPACE, Malformed, Parse, TextStream

_NAMES = ("name", "tool", "tool_name", "function")
_ARGUMENTS = ("arguments", "parameters", "args", "input", "params")
_WRAPPERS = ("function", "tool_call", "tool_use")
_KEYS = (*_NAMES, *_ARGUMENTS, *_WRAPPERS, "id", "tool_call_id", "type")
_LIST = "tool_calls"
_JSON_STARTS = [f"{{{quote}{key}{quote}" for key in (*_KEYS, _LIST) for quote in "\"'"]
_ITEMS = [f"- {key}:" for key in _KEYS]
_LINE = re.compile(r"[^\n]*")

YAML_STARTS = ("name:", "tool:", "tool_name:", "tool_call:", "tool_use:", "function:", _LIST + ":")


def parse_fallback_calls(stream: TextStream, tools: Mapping[str, Schema], marked: bool) -> Parse[list[tuple[str, str]]]:
    """Return each call's name and JSON arguments. Only a call with markers around it may omit its arguments."""
    is_json = yield from stream.ahead("{")
    data = yield from (_json(stream) if is_json else _yaml(stream, tools))
    calls = data[_LIST] if isinstance(data, dict) and data.keys() == {_LIST} else data
    return [_call(each, tools, marked, is_json) for each in (calls if calls and isinstance(calls, list) else [calls])]


def _call(data: Any, tools: Mapping[str, Schema], marked: bool, is_json: bool) -> tuple[str, str]:
    if not isinstance(data, dict):
        raise Malformed
    while inner := next((data[key] for key in _WRAPPERS if isinstance(data.get(key), dict)), None):
        data = inner
    name = next((data[key] for key in _NAMES if key in data), None)
    if not isinstance(name, str) or name not in tools or data.keys() - {*_KEYS}:
        raise Malformed
    arguments = next((data[key] for key in _ARGUMENTS if key in data), None)
    if arguments in (None, "", []) and marked and not tools[name].required():
        return name, "{}"
    if isinstance(arguments, dict):
        with suppress(ValueError, TypeError, RecursionError):
            arguments = json.dumps(arguments, allow_nan=False) if is_json else coerce_tree(arguments, tools[name])
    if not isinstance(arguments, str):
        raise Malformed
    # A YAML escape can produce a lone surrogate.
    return name, _coerce_arguments(arguments.encode(errors="replace").decode(), tools[name])


def _json(stream: TextStream) -> Parse[dict[str, Any]]:
    if not (yield from stream.ahead(*_JSON_STARTS)):
        raise Malformed
    pieces: list[str] = []
    yield from LiteralParser(stream).value(pieces.append)
    with suppress(ValueError):
        return dict(json.loads("".join(pieces)))
    raise Malformed


def _yaml(stream: TextStream, tools: Mapping[str, Schema]) -> Parse[Any]:
    is_list = yield from stream.ahead(_LIST + ":", *_ITEMS)
    if not is_list and not (yield from stream.ahead(*YAML_STARTS)):
        raise Malformed
    yield from stream.take_while(SPACE)
    start = stream.position
    if stream.since(max(start - 1, 0)).isalnum():  # As in "filename:".
        raise Malformed
    while True:
        yield from stream.take_while(_LINE)
        end = stream.position
        gap = yield from stream.take_while(SPACE)
        indented = not gap.endswith("\n") and (yield from stream.peek())
        if not indented and not (yield from stream.ahead(*(_ITEMS if is_list else (key + ":" for key in _KEYS)))):
            break
    # YAML has no closing delimiter, so a block that ends at the token limit may be missing arguments.
    cut_short = stream.truncated and not (yield from stream.peek())
    stream.seek(end)
    block = stream.since(start) + "\n"
    if not cut_short and any(name in block for name in tools):
        with suppress(yaml.YAMLError, RecursionError, ValueError, OverflowError):
            # Aliases can expand a few lines to gigabytes.
            if not any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(block, yaml.BaseLoader)):
                return yaml.load(block, yaml.BaseLoader)
    raise Malformed


def _coerce_arguments(arguments: str, schema: Schema) -> str:
    stream, pieces = TextStream.from_text(arguments.strip()), list[str]()
    if not arguments.lstrip().startswith("{"):
        raise Malformed
    next(JSON.read(stream, schema, [], pieces.append), None)
    if stream.position < len(arguments.strip()):
        raise Malformed
    return "".join(pieces) + "}"

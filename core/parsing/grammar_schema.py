"""Prepares a request's JSON Schema for `grammar`: rewrites it for llguidance, or names the part that is unsupported."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from llguidance import LLMatcher

from omlx.core.parsing.json_schema import Schema, type_name

_WHITESPACE = {"whitespace_pattern": r" |\n[ \t]{0,24}"}
# Keywords whose value is one schema, a list of schemas, or a mapping of names to schemas.
_SINGLE = ("items", "additionalProperties", "propertyNames", "not", "contains", "if", "then", "else")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_TABLES = ("properties", "patternProperties", "$defs", "definitions")
# These keywords only contain other schemas, so an error under one of them has a deeper cause.
_CONTAINERS = ("$ref", "anyOf", "allOf", "prefixItems", "items", "additionalProperties", *_TABLES)
# llguidance rejects other formats, although JSON Schema treats a format as an annotation.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# Pydantic and Zod emit these, which constrain nothing.
_NO_OPS = {"uniqueItems": False, "propertyNames": {"type": "string"}}
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_MAX_TRIALS = 200


class Unenforceable(Exception):
    """No grammar can enforce a part of a schema. The message names the part and the reason."""


def as_lark(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _WHITESPACE})


def grammar_error(grammar: str) -> str:
    """Return llguidance's reason for rejecting a grammar, on one line, or "" if the grammar is valid."""
    error = LLMatcher.validate_grammar(grammar)
    # For a bad regex, the cause comes after several lines that point at the error.
    line = match[1] if (match := re.search(r"^error: (.*)", error, re.MULTILINE)) else error.partition("\n")[0]
    if "coerce_one_of" in line:
        return "the options of oneOf may overlap, so write it as anyOf"
    return re.sub(r"^(at \d+\(\d+\): |failed to compile JSON schema: )+", "", line)[:300].rstrip(".")


def normalise(node: Any, root: Mapping[str, Any]) -> Any:
    """Return an equivalent schema with standard type names and without keywords that constrain nothing."""
    if not isinstance(node, Mapping):
        return node
    result = {key: value for key, value in node.items() if key not in _NO_OPS or value != _NO_OPS[key]}
    result = {key: value for key, value in result.items() if not key.startswith("x-")}
    for key in result.keys() & _COUNTS:
        result[key] = int(result[key]) if isinstance(result[key], float) and result[key].is_integer() else result[key]
    # Zod 3 writes an optional value as anyOf [{"not": {}}, value].
    if isinstance(result.get("anyOf"), list):
        result["anyOf"] = [each for each in result["anyOf"] if each != {"not": {}}]
    if "type" in result:
        written = result["type"] if isinstance(result["type"], list) else [result["type"]]
        kinds = [type_name(each) or each for each in written] + ["null"] * (result.get("nullable") is True)
        result["type"] = kinds if kinds[1:] else next(iter(kinds), [])
    if "format" in result and (result["format"] not in _FORMATS or result.get("type") in ("integer", "number")):
        del result["format"]
    if "oneOf" in result and "anyOf" not in result and _are_exclusive(result["oneOf"], root):
        result["anyOf"] = result.pop("oneOf")
    for key, value in result.items():
        if key in _SINGLE:
            result[key] = normalise(value, root)
        elif key in _LISTS and isinstance(value, list):
            result[key] = [normalise(each, root) for each in value]
        elif key in _TABLES and isinstance(value, Mapping):
            result[key] = {name: normalise(each, root) for name, each in value.items()}
    return result


def check_enforceable(schema: Mapping[str, Any]) -> None:
    """Raise Unenforceable if llguidance rejects the schema, with a keyword's path if one keyword is the cause."""
    if not (problem := grammar_error(f"start: {as_lark(schema)}")):
        return
    for _, (path, node) in zip(range(_MAX_TRIALS), _subschemas(schema, ""), strict=False):
        for key in (key for key in node if key not in _CONTAINERS):
            alone = {name: node[name] for name in ("type", key) if name in node}
            if grammar_error(f"start: {as_lark(alone)}") == problem:
                raise Unenforceable(f"{path}{key} ({problem})")
    raise Unenforceable(problem)


def _subschemas(node: Any, path: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the schema and every schema inside it, each with its path."""
    if not isinstance(node, Mapping):
        return
    if node.keys() - {"type", "description", "title"} or not type_name(node.get("type", "string")):
        yield path, node
    for key, value in node.items():
        if key in _SINGLE:
            yield from _subschemas(value, f"{path}{key}.")
        elif key in _LISTS and isinstance(value, list):
            for number, each in enumerate(value):
                yield from _subschemas(each, f"{path}{key}[{number}].")
        elif key in _TABLES and isinstance(value, Mapping):
            for name, each in value.items():
                yield from _subschemas(each, f"{path}{key}.{name}.")


def _are_exclusive(options: Any, root: Mapping[str, Any]) -> bool:
    """Return whether the options form a discriminated union: each requires its own constant under the same key."""
    if not (isinstance(options, list) and options):
        return False
    schemas = [Schema(option, root) for option in options]
    for key in set.intersection(*(schema.required() for schema in schemas)):
        branches = [branch for schema in schemas for branch in schema.member(key).branches()]
        tags = [
            repr(tag) for each in branches for tag in ([each["const"]] if "const" in each else each.get("enum") or ())
        ]
        if all(each.keys() & {"const", "enum"} for each in branches) and len(set(tags)) == len(tags):
            return True
    return False

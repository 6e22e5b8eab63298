"""Looks up types and properties in a tool's JSON Schema, tolerating schemas that are invalid or circular.

The codecs use it to type arguments, `grammar` to constrain them, and `tokenization` to order them in a prompt.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

_KINDS = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
# Type names from Gemini's schemas, Python annotations and hand-written tools, in lower case.
_TYPE_ALIASES = {
    "string": r"str(ing)?|text",
    "integer": r"u?int(eger|\d+)?|long",
    "number": r"number|float(\d+)?|double|decimal",
    "boolean": r"bool(ean)?",
    "array": r"array|list|tuple|set|sequence",
    "object": r"object|dict|map(ping)?",
    "null": r"null|none(type)?",
}
# Alternatives can multiply exponentially, so both they and the references followed are capped.
_MAX_BRANCHES = _MAX_REFERENCES = 256
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
# Keywords that do not constrain a value.
ANNOTATIONS = {
    *("title", "description", "default", "examples", "example", "deprecated", "nullable", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "discriminator", "$schema", "$comment", "$id"),
}
_KEYWORDS = {
    *("type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if", "pattern", "format", "multipleOf"),
    *("properties", "patternProperties", "additionalProperties", "propertyNames", "required", "items", "prefixItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"),
}
# The keys under which vendors' response formats and tool definitions keep their schema.
_WRAPPERS = (
    *("response_format", "json_schema", "schema", "text", "format"),
    *("function", "parameters", "input_schema", "inputSchema"),
)


def unwrap_schema(value: Any) -> dict[str, Any] | None:
    """Return the schema in a value, which may wrap it as `{"schema": ...}` does. None if it would enforce nothing."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    while isinstance(value, dict):
        keywords = value.keys() & _KEYWORDS
        if value.get("type") in ("json_schema", "function"):
            keywords.discard("type")
        if keywords - {"format"} or isinstance(value.get("format"), str):
            return value
        value = next((value[key] for key in _WRAPPERS if isinstance(value.get(key), dict)), None)
    return None


def type_name(written: object) -> str | None:
    """Return JSON Schema's name for a type that is written as `INTEGER`, `int` or `List[str]`."""
    word = re.split(r"[\s,<\[]", written.strip().lower())[0] if isinstance(written, str) else ""
    return next((name for name, pattern in _TYPE_ALIASES.items() if re.fullmatch(pattern, word)), None)


def kind_of(value: object) -> str:
    return _KINDS.get(type(value), "null")


@dataclass(frozen=True)
class Schema:
    """One node of a schema, with the root that its `$ref`s point into."""

    node: Any = None
    root: Any = None

    @classmethod
    def of(cls, root: Mapping[str, Any]) -> "Schema":
        return cls(root, root)

    def branches(self) -> list[Mapping[str, Any]]:
        """Return the alternatives that a value may match, with references resolved and at most one type each."""
        return list(islice(self._branches(self.node, frozenset(), count()), _MAX_BRANCHES))

    def kinds(self) -> set[str]:
        """Return the allowed JSON types, counting integers as numbers. An empty set means any type."""
        kinds: set[str] = set()
        for branch in self.branches():
            if isinstance(kind := branch.get("type"), str):
                kinds.add("number" if kind == "integer" else kind)
            elif values := [branch["const"]] if "const" in branch else _as_list(branch.get("enum")):
                kinds.update(map(kind_of, values))
            elif branch.keys() & {"properties", "items"}:
                kinds.add("object" if "properties" in branch else "array")
            else:
                return set()
        return kinds

    def properties(self) -> dict[str, "Schema"]:
        """Return the properties of all branches. A key that several branches define may match any definition."""
        nodes: dict[str, list[Any]] = {}
        for each in (branch.get("properties") for branch in self.branches()):
            for key, node in each.items() if isinstance(each, Mapping) else ():
                nodes.setdefault(key, []).append(node)
        return {key: Schema({"anyOf": each} if each[1:] else each[0], self.root) for key, each in nodes.items()}

    def member(self, key: str) -> "Schema":
        return self.properties().get(key) or self._under("additionalProperties")

    def item(self) -> "Schema":
        return self._under("items")

    def required(self) -> set[str]:
        """Return the keys that every object branch requires."""
        objects = [branch for branch in self.branches() if branch.get("type") in (None, "object")]
        first, *others = [{*map(str, _as_list(branch.get("required")))} for branch in objects] or [set()]
        return first.intersection(*others)

    def is_valid(self, value: Any) -> bool:
        """Return whether the value matches. A schema that cannot be applied accepts every value."""
        from jsonschema import Draft202012Validator  # Slow to import.
        from referencing import Registry

        try:
            # Without an empty registry, the validator would fetch remote references.
            return bool(Draft202012Validator(self.root, registry=Registry()).evolve(schema=self.node).is_valid(value))
        except Exception:  # noqa: BLE001 (a wrong schema can raise anything)
            return True

    def ordered(self, value: Any) -> Any:
        """Return the value with its keys in the schema's order, followed by unknown keys sorted, at every depth."""
        if isinstance(value, list):
            item = self.item()
            return [item.ordered(each) for each in value]
        if isinstance(value, dict):
            known = self.properties()
            keys = [key for key in known if key in value] + sorted(value.keys() - known.keys())
            return {key: known.get(key, Schema()).ordered(value[key]) for key in keys}
        return value

    def _under(self, keyword: str) -> "Schema":
        return Schema(next((branch[keyword] for branch in self.branches() if keyword in branch), None), self.root)

    def _branches(self, node: Any, followed: frozenset[str], visits: Iterator[int]) -> Iterator[Mapping[str, Any]]:
        if not isinstance(node, Mapping):
            yield {}
            return
        branches: list[Mapping[str, Any]] = [{key: value for key, value in node.items() if key not in _COMBINERS}]
        written = node.get("type")
        if kinds := [type_name(each) or each for each in (written if isinstance(written, list) else [written]) if each]:
            branches = [{**branches[0], "type": kind} for kind in kinds]
        # A value must fit one option of each group.
        groups = [
            *([part] for part in _as_list(node.get("allOf"))),
            _as_list(node.get("anyOf")),
            _as_list(node.get("oneOf")),
        ]
        if isinstance(pointer := node.get("$ref"), str):
            if pointer in followed or next(visits) >= _MAX_REFERENCES:
                return
            groups, followed = [*groups, [self._resolve(pointer)]], followed | {pointer}
        for group in filter(None, groups):
            options = [branch for option in group for branch in self._branches(option, followed, visits)]
            merged = (_merged(branch, option) for branch in branches for option in options)
            branches = [*islice((branch for branch in merged if branch is not None), _MAX_BRANCHES)]
        yield from branches
        if node.get("nullable") is True:
            yield {"type": "null"}

    def _resolve(self, pointer: str) -> Any:
        node = self.root
        for part in pointer.split("/")[1:]:
            node = node.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
        return node


def _merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return a branch with the constraints of both, or None if their types conflict."""
    merged = {**first, **second}
    for key in first.keys() & second.keys():
        ours, theirs = first[key], second[key]
        if ours == theirs or key in ANNOTATIONS:
            continue
        if key == "type":
            if {str(ours), str(theirs)} != {"integer", "number"}:
                return None
            merged[key] = "integer"
        elif key == "properties" and isinstance(ours, Mapping) and isinstance(theirs, Mapping):
            both = {name: {"allOf": [ours[name], theirs[name]]} for name in ours.keys() & theirs.keys()}
            merged[key] = {**ours, **theirs, **both}
        elif key == "required":
            merged[key] = [*_as_list(ours), *_as_list(theirs)]
        else:
            merged["allOf"] = [*_as_list(first.get("allOf")), *_as_list(merged.get("allOf")), {key: ours}]
    return merged


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []

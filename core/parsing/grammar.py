"""Writes the grammar for a constrained reply, in llguidance's dialect of Lark.

A request's tools, tool choice and response schema go in, and grammar text for `GrammarMatcher` comes out, before the
request is queued. The grammar is built from the same `Syntax` as the scanner, which can therefore parse every reply
that the grammar allows.
"""

import functools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from omlx.core.errors import InvalidRequest
from omlx.core.parsing.arguments import JSON
from omlx.core.parsing.grammar_schema import Unenforceable, as_lark, check_enforceable, grammar_error, normalise
from omlx.core.parsing.json_schema import ANNOTATIONS, Schema, unwrap_schema
from omlx.core.parsing.scanner import Syntax
from omlx.core.parsing.text_stream import split_shape
from omlx.core.types.conversation import Conversation, Tool

# no_forcing lets a marker be one token or several. Whitespace is bounded because small models loop on it.
_PREAMBLE = r"""%llguidance {"no_forcing": true}
ANY: /(?s:.*)/
SPACE: /[ \n]/
LETTER: /[A-Za-z0-9_]/
DIGIT: /[0-9]/
gap: SPACE{0,12}
"""
# A placeholder for the tool's name, at which a head is split.
_NAME = "\U0010fffd"
_HOLES = {"$id": "LETTER{1,24}", "$type": "LETTER{1,8}", "$index": "DIGIT{1,4}"}
_OBJECT_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_STRING_KEYWORDS = ANNOTATIONS | {"type", "enum", "const", "pattern", "minLength", "maxLength", "format"}
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[!#-;=?-\[\]_a-z~]+",
}


def write_grammar(conversation: Conversation, syntax: Syntax, may_think: bool) -> str:
    """Return the grammar of a reply. `may_think` lets the reply open reasoning that the prompt has not opened."""
    grammar, reasoning = _Grammar(syntax), syntax.reasoning
    required = conversation.tool_choice == "required"
    tools = [tool for tool in conversation.tools if tool.name in syntax.tools]
    single = not conversation.parallel_tool_calls or conversation.required_tool is not None
    thought = grammar.rule(f"ANY {_string(reasoning.closing)}", lazy=True)
    optional = f"(gap ({_shape(reasoning.opening)} {thought} | {_shape(reasoning.closing)}))?" * may_think
    prefix = thought if syntax.starts_thinking else optional
    if not syntax.tools:
        answers = []
    elif syntax.late_calls and not required:
        return grammar.finish(grammar.text_then_calls(tools, single, thought, may_think))
    else:
        answers = [grammar.calls(tools, single)]
    if conversation.schema is not None and not required:
        answers.append(f"{_shape(reasoning.answer)} {grammar.rule(_answer_json(conversation.schema))}")
    elif not required:
        # The first character distinguishes text from a call or from reasoning.
        firsts = (syntax.format.opening + syntax.format.head).strip()[0] + reasoning.opening[0] * may_think
        answers.append(f"{_shape(reasoning.answer)} ANY" if reasoning.answer else rf"/[^\s{re.escape(firsts)}](?s:.*)/")
    return grammar.finish(f"{prefix} gap ({' | '.join(answers)})")


class _Grammar:
    """Collects the rules of one grammar. Methods return Lark expressions."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._format = syntax.format
        self._rules: list[str] = []
        self._names: dict[tuple[str, bool], str] = {}

    def rule(self, body: str, lazy: bool = False) -> str:
        """Add a rule and return its name. Equal rules are shared, since llguidance allows about 65,000 symbols."""
        if (body, lazy) not in self._names:
            name = self._names[body, lazy] = f"rule{len(self._rules)}"
            self._rules.append(f"{name}{'[lazy]' * lazy}: {body.strip() or _string('')}")
        return self._names[body, lazy]

    def finish(self, start: str) -> str:
        return _PREAMBLE + "\n".join((f"start: {start}", *self._rules))

    def text_then_calls(self, tools: Sequence[Tool], single: bool, thought: str, may_think: bool) -> str:
        """Match free text, followed by calls if their marker appears."""
        reasoning, marker = self._syntax.reasoning, self._format.marker

        def answer(text: str) -> str:
            return f"({self.rule(text)} | {self.rule(f'({text}) {_string(marker)}', lazy=True)} {calls})"

        calls = self.calls(tools, single, marker)
        if not may_think:
            return f"{thought * self._syntax.starts_thinking} {answer('ANY')}"
        self._rules.append(rf"OPENED: /\s*/ {_string(reasoning.opening.strip())} ANY")
        self._rules.append("UNOPENED: ANY & ~OPENED")
        thought = self.rule(f"OPENED {_string(reasoning.closing)}", lazy=True)
        return f"{thought} {answer('ANY')} | {answer('UNOPENED')}"

    def calls(self, tools: Sequence[Tool], single: bool, written: str = "") -> str:
        """Match one or more calls. `written` is the start of the first call, if an earlier rule has matched it."""
        fmt = self._format
        tail = self.rule(_either(map(_shape, (fmt.tail, *fmt.other_tails))))
        arguments = {tool.name: self.rule(self._arguments(tool)) for tool in tools}

        @functools.cache
        def named(endings: tuple[str, ...]) -> str:
            """Match a tool's name, then one of these endings of a head, then that tool's arguments."""
            # A head may give the name twice.
            parts = [[self.rule(part) for part in ending.split(_letters(_NAME))] for ending in endings]

            def ending(name: str) -> str:
                return self.rule(" | ".join(f" {_letters(name)} ".join(each) for each in parts))

            return self._trie({name: f"{ending(name)} {rule}" for name, rule in arguments.items()})

        def any_call(heads: list[str]) -> str:
            """Match one call to any tool. Each part of a head is written once, instead of once for each tool."""
            endings: dict[str, list[str]] = {}
            for head in heads:
                start, _, ending = _shape(head, _NAME).partition(_letters(_NAME))
                endings.setdefault(start, []).append(ending)
            options = [f"{start} {named(tuple(each))}" for start, each in endings.items()]
            return self.rule(f"{_either(options)} gap {tail}")

        heads = [fmt.head, *fmt.other_heads]
        starts = [f"{fmt.opening} {head}".lstrip() for head in heads]
        first = any_call([start.removeprefix(written) for start in starts if start.startswith(written)])
        more = "" if single else f"({_shape(fmt.separator)} {any_call(heads)})*"
        ending = _either(["", *map(_shape, self._syntax.reasoning.framing)])
        return self.rule(f"{first} {more} {_shape(' ' + fmt.closing)} gap {ending}")

    def _trie(self, rests: Mapping[str, str]) -> str:
        """Match any key and then its value. Common prefixes share a rule, so few rules are active at a time."""
        groups: dict[str, dict[str, str]] = {}
        for key, rest in rests.items():
            groups.setdefault(key[:1], {})[key] = rest
        options = []
        for group in groups.values():
            start = os.path.commonprefix([*group])  # noqa: RUF071 (it is text, not a path)
            rest = (
                self._trie({key[len(start) :]: each for key, each in group.items()}) if len(group) > 1 else group[start]
            )
            options.append(f"{_letters(start)} {rest}")
        return self.rule(_either(options))

    def _arguments(self, tool: Tool) -> str:
        """Match a tool's arguments. If the schema is unenforceable and the tool is not strict, enforce only types."""
        schema = {**normalise(tool.parameters or {"properties": {}}, tool.parameters), "type": "object"}
        if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
            schema.setdefault("additionalProperties", False)
        trial = _Grammar(self._syntax)
        try:
            if problem := grammar_error(trial.finish(trial._object(schema))):
                check_enforceable(schema)
                raise Unenforceable(problem)
        except Unenforceable as error:
            if tool.strict:
                advice = "Take that part out, or set strict to false."
                problem = f"The tool {tool.name!r} cannot be strict: {error}. {advice}"
                raise InvalidRequest(problem, "tools", quoted=str(error)) from error
            schema = _types_only(Schema.of(schema))
        return self._object(schema)

    def _object(self, root: Mapping[str, Any]) -> str:
        if self._format.codec == JSON:
            return self.rule(as_lark(root))
        whole = Schema.of(root)
        options = [Schema(branch, root) for branch in whole.branches() or [{}]]
        for key in whole.properties():
            # The parser types a raw value before the other arguments show which alternative applies.
            if len({"string" in each.member(key).kinds() for each in options if key in each.properties()}) > 1:
                raise _unsupported(f"anyOf, where {key!r} is a string in only some of its alternatives")
        return _either(self._fields(each, root) for each in options)

    def _fields(self, schema: Schema, root: Mapping[str, Any]) -> str:
        codec = self._format.codec
        if unknown := schema.node.keys() - _OBJECT_KEYWORDS:
            raise _unsupported(min(unknown))
        if schema.required() - schema.properties().keys():
            raise _unsupported("a required key that is not among its properties")
        # Built from the last field backwards. `first` matches the fields with no leading separator, and `rest` with
        # one.
        first = rest = self.rule("")
        members = schema.properties()
        for key in reversed(sorted(members) if codec.sorts_keys else members):
            field = self.rule(" | ".join(self._field(key, branch, root) for branch in members[key].branches() or [{}]))
            optional = key not in schema.required()
            first = self.rule(f"{field} {rest}" + f" | {first}" * optional)
            rest = self.rule(f"{self.rule(_shape(codec.separator))} {field} {rest}" + f" | {rest}" * optional)
        return f"{_shape(codec.opening)} {first} {_shape(codec.closing)}"

    def _field(self, key: str, branch: Mapping[str, Any], root: Mapping[str, Any]) -> str:
        codec = self._format.codec
        kind = min(Schema(branch, root).kinds() or {"string" if not branch.keys() - ANNOTATIONS else "object"})
        if codec.raw_strings and kind != "string" and "string" in Schema(branch, root).kinds():
            return " | ".join(self._field(key, {"const": value}, root) for value in branch["enum"])
        head, after = codec.around("$name", kind)
        shape = f"{_shape(head.rstrip(), _NAME)} {_letters(head[len(head.rstrip()) :])}"
        before = f" {self.rule(_letters(key))} ".join(map(self.rule, shape.split(_letters(_NAME))))
        after = after.replace("$name", key)
        if kind != "string" or not codec.raw_strings:
            nested = json.loads(json.dumps([branch, root]).replace('"$ref": "#', '"$ref": "#/$defs/root'))
            value = self.rule(as_lark({**nested[0], "$defs": {"root": nested[1]}}))
            if kind == "boolean" and not branch.keys() & {"enum", "const"}:
                value = _either([value, '"True"', '"False"'])
            return f"{before} {value} {self.rule(_letters(after))}"
        # The parser ends a value at its closing tag, with or without the padding before the tag.
        closer = after.lstrip()
        if limits := _string_limits(branch, key):
            self._rules.append(f"VALUE{len(self._rules)}: {limits} & ~(ANY {_string(closer)} ANY)")
            return f"{before} {self.rule(f'VALUE{len(self._rules) - 1} {_string(after)}', lazy=True)}"
        return f"{before} {self.rule(f'ANY {_string(closer)}', lazy=True)}"


def _string_limits(schema: Mapping[str, Any], key: str) -> str:
    if unknown := schema.keys() - _STRING_KEYWORDS:
        raise _unsupported(f"properties.{key}.{min(unknown)}")
    limits = []
    if (values := [schema["const"]] if "const" in schema else schema.get("enum")) is not None:
        if not isinstance(values, list) or not (words := [value for value in values if isinstance(value, str)]):
            raise _unsupported("an enum that lists no string")
        limits.append(_either(map(_string, words)))
    if "minLength" in schema or "maxLength" in schema:
        limits.append(f"/(?s:.{{{_count(schema.get('minLength', 0))},{_count(schema.get('maxLength', ''))}}})/")
    if "format" in schema:
        if schema["format"] not in _STRING_FORMATS:
            raise _unsupported(f"properties.{key}.format")
        limits.append(f"/{_STRING_FORMATS[schema['format']]}/")
    if isinstance(pattern := schema.get("pattern"), str):
        limits.append(_either(map(_search_regex, _alternatives(pattern))))
    return " & ".join(limits)


def _alternatives(pattern: str) -> list[str]:
    """Split a regex at its top-level `|`, since each alternative has its own anchors."""
    parts, depth = [""], 0
    for piece in re.findall(r"\\.|\[(?:\\.|[^\]])*+\]|.", pattern, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    return parts


def _search_regex(pattern: str) -> str:
    """Match any text that contains the pattern, which is how JSON Schema applies one."""
    body = re.sub(r"\\.|[/\n]", lambda match: {"/": r"\/", "\n": r"\n"}.get(match[0], match[0]), pattern)
    anchored = body.endswith("$") and not body.endswith(r"\$")
    regex = f"/(?:{body.removeprefix('^')[: -1 if anchored else None]})/"
    return f"({'ANY' * (not body.startswith('^'))} {regex} {'ANY' * (not anchored)})"


def _count(value: object) -> object:
    if value != "" and not isinstance(value, int):
        raise _unsupported(f"a length of {value!r}")
    return value


def _types_only(schema: Schema) -> dict[str, Any]:
    known = {"string", "number", "boolean", "array", "object", "null"}
    kinds = {key: sorted(member.kinds() & known) for key, member in schema.properties().items()}
    properties = {key: {"type": kinds[key]} if kinds[key] else {} for key in kinds}
    return {"type": "object", "properties": properties, "required": sorted(schema.required() & kinds.keys())}


def _answer_json(given: Mapping[str, Any]) -> str:
    schema = unwrap_schema(dict(given)) or given
    try:
        # Clients ask for any JSON with a schema that is empty or has only annotations.
        if schema is given and given.keys() - ANNOTATIONS:
            raise Unenforceable("it has no keyword of JSON Schema, such as type or properties")
        check_enforceable(schema := normalise(schema, schema))
    except Unenforceable as error:
        advice = "Take that part out, and check the reply for it yourself."
        raise InvalidRequest(
            f"The schema cannot be enforced: {error}. {advice}", "response_format", str(error)
        ) from error
    return as_lark(schema)


def _unsupported(what: str) -> Unenforceable:
    return Unenforceable(f"this model's tool-call format cannot enforce {what}")


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _letters(text: str) -> str:
    """Match text with one lexeme per character. The lexer never backtracks, so longer lexemes would shadow others."""
    return " ".join(map(_string, text))


def _shape(shape: str, name: str = "") -> str:
    """Match a shape. Whitespace is optional, except for a space between two words."""
    parts = []
    atoms = split_shape(shape)
    for before, atom, after in zip(("", *atoms), atoms, (*atoms[1:], ""), strict=False):
        if atom.isspace():
            parts.append('" "' if atom == " " and before[-1:].isalpha() and after.lstrip("$")[:1].isalpha() else "gap")
        else:
            parts.append(_HOLES.get(atom) or _letters(name if atom == "$name" else atom) + " gap" * (atom == "{"))
    return " ".join(parts)


def _either(options: Iterable[str]) -> str:
    return "(" + " | ".join(option.strip() or '""' for option in options) + ")"

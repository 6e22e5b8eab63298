"""Schemas as clients write them: how grammars enforce them, and how unenforceable ones are rejected."""

import json
import uuid
from datetime import datetime
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from omlx.core.errors import InvalidRequest
from omlx.core.parsing.tool_formats import FORMATS
from omlx.core.types.conversation import Conversation, Message, Tool
from support.chat import chat_model, collected, play, spelled, tool
from support.models import CHATML
from support.templates import HARMONY, HARMONY_MARKERS

KINDS = {"all": "boolean", "limit": "integer", "mode": "string", "path": "string", "text": "string"}
TAG_FORMATS = ["qwen_xml", "glm", "minimax_m2", "deepseek_v41", "longcat"]


def reply_to(chat, **options):
    conversation = Conversation((Message("user", "Hello"),), **options)
    return chat.output_parser(conversation, chat.prompt(conversation))


def is_allowed(reply, text):
    for token in spelled(text):
        if (mask := reply.token_mask()) is not None and not mask[token]:
            return False
        reply.feed(token)
    return True


@pytest.mark.parametrize("format", ["harmony", "hermes", "gemma4", "muse", "deepseek_v41"])
def test_five_hundred_tools_fit_one_grammar(format):
    chat = chat_model(HARMONY, HARMONY_MARKERS) if format == "harmony" else chat_model(CHATML, tool_parser=format)
    tools = tuple(
        tool(f"mcp__server{n % 7}__tool_{n}", n == 499, **{f"{key}_{n}": kind for key, kind in KINDS.items()})
        for n in range(500)
    )
    calls = [(tools[-1].name, {"all_499": True, "limit_499": 1, "mode_499": "b", "path_499": "a", "text_499": "c"})]
    reply = reply_to(chat, tools=tools)
    assert collected(play(reply, chat.encode(FORMATS[format].write(calls))))[2] == calls


@pytest.mark.parametrize("format", TAG_FORMATS)
def test_a_strict_call_holds_to_any_of(format):
    chat = chat_model(CHATML, tool_parser=format)
    size = {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "string", "enum": ["auto"]}, {"type": "null"}]}
    tools = (tool("resize", strict=True, size=size),)
    for value, fits in [(3, True), ("auto", True), (None, True), (0, False), ("big", False), ([], False)]:
        text = FORMATS[format].write([("resize", {"size": value})])
        assert is_allowed(reply_to(chat, tools=tools), text) == fits
        if fits:
            assert collected(play(reply_to(chat, tools=tools), spelled(text)))[2] == [("resize", {"size": value})]


@pytest.mark.parametrize("format", TAG_FORMATS)
def test_a_strict_call_takes_the_arguments_of_one_option(format):
    chat = chat_model(CHATML, tool_parser=format)
    options = [tool("", path="string").parameters, tool("", line="integer").parameters]
    tools = (Tool("open", "", {"anyOf": [each | {"additionalProperties": False} for each in options]}, strict=True),)
    for arguments, fits in [({"path": "a"}, True), ({"line": 1}, True), ({}, False), ({"line": "x"}, False)]:
        assert is_allowed(reply_to(chat, tools=tools), FORMATS[format].write([("open", arguments)])) == fits


@pytest.mark.parametrize(
    ("kind", "written", "value"),
    [
        ({"allOf": [{"type": "integer"}, {"minimum": 0}]}, "12", 12),
        ({"allOf": [{"type": "string"}], "description": "A name."}, "12", "12"),
        ({"type": "int"}, "12", 12),
        ({"type": "STRING"}, "true", "true"),
        ({"type": "str"}, "12", "12"),
        ({"type": "bool"}, "true", True),
        ({"type": ["string", "null"]}, "12", "12"),
    ],
)
def test_an_argument_is_typed_however_its_type_is_spelt(kind, written, value):
    reply = reply_to(chat_model(CHATML, tool_parser="qwen_xml"), tools=(tool("set", x=kind),))
    text = FORMATS["qwen_xml"].write([("set", {"x": written})])
    assert collected(play(reply, spelled(text)))[2] == [("set", {"x": value})]


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ({"format": "date", "readOnly": True, "x-order": 1}, "2020-01-31", "2020-13-01"),
        ({"format": "date-time"}, "2020-01-31T10:00:00Z", "2020-01-31 10"),
        ({"format": "uuid"}, str(uuid.UUID(int=5)), "5x"),
        ({"format": "uri", "maxLength": 20.0}, "https://a.test/b?c", "no scheme"),
        ({"format": "email"}, "a.b@c.test", "a b"),
        ({"pattern": "^a|(b|[|c])$"}, "ax", "xa"),
        ({"anyOf": [{"not": {}}, {"type": "string", "enum": ["a"]}]}, "a", "b"),
    ],
)
def test_a_strict_raw_string_holds_to_its_keywords(kind, good, bad):
    chat, tools = chat_model(CHATML, tool_parser="qwen_xml"), (tool("set", True, x={"type": "string"} | kind),)
    texts = (FORMATS["qwen_xml"].write([("set", {"x": value})]) for value in (good, bad))
    assert [is_allowed(reply_to(chat, tools=tools), text) for text in texts] == [True, False]


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=0, le=9)]


class Dog(BaseModel):
    kind: Literal["dog"]


class Home(BaseModel):
    id: uuid.UUID
    built: datetime
    rooms: dict[str, float]
    corner: tuple[int, int]
    key: bytes | None
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


def test_pydantics_everyday_output_is_enforced():
    home = Home(
        id=uuid.UUID(int=1),
        built="2020-01-02T03:04:05Z",
        rooms={"a": 1.5},
        corner=(1, 2),
        key=None,
        pet={"kind": "dog"},
    )
    chat, text = chat_model(CHATML), home.model_dump_json()
    answer = collected(play(reply_to(chat, schema=Home.model_json_schema()), spelled(text)))[1]
    assert json.loads(answer) == json.loads(text)
    assert not is_allowed(reply_to(chat, schema=Home.model_json_schema()), text.replace("dog", "cat"))


class Tagged(BaseModel):
    tags: set[str]


@pytest.mark.parametrize(
    ("schema", "part"),
    [
        (Tagged.model_json_schema(), "properties.tags.uniqueItems"),
        (tool("", n="Maybe[int]").parameters, "properties.n.type"),
        (
            tool("", all={"items": {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, "type": "array"}).parameters,
            "as anyOf",
        ),
        (tool("", to={"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z.]+$"}).parameters, "properties.to.pattern"),
        (tool("", all={"type": "array", "items": {"not": {"const": 1}}}).parameters, "properties.all.items.not"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_part(schema, part):
    for options in ({"schema": schema}, {"tools": (Tool("save", "", schema, strict=True),)}):
        with pytest.raises(InvalidRequest, match=f"{part}.* Take that part out"):
            reply_to(chat_model(CHATML), **options)

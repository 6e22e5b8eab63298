"""The tools of Responses. The model sees each as a plain function, and its calls are turned back."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import orjson
from pydantic import Field

from omlx.core.chat.conversation import Tool
from omlx.core.errors import InvalidRequest
from omlx.server.wire import Body, Tagged

SEARCH = "tool_search"
# Tools that OpenAI's servers run. No client waits for a call to one, so they are hints.
_SERVER_RUN = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "clock", "programmatic")
_RAW_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Grammar(Body):
    type: str = "text"
    syntax: str = ""
    definition: str = ""


class WireTool(Tagged):
    needs: ClassVar = {"function": ("name",), "custom": ("name",), "namespace": ("name", "tools")}

    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: Grammar | None = None
    execution: str | None = None
    tools: "list[WireTool]" = Field(default=[])

    @property
    def is_client_search(self) -> bool:
        return self.type == SEARCH and self.execution == "client"


@dataclass(frozen=True)
class Declared:
    """A tool as the model sees it, and as the client knows it."""

    tool: Tool
    type: str
    name: str
    namespace: str | None = None


def flat_name(namespace: str | None, name: str) -> str:
    """Several formats give a dot in a name a meaning of its own."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def declare(
    tools: list[WireTool], field: str, deferred: bool | None, within: WireTool | None = None
) -> Iterator[Declared]:
    """With `deferred` None, each tool says for itself."""
    for number, wire in enumerate(tools):
        at = f"{field}[{number}]"
        if wire.type == "namespace" and not within:
            yield from declare(wire.tools, f"{at}.tools", deferred, wire)
        elif wire.type in ("function", "custom") or wire.is_client_search:
            yield _declared(wire, within, bool(wire.defer_loading if deferred is None else deferred))
        elif not wire.type.startswith((*_SERVER_RUN, SEARCH)):
            problem = f"a local model does not know the built-in tool {wire.type!r}. Declare it as a function."
            raise InvalidRequest(f"{at}: {problem}", at)


def _declared(wire: WireTool, within: WireTool | None, deferred: bool) -> Declared:
    name, namespace = wire.name or wire.type, within.name if within else None
    about = [within.description if within else None, wire.description]
    if wire.format and wire.format.definition:
        about.append(f"The input must follow this {wire.format.syntax} grammar:\n{wire.format.definition}")
    parameters = _RAW_INPUT if wire.type == "custom" else wire.parameters or {}
    tool = Tool(flat_name(namespace, name), "\n".join(filter(None, about)), parameters, bool(wire.strict), deferred)
    return Declared(tool, wire.type, name, namespace)


class RawInput:
    """Takes a custom tool's input out of the arguments that the model writes, as they stream."""

    _OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
    # Whole characters of a JSON string. Half a surrogate pair waits for the other.
    _CHARACTERS = re.compile(r'(?:[^"\\\x00-\x1f]|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}\\u\w{4})*+')

    def __init__(self) -> None:
        self._held = ""
        self._is_open = False

    def feed(self, arguments: str) -> str:
        self._held += arguments
        if not self._is_open and (opening := self._OPENING.match(self._held)):
            self._held, self._is_open = self._held[opening.end() :], True
        if not (self._is_open and (whole := self._CHARACTERS.match(self._held))):
            return ""
        self._held = self._held[whole.end() :]
        return str(orjson.loads(f'"{whole[0]}"'))

    def rest(self) -> str:
        """If the model gave the input another name, its one argument, or failing that, all that it wrote."""
        if self._is_open:
            return ""
        try:
            (value,) = orjson.loads(self._held).values()
        except ValueError:
            return self._held
        return value if isinstance(value, str) else self._held

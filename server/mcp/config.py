"""Reads the MCP config file, in the format of Claude Desktop and Cursor or in that of VS Code."""

import io
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationError, ValidationInfo, model_validator

from omlx.core import text
from omlx.core.errors import OmlxError

_EXAMPLE = '{"mcpServers": {"NAME": {"command": "PROGRAM", "args": []}}}'


def _expand_variables(template: str, info: ValidationInfo) -> str:
    """Expand `${NAME}`, `${NAME:-default}` and VS Code's variables, so that secrets can stay out of the file."""

    def value(match: re.Match[str]) -> str:
        # VS Code prompts its user for an `${input:...}`. A server cannot prompt, so it reads the environment.
        name = match["name"] or re.sub(r"\W", "_", match["input"]).upper()
        found = (info.context or {}).get(name) or os.environ.get(name) or match["default"]
        if found is None:
            raise ValueError(f"The variable {name} is not set")
        return found

    return re.sub(r"\$\{(?:input:(?P<input>[^}]+)|(?:env:)?(?P<name>\w+)(?::-(?P<default>[^}]*))?)\}", value, template)


Expanded = Annotated[str, AfterValidator(_expand_variables)]


class ServerConfig(BaseModel, coerce_numbers_to_str=True):
    """One server's entry. Keys that other clients add are ignored."""

    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "sse"] | None = None
    command: Expanded = ""
    args: list[Expanded] = []
    env: dict[str, Expanded] = {}
    env_file: Expanded | None = Field(default=None, alias="envFile")
    cwd: Expanded | None = None
    url: Expanded = ""
    headers: dict[str, Expanded] = {}
    timeout: float = Field(default=60, gt=0)

    @model_validator(mode="after")
    def _has_one_address(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError('Give either "command" or "url"')
        if self.url and not self.url.startswith(("http://", "https://")):
            raise ValueError('"url" must start with http:// or https://')
        return self

    @property
    def transport(self) -> Literal["stdio", "http", "sse"]:
        return "stdio" if self.command else "sse" if self.type == "sse" else "http"


def read_config(
    file: Path, encoding: str | None = None, notify: Callable[[str], object] | None = None
) -> dict[str, ServerConfig]:
    """Return the enabled servers by name. `notify` is told if the file's encoding had to be guessed."""
    import json5  # Accepts comments and trailing commas. Imported lazily, since few engines have a config.

    try:
        document = json5.loads(text.read(file, encoding, notify))
    except OSError as error:
        raise OmlxError(f"Cannot read the MCP config {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        problem = str(error).replace("<string>:", "line ")
        raise OmlxError(f"The MCP config {file} is not JSON: {problem}. Its form is {_EXAMPLE}.") from None
    match document:
        case {"mcpServers": dict(entries)}:
            key = "mcpServers"
        case {"servers": dict(entries)} | {"mcp": {"servers": dict(entries)}}:
            key = "servers"
        case _:
            key, entries = "", {}
    if not (key and all(isinstance(entry, dict) for entry in entries.values())):
        raise OmlxError(f"The MCP config {file} must have the form {_EXAMPLE}.")
    return {
        name: _parse_server(each, f"{key}.{name}", file) for name, each in entries.items() if not each.get("disabled")
    }


def _parse_server(entry: dict[str, Any], location: str, file: Path) -> ServerConfig:
    folder = file.absolute().parent
    workspace = folder.parent if folder.name in (".vscode", ".cursor") else folder
    variables = {"workspaceFolder": str(workspace), "userHome": str(Path.home())}
    try:
        server = ServerConfig.model_validate(entry, context=variables)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, (location, *first["loc"])))
        raise OmlxError(f"{field} in {file}: {first['msg'].removeprefix('Value error, ')}.") from None
    if server.env_file:
        server.env = _read_env_file(workspace / server.env_file, f"{location}.envFile in {file}") | server.env
    return server


def _read_env_file(file: Path, location: str) -> dict[str, str]:
    from dotenv import dotenv_values

    try:
        return {name: value or "" for name, value in dotenv_values(stream=io.StringIO(text.read(file))).items()}
    except OSError as error:
        raise OmlxError(f"{location}: Cannot read {file}: {error.strerror}.") from None

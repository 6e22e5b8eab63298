"""The `mcpServers` file that MCP clients share."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from omlx.core.errors import OmlxError

_FORM = '{"mcpServers": {"NAME": {"command": "PROGRAM", "args": []}}}'


def _expanded(text: str) -> str:
    """Fill in `${NAME}` and `${NAME:-default}`, so that the file need hold no secret."""

    def value(match: re.Match[str]) -> str:
        found = os.environ.get(match[1]) or match[2]
        if found is None:
            raise ValueError(f"The variable {match[1]} is not set")
        return found

    return re.sub(r"\$\{(\w+)(?::-([^}]*))?\}", value, text)


Expanded = Annotated[str, AfterValidator(_expanded)]


class ServerConfig(BaseModel, coerce_numbers_to_str=True):
    """Other clients add keys of their own, which are ignored."""

    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "sse"] | None = None
    command: Expanded = ""
    args: list[Expanded] = []
    env: dict[str, Expanded] = {}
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


def read_config(file: Path) -> dict[str, ServerConfig]:
    """The servers that are not disabled."""
    try:
        # Given bytes, this reads UTF-16 and a byte-order mark too.
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise OmlxError(f"Cannot read the MCP config {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise OmlxError(f"The MCP config {file} is not JSON: {error}. Its form is {_FORM}.") from None
    entries = document.get("mcpServers") if isinstance(document, dict) else None
    if not (isinstance(entries, dict) and all(isinstance(entry, dict) for entry in entries.values())):
        raise OmlxError(f"The MCP config {file} must have the form {_FORM}.")
    return {name: _checked(entry, name, file) for name, entry in entries.items() if not entry.get("disabled")}


def _checked(entry: object, name: str, file: Path) -> ServerConfig:
    try:
        return ServerConfig.model_validate(entry)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, ("mcpServers", name, *first["loc"])))
        raise OmlxError(f"{field} in {file}: {first['msg'].removeprefix('Value error, ')}.") from None

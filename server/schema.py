"""JSON in and out, and the status that each failure has in every protocol."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from omlx.core.errors import (
    InvalidRequest,
    ModelTooLarge,
    ModelUnusable,
    NotFound,
    OmlxError,
    TooSlow,
    Unavailable,
    is_shortage,
)
from omlx.core.service.service import Service
from omlx.core.types.requests import Caller

MAX_NESTING = 100
# Each list and object of a body takes about a kilobyte once it is checked.
MAX_CONTAINERS = 250_000
_TOO_DEEP = f"The body is nested more than {MAX_NESTING} levels deep. Flatten it."

# Clients of llama.cpp, LM Studio and Ollama send -1 for no limit. The room in the window bounds any limit.
UNLIMITED = BeforeValidator(lambda value: 2**31 - 1 if value == -1 else value)
OutputLimit = Annotated[int, Field(ge=1), UNLIMITED]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Stop = Annotated[str, Field(max_length=1024)]
Stops = Annotated[list[Stop], Field(max_length=64)]

_STATUSES = {InvalidRequest: 400, TooSlow: 400, ModelUnusable: 400, NotFound: 404, Unavailable: 503, ModelTooLarge: 507}


class HTTPError(InvalidRequest):
    """A fault of the request that has a status, or an OpenAI error code, of its own."""

    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message, field)
        self.status = status
        self.code = code


class Body(BaseModel):
    """A field that we know is checked strictly. One that we don't is a hint, and ignored."""

    model_config = ConfigDict(strict=True, extra="ignore", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _take_whole_numbers_as_ints(cls, value: Any) -> Any:
        """Some languages and sliders write 100 as 100.0."""
        return int(value) if type(value) is float and value.is_integer() else value

    def refuse(self, field: str, advice: str, within: str = "") -> None:
        """For a field that would change the output, and that omlx cannot honour."""
        if getattr(self, field):
            raise InvalidRequest(f"{within}{field}: omlx does not support this. {advice}", within + field)


class Tagged(Body):
    """An object whose `type` decides which fields it must have."""

    needs: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    type: str | None

    @model_validator(mode="after")
    def _has_its_fields(self) -> Self:
        for name in self.needs.get(self.type or "", ()):
            if name not in self.model_fields_set or getattr(self, name) is None:
                raise ValueError(f"One of type {self.type!r} needs the field {name.rstrip('_')!r}")
        return self


class WireThinking(Body):
    """Anthropic's switch, which several servers also take in Chat Completions."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = None


B = TypeVar("B", bound=Body)


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content)


def service_of(http: Request) -> Service:
    service: Service = http.app.state.service
    return service


def is_owner(http: Request) -> bool:
    """Whether the request came over the Unix socket, which only its owner can open."""
    server = http.scope.get("server")
    return server is not None and server[1] is None


def caller_of(http: Request) -> Caller:
    return Caller(http.headers.get("user-agent", "").partition(" ")[0][:40], is_owner(http))


async def read_body(http: Request, form: type[B]) -> B:
    return await run_in_threadpool(_validate, await http.body(), form)


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPError):
        return error.status
    if is_shortage(error):
        return 503
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def message_of(error: Exception) -> str:
    if isinstance(error, OmlxError):
        return str(error)
    return f"The request failed ({type(error).__name__}: {error}). The server's log has the details."


def _validate(raw: bytes, form: type[B]) -> B:
    data = _parse(raw)
    if not isinstance(data, dict):
        raise InvalidRequest("The body must be a JSON object.")
    _check_nesting(data)
    try:
        return form.model_validate(data)
    except ValidationError as error:
        raise _explain(error, data) from None


def _check_nesting(data: dict[str, Any]) -> None:
    level: list[Any] = [data]
    num_containers = 0
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
        if (num_containers := num_containers + len(level)) > MAX_CONTAINERS:
            problem = f"The body has more than {MAX_CONTAINERS:,} objects and lists. Send fewer messages or tools."
            raise HTTPError(413, problem, code="request_too_large")
    raise InvalidRequest(_TOO_DEEP)


def _parse(raw: bytes) -> Any:
    try:
        return orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        problem = InvalidRequest(f"The body is not valid JSON: {error}.")
    # JavaScript clients send half a surrogate pair when they cut a string. It becomes U+FFFD.
    try:
        text = json.dumps(json.loads(raw), ensure_ascii=False)
        return orjson.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    except RecursionError:
        raise InvalidRequest(_TOO_DEEP) from None
    except ValueError:
        raise problem from None


def _explain(error: ValidationError, data: Any) -> InvalidRequest:
    """Name the field as the client wrote it. A union fails once for each member, and the deepest failure says most."""
    failures = [(_field(each["loc"], data, each["type"] == "missing"), each["msg"]) for each in error.errors()]
    field = max((field for field, _ in failures), key=lambda field: field.count(".") + field.count("["))
    reasons = dict.fromkeys(reason.removeprefix("Value error, ") for at, reason in failures if at == field)
    return InvalidRequest(f"{field or 'The body'}: {'; or '.join(reasons).rstrip('.')}.", field or None)


def _field(location: tuple[int | str, ...], data: Any, is_missing: bool) -> str:
    """Leaves out the names of union members, which pydantic puts among the keys."""
    field = ""
    for depth, step in enumerate(location, start=1):
        if isinstance(data, list) and isinstance(step, int):
            field, data = f"{field}[{step}]", data[step]
        elif isinstance(data, dict) and (step in data or (is_missing and depth == len(location))):
            field, data = f"{field}.{step}", data.get(step)
    return field.removeprefix(".")

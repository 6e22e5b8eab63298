"""A failure as an HTTP response, in the form that the client's protocol gives it."""

from starlette.exceptions import HTTPException
from starlette.requests import Request

from omlx.server.anthropic import errors as anthropic
from omlx.server.openai import common as openai
from omlx.server.wire import Json, Refusal, status_of

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


async def answer_failure(http: Request, error: Exception) -> Json:
    path, headers = http.scope["path"], None
    if isinstance(error, HTTPException):
        problem = f"{error.detail}: {http.method} {path}. {_way_on(http, path)}"
        headers, error = error.headers, Refusal(error.status_code, problem)
    vendor = anthropic if path.startswith("/v1/messages") or "anthropic-version" in http.headers else openai
    status = status_of(error)
    return Json(vendor.error_body(error), status, headers or _HEADERS.get(status))


def _way_on(http: Request, path: str) -> str:
    """OpenAI's clients add no /v1 to their base URL and Anthropic's do, so one is often missing or doubled."""
    routes = {route.path for route in http.app.routes}
    if f"/v1{path}" in routes:
        return "Add /v1 to the client's base URL."
    if path.startswith("/v1/v1/"):
        return "Take /v1 off the client's base URL."
    return "docs/server.md lists the routes."

"""The routes, and how a failure on any of them is answered."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route

from omlx.core.engine.service import Service
from omlx.core.errors import InvalidRequest, OmlxError
from omlx.server import cache, control, manage, metrics
from omlx.server.lifecycle import Activity, Lifecycle
from omlx.server.openai import chat, models
from omlx.server.openai.common import error_body
from omlx.server.wire import Json, status_of

ROUTES = [
    Route("/v1/chat/completions", chat.create, methods=["POST"]),
    Route("/v1/models", models.list_models),
    Route("/v1/models/{name:path}", models.retrieve),
    Route("/v1/cache/clear", cache.clear, methods=["POST"]),
    Route("/health", manage.health),
    Route("/metrics", metrics.metrics),
    Route("/omlx/status", manage.status),
    Route("/omlx/identity", manage.identity),
    Route("/omlx/load", manage.load, methods=["POST"]),
    Route("/omlx/unload", control.unload, methods=["POST"]),
    Route("/omlx/pin", control.pin, methods=["POST"]),
    Route("/omlx/cancel", control.cancel, methods=["POST"]),
    Route("/omlx/cache/prune", control.prune, methods=["POST"]),
    Route("/omlx/stop", manage.stop, methods=["POST"]),
    Route("/omlx/cache/warm", cache.warm, methods=["POST"]),
]


def create_app(service: Service, lifecycle: Lifecycle) -> Starlette:
    app = Starlette(
        routes=ROUTES,
        middleware=[Middleware(Activity, lifecycle)],
        exception_handlers=dict.fromkeys((OmlxError, HTTPException, ClientDisconnect, Exception), _answer_failure),
    )
    app.state.service, app.state.lifecycle = service, lifecycle
    return app


async def _answer_failure(http: Request, error: Exception) -> Json:
    if isinstance(error, HTTPException):
        problem = InvalidRequest(f"{error.detail}: {http.method} {http.url.path}. docs/server.md lists the routes.")
        return Json(error_body(problem), error.status_code, error.headers)
    return Json(error_body(error), status_of(error))

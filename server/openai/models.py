"""GET /v1/models."""

import contextlib
from typing import Any

from starlette.requests import Request

from omlx.core.engine.library import Library
from omlx.core.errors import ModelUnusable
from omlx.core.models.info import ModelInfo
from omlx.server.wire import Json, service_of


def list_models(http: Request) -> Json:
    library, cards = service_of(http).library, []
    for info in library.usable():
        with contextlib.suppress(ModelUnusable):
            cards.append(_card(library, info))
    return Json({"object": "list", "data": cards})


def retrieve(http: Request) -> Json:
    library = service_of(http).library
    return Json(_card(library, library.find(http.path_params["name"], allow_path=False)))


def _card(library: Library, info: ModelInfo) -> dict[str, Any]:
    window = library.describe(info).model.window
    return {
        "id": info.name,
        "object": "model",
        "created": int(info.path.stat().st_mtime),
        "owned_by": "omlx",
        "kind": info.kind,
        # Clients look for the window under either name.
        "context_length": window,
        "max_model_len": window,
    }

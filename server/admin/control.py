"""The routes that act on a running engine: cancel a request, and pin or unload a model."""

from starlette.requests import Request

from omlx.core.errors import InvalidRequest
from omlx.server.schema import Body, Json, is_owner, read_body, service_of


class Cancel(Body):
    id: str


class Pin(Body):
    model: str
    pinned: bool = True


class Unload(Body):
    model: str


async def cancel(http: Request) -> Json:
    body = await read_body(http, Cancel)
    if not await service_of(http).admin.abort(body.id):
        raise InvalidRequest(f"No request {body.id!r} is running. It may have ended; `omlx ps` lists the others.", "id")
    return Json({"id": body.id, "status": "cancelled"})


async def pin(http: Request) -> Json:
    """A pinned model stays loaded when it is idle and when memory is short. Pinning calls off a pending unload."""
    body = await read_body(http, Pin)
    name = await service_of(http).admin.pin(body.model, is_owner(http), body.pinned)
    return Json({"model": name, "pinned": body.pinned})


async def unload(http: Request) -> Json:
    """Unload now, or else once the model's requests have ended. The reply's `status` says which."""
    body = await read_body(http, Unload)
    name, num_users = await service_of(http).admin.unload(body.model, is_owner(http))
    status = "unloading" if num_users else "unloaded"
    return Json({"model": name, "status": status, "num_requests": num_users})

"""The routes behind the terminal commands, and the health check."""

import time

from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from omlx.core.config import settings
from omlx.core.errors import InvalidRequest
from omlx.core.models.architectures import Kind
from omlx.server.lifecycle import Lifecycle
from omlx.server.schema import Body, Json, is_owner, read_body, service_of


class Load(Body):
    model: str
    kind: Kind = "chat"
    keepalive: float | None = None


class Hold(Body):
    pid: int = Field(gt=0, lt=2**31)


class Stop(Body):
    when_idle: bool = False


async def health(http: Request) -> Json:
    problem = service_of(http).problem
    return Json({"status": "unhealthy", "problem": problem}, 503) if problem else Json({"status": "ok"})


async def status(http: Request) -> Json:
    return Json({**_lifecycle(http).describe(), **service_of(http).admin.status()})


async def identity(http: Request) -> Json:
    """What a command needs to decide whether this engine will do."""
    service = service_of(http)
    if not is_owner(http):
        raise InvalidRequest("Only the server's owner may see its settings, on its own machine.")
    cache = (str(service.settings.cache_dir), service.settings.paged_ssd_cache_max_size)
    about = {"problem": service.problem, "settings": settings.of_engine(service.settings), "cache": cache}
    return Json({**_lifecycle(http).describe(), **about, "retiring": _lifecycle(http).is_retiring})


async def load(http: Request) -> Json:
    body, service, started = await read_body(http, Load), service_of(http), time.monotonic()
    if body.keepalive is not None and is_owner(http):
        _lifecycle(http).keepalive = body.keepalive
    handle = await run_in_threadpool(service.registry.open, body.model, is_owner(http), body.kind)
    was_loaded = await run_in_threadpool(service.load, handle)
    facts = {"model": handle.info.name, "was_loaded": was_loaded, "has_draft": handle.model.draft is not None}
    return Json({**facts, "seconds": time.monotonic() - started})


async def hold(http: Request) -> Json:
    """Gives the URL and the key for an agent. There is no URL if it is too late to keep this server."""
    body, lifecycle = await read_body(http, Hold), _lifecycle(http)
    if not is_owner(http):
        raise InvalidRequest("Only the server's owner can keep it running, with `omlx launch` on its machine.")
    lifecycle.hold(body.pid)
    key = service_of(http).settings.api_key if lifecycle.mode == "launch" else None
    return Json({"url": None if lifecycle.is_stopping else lifecycle.url, "key": key})


async def stop(http: Request) -> Json:
    body = await read_body(http, Stop)
    if not is_owner(http):
        raise InvalidRequest("Only the server's owner can stop it, with `omlx stop` on its machine.")
    if body.when_idle:
        _lifecycle(http).retire()
    else:
        _lifecycle(http).stop()
    return Json({"status": "stopping"})


def _lifecycle(http: Request) -> Lifecycle:
    lifecycle: Lifecycle = http.app.state.lifecycle
    return lifecycle

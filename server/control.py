"""The routes that act on a running engine: cancel a request, pin or unload a model, and prune the cache."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from omlx.core.cache import housekeeping, origins
from omlx.core.engine.engine import Engine
from omlx.core.engine.request import Model
from omlx.core.errors import InvalidRequest
from omlx.core.settings import Settings
from omlx.server.wire import Body, Json, is_owner, read_body, service_of

if TYPE_CHECKING:
    from omlx.core.engine.loop import Loop

T = TypeVar("T")


class Cancel(Body):
    id: str


class Pin(Body):
    model: str
    pinned: bool = True


class Unload(Body):
    model: str


class Prune(Body):
    dry_run: bool = False


async def cancel(http: Request) -> Json:
    body, engine = await read_body(http, Cancel), service_of(http).engine
    found = await _call(engine, lambda loop: [request for request in loop.scheduler.requests if request.id == body.id])
    if not found:
        raise InvalidRequest(f"No request {body.id!r} is running. It may have ended; `omlx ps` lists the others.", "id")
    engine.cancel(found[0])
    return Json({"id": body.id, "status": "cancelled"})


async def pin(http: Request) -> Json:
    """A pinned model stays loaded when it is idle and when memory is short. Pinning calls off a pending unload."""
    body = await read_body(http, Pin)
    model = await _loaded(http, body.model)
    await _call(service_of(http).engine, lambda loop: _hold(loop, model, body.pinned, is_leaving=False))
    return Json({"model": model.info.name, "pinned": body.pinned})


async def unload(http: Request) -> Json:
    """Unload now, or else once the model's requests have ended. The reply's `status` says which."""
    body, engine = await read_body(http, Unload), service_of(http).engine
    model = await _loaded(http, body.model)

    def begin(loop: "Loop") -> int:
        _hold(loop, model, pinned=False, is_leaving=True)
        loop.pool.expire(loop.scheduler.wanted_models)
        users = [request.model for request in loop.scheduler.requests] + [job.model for job in loop.scheduler.jobs]
        return users.count(model)

    num_users = await _call(engine, begin)
    status = "unloading" if num_users else "unloaded"
    return Json({"model": model.info.name, "status": status, "num_requests": num_users})


async def prune(http: Request) -> Json:
    """Enforce the cap and remove what can never be used again, as `omlx cache prune` does with no options."""
    body, service = await read_body(http, Prune), service_of(http)
    freed = await run_in_threadpool(_prune, service.settings, body.dry_run)
    if disk := service.engine.loop.disk:
        disk.refresh()
    return Json({"dry_run": body.dry_run, "files": freed.files, "bytes": freed.bytes, "reasons": freed.reasons})


async def _call(engine: Engine, function: Callable[["Loop"], T]) -> T:
    return await asyncio.wrap_future(engine.call(function))


async def _loaded(http: Request, name: str) -> Model:
    return await run_in_threadpool(service_of(http).library.find_loaded, name, is_owner(http))


def _hold(loop: "Loop", model: Model, pinned: bool, is_leaving: bool) -> None:
    model.pinned = pinned
    if loaded := loop.pool.loaded.get(model):
        loaded.is_leaving = is_leaving


def _prune(settings: Settings, dry_run: bool) -> housekeeping.Freed:
    with housekeeping.opened(settings.cache_dir, settings.paged_ssd_cache_max_size) as store:
        return housekeeping.prune(store, is_obsolete=origins.Obsolescence(settings.model_dir), dry_run=dry_run)

"""The cache's routes."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from omlx.core.errors import InvalidRequest
from omlx.core.types.conversation import Conversation, Message
from omlx.core.types.requests import GenerateRequest
from omlx.server.schema import Body, Json, caller_of, is_owner, read_body, service_of
from omlx.server.streaming import CLIENT_CLOSED, unless_disconnected


class Warm(Body):
    model: str
    system: str


class Prune(Body):
    dry_run: bool = False


class Forget(Body):
    titles: list[str]


async def clear(http: Request) -> Json:
    """Empty both tiers, so that the next request is cold."""
    ram_bytes, freed = await service_of(http).admin.clear_cache()
    return Json({"ram_bytes": ram_bytes, "disk_bytes": freed.bytes, "files": freed.files})


async def forget(http: Request) -> Json:
    """Drop these conversations from RAM, with every excerpt. The command that asks then tidies the disk."""
    body = await read_body(http, Forget)
    if not is_owner(http):
        raise InvalidRequest("Only the server's owner can remove a conversation, with `omlx chats rm` on its machine.")
    return Json({"ram_bytes": await service_of(http).admin.forget(body.titles)})


async def prune(http: Request) -> Json:
    """Enforce the cap and remove what can never be used again, as `omlx cache prune` does with no options."""
    body = await read_body(http, Prune)
    freed = await service_of(http).admin.prune_cache(body.dry_run)
    return Json(freed.report(body.dry_run))


def why(http: Request) -> Json:
    """An explanation quotes two prompts, and either may be another client's."""
    found = service_of(http).follow_up.why(http.query_params.get("id"))
    return Json(found if is_owner(http) else found.without_text())


async def warm(http: Request) -> Response:
    """Compute and save a system text, so that any question under it starts at once."""
    body, service = await read_body(http, Warm), service_of(http)
    query = GenerateRequest(body.model, Conversation((Message("system", body.system), Message("user", "?"))))
    warming = asyncio.ensure_future(service.warm(query, caller_of(http)))
    return Json(warming.result()) if await unless_disconnected(http, warming) else Response(None, CLIENT_CLOSED)

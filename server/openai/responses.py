"""The routes under /v1/responses, and the store behind `previous_response_id`."""

import functools
from collections import OrderedDict
from typing import Any

import orjson
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from omlx.core.errors import InvalidRequest
from omlx.server.errors import HTTPError
from omlx.server.openai.responses_events import ResponsesSerializer
from omlx.server.openai.responses_schema import InputItem, ResponsesRequest
from omlx.server.schema import JSONResponse, get_caller, read_body
from omlx.server.streaming import respond

MAX_RESPONSES = 1024
MAX_BYTES = 128 * 2**20

_FIELD_NAMES = {"messages": "input", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}


class ResponseStore:
    """An in-memory LRU cache of responses, for use on the event loop's thread only.

    Each entry holds its whole history, so evicting an earlier response does not affect it.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._num_bytes = 0

    def put(self, response: dict[str, Any], items: list[InputItem]) -> None:
        history = [item.model_dump(exclude_unset=True) for item in items]
        entry = self._entries[response["id"]] = orjson.dumps({"response": response, "input": history})
        self._num_bytes += len(entry)
        while len(self._entries) > MAX_RESPONSES or self._num_bytes > MAX_BYTES:
            self._num_bytes -= len(self._entries.popitem(last=False)[1])

    def response(self, id: str) -> Any:
        return self._get(id)["response"]

    def delete(self, id: str) -> None:
        self._get(id)
        self._num_bytes -= len(self._entries.pop(id))

    def history(self, id: str) -> list[InputItem]:
        """Return all input and output items of a stored response."""
        entry = self._get(id, 400, "previous_response_id", "previous_response_not_found")
        return [InputItem.model_validate(item) for item in (*entry["input"], *entry["response"]["output"])]

    def resolve(self, item: InputItem) -> InputItem:
        """Return the stored item for an `item_reference`, and any other item unchanged."""
        if item.type != "item_reference" or not item.id:
            return item
        # An item's id has the form PREFIX_RESPONSE_INDEX.
        id = "resp_" + item.id.partition("_")[2].partition("_")[0]
        for stored in self.response(id)["output"] if id in self._entries else ():
            if stored["id"] == item.id:
                return InputItem.model_validate(stored)
        raise HTTPError(404, f"Item {item.id!r} is not in the store. Send the item itself.", "input")

    def _get(self, id: str, status: int = 404, field: str | None = None, code: str | None = None) -> Any:
        if id not in self._entries:
            cause = "Only recent responses are kept, and none over a restart. Send the whole conversation as input."
            raise HTTPError(status, f"Response {id!r} was not found. {cause}", field, code)
        self._entries.move_to_end(id)
        return orjson.loads(self._entries[id])


async def create(http: Request) -> Response:
    caller, store = get_caller(http), _store(http)
    body = await read_body(http, ResponsesRequest)
    earlier = store.history(body.previous_response_id) if body.previous_response_id else []
    items = [store.resolve(item) for item in body.items()]
    request, tools = await run_in_threadpool(body.to_request, earlier, items)

    def save(response: dict[str, Any]) -> None:
        if body.store is not False:
            store.put(response, [*earlier, *items])

    make_serializer = functools.partial(ResponsesSerializer, body, tools, save)
    try:
        return await respond(http, caller, [request], make_serializer, bool(body.stream))
    except InvalidRequest as error:
        error.field = _FIELD_NAMES.get(error.field or "", error.field)
        raise


async def retrieve(http: Request) -> JSONResponse:
    return JSONResponse(_store(http).response(http.path_params["id"]))


async def delete(http: Request) -> JSONResponse:
    _store(http).delete(http.path_params["id"])
    return JSONResponse({"id": http.path_params["id"], "object": "response.deleted", "deleted": True})


def _store(http: Request) -> ResponseStore:
    store: ResponseStore = http.app.state.responses
    return store

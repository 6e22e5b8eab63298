"""Reads the engine's status, and keeps the recent history for the charts. This module does not import Textual."""

from collections import deque
from http import HTTPStatus
from typing import Any

from omlx.core.errors import OmlxError
from omlx.server.client.http import Client, ResponseError

Status = dict[str, Any]
Row = dict[str, Any]

NUM_SAMPLES = 600

_REQUIRED_KEYS = {"pid", "device", "decoding", "ranks", "memory", "models", "batch", "cache", "totals", "requests"}


def read_status(client: Client) -> Status:
    try:
        status = client.get("/omlx/status")
    except ResponseError as error:
        # The server's message names HTTP headers, which a user of this command does not set.
        if error.status == HTTPStatus.UNAUTHORIZED:
            raise OmlxError("The server's API key is missing or wrong. Pass --api-key, or set OMLX_API_KEY.") from error
        raise
    if not (isinstance(status, dict) and status.keys() >= _REQUIRED_KEYS):
        raise OmlxError("That server's status is not one that this omlx reads. Check --url, and upgrade both ends.")
    return status


def memory_shares(status: Status) -> tuple[int, int, int]:
    """Return the bytes of weights, live KV and cache. The disk write queue counts as cache."""
    memory = status["memory"]
    return memory["weights"], memory["live_kv"], memory["ram_cache"] + memory["write_queue"]


def prompt_shares(request: Row) -> tuple[int, int, int]:
    """Return the number of prompt tokens restored from RAM, restored from SSD, and computed so far."""
    return request["ram_tokens"], request["ssd_tokens"], max(0, request["ready_tokens"] - request["cached_tokens"])


def list_requests(status: Status) -> list[Row]:
    """Return the open requests, oldest first, and then the ended ones, newest first.

    The status lists a request that is just ending as both open and ended, and it is returned only as ended.
    """
    ended = {request["id"]: request for request in reversed(status["recent"])}
    running = [request for request in status["requests"] if request["id"] not in ended]
    return [*sorted(running, key=lambda request: (request["arrived"], request["id"])), *ended.values()]


class Rate:
    """Samples a counter's rate. The tokens of a step that outlasts several polls are spread over those polls."""

    def __init__(self) -> None:
        self.samples: deque[float] = deque(maxlen=NUM_SAMPLES)
        self._since: tuple[float, int] | None = None
        self._num_provisional = 0

    def add(self, now: float, count: int, is_working: bool) -> None:
        if self._since and now > self._since[0]:
            if count == self._since[1] and is_working:
                self.samples.append(self.samples[-1] if self.samples else 0)
                self._num_provisional += 1
                return
            for _ in range(min(self._num_provisional, len(self.samples))):
                self.samples.pop()
            self.samples.extend([(count - self._since[1]) / (now - self._since[0])] * (self._num_provisional + 1))
        self._since, self._num_provisional = (now, count), 0


class StatusHistory:
    """One engine's history, with a sample for each poll. Rates use the engine's clock, and so ignore network delay."""

    def __init__(self, status: Status) -> None:
        self.memory: deque[tuple[int, int, int]] = deque(maxlen=NUM_SAMPLES)
        self.batch: deque[tuple[int, int]] = deque(maxlen=NUM_SAMPLES)
        self.prefill, self.decode = Rate(), Rate()
        self.add(status)

    def is_same_engine(self, status: Status) -> bool:
        return bool(status["pid"] == self.status["pid"] and status["uptime"] >= self.status["uptime"])

    def add(self, status: Status) -> None:
        self.status = status
        now, totals, phases = status["uptime"], status["totals"], {request["phase"] for request in status["requests"]}
        self.memory.append(memory_shares(status))
        self.batch.append((status["batch"]["running"], status["batch"]["waiting"]))
        self.prefill.add(now, totals["prefilled_tokens"], "prefill" in phases)
        self.decode.add(now, totals["decoded_tokens"], "decode" in phases)

"""Times streamed chat completions from any OpenAI-compatible server, by the client's clock.

`server.client.http` is too strict for other servers, which may omit `[DONE]` or report errors in other forms.
"""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx2
import orjson

from omlx.core import VERSION
from omlx.core.errors import OmlxError

Messages = list[dict[str, str]]

_TIMEOUT = httpx2.Timeout(3600, connect=10)
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


class RequestRefused(OmlxError):
    """The server refused this request, but is still running and may accept another."""


@dataclass(frozen=True)
class Timing:
    """The times, from `time.perf_counter`, and token counts of one request. An unreported count is None."""

    sent: float
    arrivals: tuple[float, ...]
    """The arrival time of each chunk that held text."""
    text: str
    prompt_tokens: int | None
    cached_tokens: int | None
    completion_tokens: int | None
    accepted_tokens: int | None = None
    """The number of draft tokens that the server accepted."""

    @property
    def output_tokens(self) -> int:
        return self.completion_tokens or len(self.arrivals)

    @property
    def time_to_first_token(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def prefill_tokens_per_second(self) -> float | None:
        if self.prompt_tokens is None:
            return None
        return (self.prompt_tokens - (self.cached_tokens or 0)) / self.time_to_first_token


def decode_rate(timings: list[Timing]) -> float | None:
    """Return the tokens per second of concurrent requests, from first token to last, or None if none streamed."""
    if all(len(timing.arrivals) == 1 for timing in timings):
        return None
    seconds = max(timing.arrivals[-1] for timing in timings) - min(timing.arrivals[0] for timing in timings)
    return (sum(timing.output_tokens for timing in timings) - 1) / seconds


class Timer:
    """A thread-safe client that times requests. `options` are sent with each one, and the URL may end in /v1."""

    def __init__(self, url: str, model: str = "", api_key: str | None = None, **options: Any) -> None:
        self.model, self.options = model, options
        headers = {"User-Agent": f"omlx-bench/{VERSION}", **({"Authorization": f"Bearer {api_key}"} if api_key else {})}
        base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        # No proxy is used, since it would be timed too. Keep-alive would favour the servers that support it.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        try:
            if urlsplit(base).scheme not in ("http", "https"):
                raise ValueError("its scheme is not http or https")
            self._http = httpx2.Client(base_url=base, headers=headers, timeout=_TIMEOUT, limits=limits, trust_env=False)
        except (ValueError, httpx2.InvalidURL) as error:
            raise OmlxError(f"That is not a URL: {error}. Write it like http://127.0.0.1:8080.") from None
        self.url = str(self._http.base_url.copy_with(userinfo=b"")).rstrip("/")

    def get(self, route: str) -> Any:
        with self._request("GET", route) as response:
            return orjson.loads(response.read())

    def time(self, messages: Messages, max_tokens: int, **options: Any) -> Timing:
        body = {"model": self.model, "messages": messages, "max_tokens": max_tokens, **self.options, **options}
        content = orjson.dumps({**body, "stream": True, "stream_options": {"include_usage": True}})
        usage: dict[str, Any] = {}
        arrivals, pieces, sent = [], [], time.perf_counter()
        with self._request("POST", "/v1/chat/completions", content) as response:
            for chunk in self._chunks(response):
                delta = (chunk.get("choices") or [{}])[0].get("delta") or {}
                # A server may send the role, or a heartbeat, long before it has a token.
                if any(delta.get(field) for field in _TEXT_FIELDS):
                    arrivals.append(time.perf_counter())
                    pieces.append(delta.get("content") or "")
                usage = chunk.get("usage") or usage
        if not arrivals:
            raise RequestRefused(f"{self.url} streamed no text.")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        accepted = (usage.get("completion_tokens_details") or {}).get("accepted_prediction_tokens")
        counts = usage.get("prompt_tokens") or None, cached, usage.get("completion_tokens"), accepted
        return Timing(sent, tuple(arrivals), "".join(pieces), *counts)

    def _chunks(self, response: httpx2.Response) -> Iterator[dict[str, Any]]:
        # iter_lines would also split at the Unicode line separators that JSON may contain.
        unfinished = b""
        for data in response.iter_bytes():
            *lines, unfinished = (unfinished + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and (payload := line[5:].strip()) not in (b"", b"[DONE]"):
                    if (chunk := orjson.loads(payload)).get("error"):
                        raise RequestRefused(f"{self.url} failed: {_error_message(payload)}")
                    yield chunk

    @contextlib.contextmanager
    def _request(self, method: str, route: str, content: bytes | None = None) -> Iterator[httpx2.Response]:
        try:
            with self._http.stream(method, route, content=content, headers={"Content-Type": "application/json"}) as got:
                if not got.is_success:
                    raise RequestRefused(f"{self.url} answered {got.status_code}: {_error_message(got.read())}")
                yield got
        except httpx2.HTTPError as error:
            raise OmlxError(f"{self.url} does not answer ({error}). Check that its server is running.") from None
        except orjson.JSONDecodeError:
            raise RequestRefused(f"{self.url} does not answer in JSON. Give an OpenAI-compatible URL.") from None


def _error_message(body: bytes) -> str:
    try:
        return str(orjson.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body[:200].decode(errors="replace")

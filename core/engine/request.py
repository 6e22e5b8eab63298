"""One request, from its arrival to its final event. No MLX."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from omlx.core.cache.counts import Restored
from omlx.core.cache.keys import as_tokens
from omlx.core.cache.labels import ConversationLabel
from omlx.core.engine.memory_model import MemoryModel
from omlx.core.errors import InvalidRequest
from omlx.core.models.info import ModelInfo
from omlx.core.parsing.constraint import Mask
from omlx.core.parsing.output_parser import OutputParser
from omlx.core.types.deltas import Delta
from omlx.core.types.events import Event, Failed, Finished, FinishReason, Logprob, Token, Usage
from omlx.core.types.prompt import Prompt
from omlx.core.types.sampling import SamplingParams

Phase = Literal["queue", "load", "restore", "prefill", "decode"]


@dataclass(eq=False)
class Model:
    """A model that may be loaded. `weights` is its fingerprint; `window` the longest context that it can be given.

    The footprint includes the `draft` model's.
    """

    info: ModelInfo
    weights: str
    memory: MemoryModel
    window: int
    draft: "Model | None" = None
    pinned: bool = False
    idle_timeout: float = float("inf")
    on_unload: Callable[[], None] = lambda: None


@dataclass(eq=False)
class Job:
    """Work on a loaded model other than generating.

    `steps` is given the model's runner or encoder. It yields after each brief piece, and the last value is the result.
    """

    model: Model
    steps: Callable[[Any], Iterable[Any]]
    scratch: int = 0
    result: Future[Any] = field(default_factory=Future)
    blocked_since: float | None = None
    progress: Iterator[Any] | None = None
    latest: Any = None
    arrived: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class Request:
    """`tokens` are the prompt and then the output; the KV holds the first `num_computed` of them.

    With `max_tokens` 0 it only fills the cache. A `background` one gives way to any other. Once submitted, only the
    engine thread changes it, but for `cancelled`. `on_finished` is called on that thread once the cache has its KV.
    """

    model: Model
    prompt: Prompt
    reply: OutputParser
    sampling: SamplingParams
    max_tokens: int
    emit: Callable[[Event], None] = lambda event: None
    on_finished: Callable[["Request"], None] | None = None
    topic: ConversationLabel = field(default_factory=ConversationLabel)
    client: str = ""
    background: bool = False
    arrived: float = field(default_factory=time.monotonic)
    id: str = field(default_factory=lambda: secrets.token_hex(6))

    def __post_init__(self) -> None:
        self.tokens = as_tokens(self.prompt.tokens)
        self.num_prompt = len(self.tokens)
        self.num_computed = self.num_prefilled = self.num_drafted = self.num_accepted = 0
        self.restored = Restored()
        self.deltas: list[Delta] = []
        self.phase: Phase = "queue"
        self.seconds = {"load": 0.0, "restore": 0.0, "prefill": 0.0}
        self.wait_seconds = 0.0
        self.awaits_disk_since: float | None = None
        self.first_token: float | None = None
        self.last_token = self.arrived
        self.blocked_since: float | None = None
        self.cancelled = False
        self.no_batching = False
        self.outcome: FinishReason | Exception | None = None
        self.ended = False

    @property
    def num_output(self) -> int:
        return len(self.tokens) - self.num_prompt

    @property
    def num_remaining(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def is_over(self) -> bool:
        return self.cancelled or self.outcome is not None

    @property
    def is_constrained(self) -> bool:
        return self.reply.constrained

    def allowed(self) -> Mask | None:
        """The tokens that may come next. A grammar that proves too complex ends this request, and not its batch."""
        try:
            return self.reply.allowed()
        except InvalidRequest as error:
            self.outcome = self.outcome or error
            return None

    def accept(self, token: int, logprob: Logprob | None) -> None:
        """Take a sampled token, and report what it adds to the reply."""
        self.tokens.append(token)
        self.last_token = time.monotonic()
        self.first_token = self.first_token or self.last_token
        try:
            deltas = self.reply.feed(token)
            self.outcome = self.reply.finish_reason
            if self.outcome is None and self.num_output >= self.max_tokens:
                self.outcome, deltas = "length", [*deltas, *self.reply.cut()]
        except Exception as error:  # noqa: BLE001 (one reply's failure is not its batch's)
            self.outcome = error
            return
        if self.reply.finish_reason and not (deltas and self.reply.stop_string):
            logprob = None
        self.deltas += deltas
        if deltas or logprob:
            self.emit(Token(deltas, logprob))

    def end(self) -> None:
        """Send the final event, if it has not been sent."""
        if not self.ended:
            self.ended, self.outcome = True, self.outcome or "cancelled"
            if isinstance(self.outcome, Exception):
                self.emit(Failed(self.outcome))
            else:
                self.emit(Finished(self.outcome, self.usage(), self.reply.stop_string))

    def usage(self) -> Usage:
        first_token = self.first_token or time.monotonic()
        return Usage(
            prompt_tokens=self.num_prompt,
            cached_tokens=self.restored.num_tokens,
            output_tokens=self.num_output,
            reasoning_tokens=self.reply.num_reasoning_tokens,
            drafted_tokens=self.num_drafted,
            accepted_tokens=self.num_accepted,
            time_to_first_token=first_token - self.arrived,
            prefill_tokens_per_second=_rate(self.num_prefilled, self.seconds["prefill"]),
            decode_tokens_per_second=_rate(self.num_output - 1, self.last_token - first_token),
        )


def _rate(count: int, seconds: float) -> float:
    return count / seconds if count > 0 and seconds > 0 else 0.0

"""Who runs next. It handles no tensors, and its choice is plain data."""

from dataclasses import dataclass, field

from omlx.core.cache.keys import common_prefix
from omlx.core.engine.memory_model import MIN_CHUNK
from omlx.core.engine.request import Job, Model, Request

# The longest that a chunk of prefill should keep a decoding request waiting.
PAUSE_SECONDS = 0.15
# A prefill that others have kept waiting this long competes as if it were half as long.
AGEING_SECONDS = 5.0
# A shorter common prefix is not worth waiting for.
MIN_SHARED = 16


@dataclass(eq=False)
class Batch:
    """Requests of one model that decode together, in the order of their rows."""

    model: Model
    requests: list[Request] = field(default_factory=list)

    @property
    def longest(self) -> int:
        return max((request.num_computed for request in self.requests), default=0)


@dataclass(frozen=True)
class Prefill:
    request: Request
    max_tokens: int


Step = Prefill | Batch | Job


class Scheduler:
    """A request waits, then prefills alone, then decodes in a batch. Prefill and decode share the time evenly."""

    def __init__(self, max_running: int, max_chunk: int) -> None:
        self.max_running = max_running
        self.waiting: list[Request] = []
        self.prefilling: list[Request] = []
        self.batches: list[Batch] = []
        self.jobs: list[Job] = []
        self.max_chunk = max_chunk
        self._owed_to_decode = self._paused = 0.0
        self._job_went_last = False
        self._seconds_per_token: dict[str, float] = {}

    @property
    def running(self) -> list[Request]:
        return [*self.prefilling, *(request for batch in self.batches for request in batch.requests)]

    @property
    def requests(self) -> list[Request]:
        return [*self.running, *self.waiting]

    @property
    def busy_models(self) -> set[Model]:
        """Those that cannot be unloaded now."""
        return {*(request.model for request in self.running), *(job.model for job in self.jobs if job.progress)}

    @property
    def wanted_models(self) -> set[Model]:
        return {*(request.model for request in self.requests), *(job.model for job in self.jobs)}

    def add(self, request: Request) -> None:
        for other in self.requests:
            other.cancelled |= other.background and not request.background
        self.waiting.append(request)

    def candidates(self) -> list[Request]:
        """The waiting requests that may start if memory allows, first come first."""
        if not self.waiting or len(self.running) >= self.max_running:
            return []
        urgent = [request for request in self.waiting if not request.background]
        return urgent or ([] if self.running or self.jobs else self.waiting[:1])

    def leader(self, request: Request) -> tuple[Request, int] | None:
        """A prefill that is about to compute some of this request's prompt, and where the two part."""
        found = []
        for other in self.prefilling:
            if other.model is request.model:
                shared = min(common_prefix(other.tokens, request.tokens), len(request.tokens) - 1)
                if shared >= MIN_SHARED and other.num_computed < shared:
                    found.append((other, shared))
        return max(found, key=lambda pair: pair[1], default=None)

    def start(self, request: Request) -> None:
        self.waiting.remove(request)
        self.prefilling.append(request)

    def choose(self) -> Step | None:
        jobs = [job for job in self.jobs if job.blocked_since is None]
        is_due = self._owed_to_decode > 0 or self._paused > PAUSE_SECONDS / 2
        if self.batches and (is_due or not (self.prefilling or jobs)):
            self.batches.append(self.batches.pop(0))
            return self.batches[-1]
        if jobs and not (self.prefilling and self._job_went_last):
            return next((job for job in jobs if job.progress), jobs[0])
        if not self.prefilling:
            return None
        request = min(self.prefilling, key=lambda r: r.num_remaining * 0.5 ** (r.wait_seconds / AGEING_SECONDS))
        return Prefill(request, self._chunk(request))

    def record(self, step: Step, seconds: float, num_tokens: int = 0) -> None:
        if isinstance(step, Batch):
            self._owed_to_decode, self._paused = self._owed_to_decode - seconds, 0
            return
        self._paused += seconds if self.batches else 0
        # The end of a prompt is owed nothing for: the sooner it joins the batch, the more each step gives.
        is_ending = isinstance(step, Prefill) and step.request.num_remaining <= 1
        # Capped, so that a model's loading or a kernel's compiling does not then starve prefill.
        self._owed_to_decode = min(seconds, 1.0) if self.batches and not is_ending else 0
        self._job_went_last = isinstance(step, Job)
        if not isinstance(step, Prefill):
            return
        for request in self.prefilling:
            request.wait_seconds += 0 if request is step.request else seconds
        if num_tokens >= MIN_CHUNK:
            self._seconds_per_token[step.request.model.weights] = seconds / num_tokens

    def batch_for(self, request: Request) -> Batch | None:
        """The batch that a prefilled request should join, or None if a step of its own costs less than the padding."""
        memory = request.model.memory

        def padding(batch: Batch) -> int:
            gap = request.num_computed - batch.longest
            return (gap * len(batch.requests) if gap > 0 else -gap) * memory.token_bytes

        if request.no_batching or not memory.batchable:
            return None
        open_batches = (b for b in self.batches if b.model is request.model and not b.requests[0].no_batching)
        # A step costs about the bytes that it reads, and a second batch reads the weights again.
        return min((batch for batch in open_batches if padding(batch) <= memory.weights), key=padding, default=None)

    def join(self, request: Request, batch: Batch) -> None:
        self.prefilling.remove(request)
        batch.requests.append(request)
        if batch not in self.batches:
            self.batches.append(batch)

    def remove(self, request: Request) -> None:
        for queue in (self.waiting, self.prefilling, *(batch.requests for batch in self.batches)):
            if request in queue:
                queue.remove(request)
        self.batches = [batch for batch in self.batches if batch.requests]

    def requeue(self, request: Request) -> None:
        """Put a running request first in the queue. It resumes from whatever the cache kept."""
        self.remove(request)
        request.phase, request.num_computed, request.awaits_disk_since = "queue", 0, None
        self.waiting.insert(0, request)

    def _chunk(self, request: Request) -> int:
        if not (self.batches or request.background):
            return self.max_chunk
        seconds_per_token = self._seconds_per_token.get(request.model.weights)
        affordable = max(MIN_CHUNK, int(PAUSE_SECONDS / seconds_per_token) if seconds_per_token else 0)
        # Round lengths suit a GPU. The steps are small, or a chunk whose time is mostly fixed could never grow.
        step = 1 << affordable.bit_length() - 5
        return min(self.max_chunk, affordable // step * step)

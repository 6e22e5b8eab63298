"""Where each request and job stands: waiting, prefilling or decoding."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from omlx.core.engine.request import Job, Model, Outcome, Request
from omlx.core.engine.speculation import BatchSpeculation
from omlx.core.engine.step import Forward
from omlx.core.errors import Unavailable


@dataclass(eq=False)
class Batch:
    """Requests of one model that decode in the same step."""

    model: Model
    requests: list[Request] = field(default_factory=list)
    speculation: BatchSpeculation = field(default_factory=BatchSpeculation)

    @property
    def lengths(self) -> list[int]:
        return [request.num_computed for request in self.requests]


@dataclass
class Queues:
    """The scheduler's state."""

    max_running: int
    waiting: list[Request] = field(default_factory=list)
    prefilling: list[Request] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    running_job: Job | None = None
    by_id: dict[str, Request] = field(default_factory=dict)
    # The requests that must end, each with its outcome.
    aborted: dict[Request, Outcome] = field(default_factory=dict)
    # The tables below forget a request when it leaves its queue.
    # How many of a request's tokens the worker has been sent.
    num_sent: dict[Request, int] = field(default_factory=dict)
    # The latest slice of a chunk that has more to come.
    mid_chunk: dict[Request, Forward] = field(default_factory=dict)
    # For a prefill, the positions at which waiting requests will leave its prompt.
    branches: dict[Request, set[int]] = field(default_factory=dict)
    # For a waiting request, the prefill that is computing its prefix, and the length of that prefix.
    owners: dict[Request, tuple[Request, int]] = field(default_factory=dict)
    # A search of the disk's index that is under way.
    look_ups: dict[Request, Iterator[None]] = field(default_factory=dict)
    # When a request began to wait for the cache's writer, and when any work began to wait for memory.
    awaits_writer_since: dict[Request, float] = field(default_factory=dict)
    blocked_since: dict[Request | Job, float] = field(default_factory=dict)

    @property
    def running(self) -> list[Request]:
        return [*self.prefilling, *(request for batch in self.batches for request in batch.requests)]

    @property
    def requests(self) -> list[Request]:
        return [*self.running, *self.waiting]

    @property
    def running_work(self) -> list[Request | Job]:
        return [*self.running, *filter(None, [self.running_job])]

    @property
    def work(self) -> list[Request | Job]:
        return [*self.requests, *self.jobs]

    @property
    def busy_models(self) -> set[Model]:
        """The models that cannot be unloaded now."""
        return {each.model for each in self.running_work}

    @property
    def wanted_models(self) -> set[Model]:
        return {each.model for each in self.work}

    def candidates(self) -> list[Request]:
        """Return the waiting requests that may start if memory allows, in order of arrival."""
        if not self.waiting or len(self.running) >= self.max_running:
            return []
        urgent = [request for request in self.waiting if not request.background]
        return urgent or ([] if self.running or self.jobs else self.waiting[:1])

    def batch_of(self, request: Request) -> Batch | None:
        return next((batch for batch in self.batches if request in batch.requests), None)

    def must_leave(self, request: Request) -> bool:
        # Releasing a request in the middle of a chunk computes the rest of it at once, which would pause the streams.
        is_cancelled = request in self.aborted and not (request in self.mid_chunk and self.batches)
        return request.outcome is not None or request.has_invalid_kv or is_cancelled

    def abort(self, work: Request | Job, outcome: Outcome) -> None:
        """End a job now, or mark a request to be released."""
        if isinstance(work, Request):
            self.aborted.setdefault(work, outcome)
        else:
            self.remove(work)
            work.result.set_exception(outcome if isinstance(outcome, Exception) else Unavailable(outcome))

    def remove(self, work: Request | Job) -> None:
        self.blocked_since.pop(work, None)
        if isinstance(work, Job):
            self.jobs.remove(work)
            self.running_job = None if work is self.running_job else self.running_job
            return
        for notes in (
            self.num_sent,
            self.mid_chunk,
            self.branches,
            self.owners,
            self.look_ups,
            self.awaits_writer_since,
        ):
            notes.pop(work, None)
        if batch := self.batch_of(work):
            batch.requests.remove(work)
            self.batches = [batch for batch in self.batches if batch.requests]
        else:
            (self.waiting if work in self.waiting else self.prefilling).remove(work)

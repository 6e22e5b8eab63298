"""Lets waiting work start once its model and its KV have room, and ends a wait that lasts too long."""

import time
from collections.abc import Sequence

from omlx.core.cache.prefix_cache import PrefixMatch
from omlx.core.engine.memory_manager import MemoryManager
from omlx.core.engine.model_pool import ModelPool
from omlx.core.engine.request import Job, Model, Request
from omlx.core.engine.scheduler import Scheduler
from omlx.core.errors import Unavailable
from omlx.core.units import format_size

# How long to wait for memory that other programs hold. Waiting for our own requests to end has no deadline.
WAIT_SECONDS = 60.0
# How long requests and jobs may pass one of the other kind that waits for memory.
PASSING_SECONDS = 5.0
# How long a request waits for its prefix to reach the disk. After that it computes what is missing.
WRITER_SECONDS = 2.0


class Admission:
    def __init__(self, scheduler: Scheduler, pool: ModelPool, memory_manager: MemoryManager) -> None:
        self._scheduler = scheduler
        self._pool = pool
        self._memory_manager = memory_manager

    def waits_for_prefix(self, request: Request) -> bool:
        """Whether the request should wait for its prefix, which is about to be written or computed."""
        if request.model not in self._pool.loaded:
            return False
        runner = self._pool.runner(request.model)
        if runner.cache.is_arriving(request.tokens):
            request.awaits_disk_since = request.awaits_disk_since or time.monotonic()
            if time.monotonic() - request.awaits_disk_since < WRITER_SECONDS:
                return True
        if not (found := self._scheduler.leader(request)):
            return False
        leader, shared = found
        if not runner.cache.enabled or runner.cache.plan(request.tokens).length >= shared:
            return False
        runner.expect_branch(leader, shared)
        return True

    def admit(self, request: Request) -> PrefixMatch | None:
        """Load the model and make room. The plan is None while the request must wait. Raises Unavailable."""
        model = request.model
        if self._gives_way(request, self._scheduler.jobs):
            return None
        if model not in self._pool.loaded and not self._load(request):
            return None
        cache = self._pool.runner(model).cache
        for allow_truncate in (request.background, True):
            plan = cache.plan(request.tokens, allow_truncate)
            need = self._need(request, reads_disk=plan.length > plan.num_in_ram)
            if self._memory_manager.make_room(need - plan.reused_bytes, model, spare=plan.source):
                request.blocked_since = None
                return plan
            if self._memory_manager.is_draining:
                break
        else:
            # Not even the source can stay in RAM, so the prefix comes back from the disk.
            if self._memory_manager.make_room(need := self._need(request, reads_disk=plan.length > 0), model):
                request.blocked_since = None
                return cache.plan(request.tokens, allow_truncate=True)
        self._wait(request, need)
        return None

    def admit_job(self, job: Job) -> bool:
        """Raises Unavailable."""
        need = job.scratch + self._memory_manager.reserved() + self._unloaded(job.model)
        if not self._gives_way(job, self._scheduler.waiting[:1]) and self._memory_manager.make_room(need, job.model):
            job.blocked_since = None
            self._memory_manager.record_peak(job.scratch + self._unloaded(job.model))
            return True
        self._wait(job, need)
        return False

    def _gives_way(self, work: Request | Job, others: Sequence[Request | Job]) -> bool:
        """Whether earlier work has long waited for memory that is ours to free. It would starve if it were passed."""
        before = min(work.arrived, time.monotonic() - PASSING_SECONDS)
        return self._is_working and any(other.blocked_since is not None and other.arrived < before for other in others)

    @property
    def _is_working(self) -> bool:
        return bool(self._scheduler.busy_models)

    def _unloaded(self, model: Model) -> int:
        return 0 if model in self._pool.loaded else model.memory.weights

    def _need(self, request: Request, reads_disk: bool) -> int:
        memory, length = request.model.memory, len(request.tokens)
        # Alone, a request restores in the room that it later computes in. Others' steps run between its pieces.
        restoring = memory.restoring(length) if reads_disk and self._scheduler.running else 0
        return memory.resident(1, length) + self._memory_manager.reserved(request) + restoring

    def _load(self, request: Request) -> bool:
        need = request.model.memory.weights + self._need(request, reads_disk=False)
        if not self._memory_manager.make_room(need):
            self._wait(request, need)
            return False
        self._memory_manager.record_peak(request.model.memory.weights)
        request.phase, request.blocked_since, started = "load", None, time.monotonic()
        self._pool.worker(request.model)
        request.phase = "queue"
        request.seconds["load"] += time.monotonic() - started
        return True

    def _wait(self, work: Request | Job, need: int) -> None:
        now = time.monotonic()
        if work.blocked_since is None or self._is_working:
            work.blocked_since = now
        elif now - work.blocked_since > WAIT_SECONDS:
            raise Unavailable(
                f"This request needs {format_size(need)}, and for {WAIT_SECONDS:.0f} s only "
                f"{format_size(max(0, self._memory_manager.room()))} has been free under the memory ceiling "
                f"({format_size(self._memory_manager.ceiling)} now). Close other programs, unload a pinned model, "
                "or use --memory-guard aggressive."
            )

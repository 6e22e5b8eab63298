"""Admission: waiting work starts once its model is loaded and its memory is reserved."""

import dataclasses
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from omlx.core.cache.keys import common_prefix
from omlx.core.engine.memory_manager import MemoryManager
from omlx.core.engine.queues import Queues
from omlx.core.engine.request import Job, Request
from omlx.core.engine.step import Load, NewRequest, Restore
from omlx.core.errors import Unavailable
from omlx.core.units import format_size

if TYPE_CHECKING:
    from omlx.core.engine.model_pool import ModelPool

# How long to wait for memory that other programs hold. Waiting for our own requests to end has no deadline.
WAIT_SECONDS = 60.0
# How long requests may pass a job that waits for memory, and jobs a request.
PASSING_SECONDS = 5.0
# How long a request waits for its prefix to reach the disk. After that it computes what is missing.
WRITER_SECONDS = 2.0
# A request waits for another's prefill only if that saves it at least this many tokens.
MIN_COMMON_PREFIX = 16
# While no request comes or goes, planning again for those that wait may take this share of decoding's time.
_PLANNING_SHARE = 0.02
_MAX_PLANNING_GAP = 0.25
# How long a prefill puts off its next chunk for a request that is about to take its prefix.
_LENDING_SECONDS = 0.25


class Admission:
    """Decides which waiting work starts next, and fails work that has waited too long for other programs' memory."""

    def __init__(self, queues: Queues, pool: "ModelPool", memory: MemoryManager) -> None:
        self._queues, self._pool, self._memory = queues, pool, memory
        self._planned_for: object = None
        self._next_plan = 0.0
        # The request at whose search of the index the last plan stopped, and when that search began.
        self._searching: tuple[Request, float] | None = None

    def admit(self) -> Load | Restore | None:
        """Return the step that starts a waiting request, or that loads a model for waiting work."""
        if model := self._pool.finished_loading():
            return Load(model.id)
        queues, started, was_searching = self._queues, time.monotonic(), self._searching
        self._searching = None
        if not (queues.waiting or queues.jobs):
            return None
        state = [each.id for each in queues.work], [(each.phase, each.num_computed) for each in queues.prefilling]
        if queues.batches and state == self._planned_for and started < self._next_plan:
            return None
        step = self._plan()
        if self._searching and was_searching and self._searching[0] is was_searching[0]:
            self._searching = was_searching
        self._planned_for = None if step or self._searching else state
        self._next_plan = started + min((time.monotonic() - started) / _PLANNING_SHARE, _MAX_PLANNING_GAP)
        return step

    @property
    def lender(self) -> Request | None:
        """The prefill that should not start a sliced chunk now, since a request is about to take its prefix."""
        if not self._searching or time.monotonic() - self._searching[1] > _LENDING_SECONDS:
            return None
        return self._queues.owners.get(self._searching[0], (None, 0))[0]

    def _plan(self) -> Load | Restore | None:
        for job in list(self._queues.jobs):
            if not self._queues.running_job and (load := self._admit_job(job)):
                return load
        for request in self._queues.candidates():
            if request.background and request.model not in self._pool.loaded:
                # A prefetch is not worth loading a model for, least of all one that was just told to unload.
                self._queues.abort(request, "cancelled")
                continue
            if self._waits_for_owner(request):
                continue
            if not self._is_looked_up(request):
                self._searching = request, time.monotonic()
                break
            if request.model in self._pool.loading or self._waits_for_prefix(request):
                continue
            if not self._must_yield(request, self._queues.jobs) and (step := self._admit_request(request)):
                self._queues.blocked_since.pop(request, None)
                return step
            # Later requests wait too, or a long one would never get its turn. They may pass one that only other
            # programs hold up.
            if self._is_working or self._memory.is_draining:
                break
        return None

    def _admit_request(self, request: Request) -> Load | Restore | None:
        model, memory = request.model, self._memory
        if model not in self._pool.loaded:
            return self._load(request, self._need(request, reads_disk=False))
        cache, length = self._pool.runner(model).cache, len(request.tokens)
        # First keep the cached sequence that is matched, then allow it to be cut short, and at last evict it.
        for allow_truncate, keeps_source in ((request.background, True), (True, True), (True, False)):
            match = cache.match_prefix(request.tokens[:1] if request.is_scoring else request.tokens, allow_truncate)
            need = self._need(request, reads_disk=match.length > match.num_in_ram * keeps_source)
            # A longer sequence that is taken over gives up its extra room only after a copy.
            reused = min(match.reused_bytes, model.memory.kv_bytes([length]))
            copying = model.memory.copy_bytes([max(length, match.split_length * keeps_source)])
            # The need covers a copy of the request's own length, but the source may be much longer.
            need += copying - model.memory.copy_bytes([length])
            if memory.make_room(need - reused * keeps_source, model, match.source if keeps_source else None):
                copying = copying if match.source else 0
                reading = model.memory.restore_bytes(match.length - match.num_in_ram) if match.length else 0
                memory.record_peak(model.memory.kv_bytes([length]) + max(copying, reading) - reused)
                return Restore(model.id, request.id, _describe(request, allow_truncate))
            if memory.is_draining:
                break
        self._wait(request, need)
        return None

    def _admit_job(self, job: Job) -> Load | None:
        need = job.scratch + self._memory.reserved()
        if job.model in self._pool.loading:
            return None
        if self._must_yield(job, self._queues.waiting[:1]):
            self._wait(job, need)
        elif job.model not in self._pool.loaded:
            return self._load(job, need)
        elif self._memory.make_room(need, job.model):
            self._memory.record_peak(job.scratch)
            self._queues.blocked_since.pop(job, None)
            self._queues.running_job = job
        else:
            self._wait(job, need)
        return None

    def _load(self, work: Request | Job, need: int) -> Load | None:
        weights = -1
        # Making room may unload the last model that shared this one's weights.
        while weights != (weights := self._pool.bytes_added_by(work.model)):
            if not self._memory.make_room(weights + need):
                self._wait(work, weights + need)
                return None
        self._queues.blocked_since.pop(work, None)
        self._memory.record_peak(weights)
        return Load(work.model.id)

    def _waits_for_owner(self, request: Request) -> bool:
        """Whether a prefill has yet to compute the prefix that the request waits for, or cannot lend its KV now."""
        owner, length = self._queues.owners.get(request, (None, 0))
        if owner and owner in self._queues.prefilling:
            return owner.num_computed < length or owner in self._queues.mid_chunk
        for other in self._queues.mid_chunk:
            if other.model is request.model and not request.is_scoring:
                length = min(common_prefix(other.tokens, request.tokens), other.num_computed)
                if self._pool.runner(other.model).cache.is_worth_borrowing(request.tokens, length):
                    self._queues.owners[request] = other, length
                    return True
        return False

    def _is_looked_up(self, request: Request) -> bool:
        """Start or continue the search for a request's prefix in the disk's index, and return whether it has ended."""
        if request.model in self._pool.loaded:
            search, cache = self._queues.look_ups.pop(request, None), self._pool.runner(request.model).cache
            for _ in (search := search or cache.look_up(request.tokens, polls=True)):
                self._queues.look_ups[request] = search
                return False
        return True

    def _waits_for_prefix(self, request: Request) -> bool:
        """Whether the request should wait for a prefix that is about to be written, restored or computed."""
        if request.model not in self._pool.loaded or request.is_scoring:
            return False
        cache = self._pool.runner(request.model).cache
        if cache.is_being_written(request.tokens):
            since = self._queues.awaits_writer_since.setdefault(request, time.monotonic())
            if time.monotonic() - since < WRITER_SECONDS:
                return True
        owner, length = self._find_prefix_owner(request)
        if not (owner and cache.enabled):
            return False
        # Reading the same files beside the owner would make a second copy of a prefix that can be shared.
        would_copy = owner.phase == "restore" and cache.can_share
        if not would_copy and length - cache.match_prefix(request.tokens).length < MIN_COMMON_PREFIX:
            return False
        self._queues.branches.setdefault(owner, set()).add(length)
        self._queues.owners[request] = owner, length
        return True

    def _find_prefix_owner(self, request: Request) -> tuple[Request | None, int]:
        """Return a prefill that is about to compute some of this request's prompt, and where the two prompts part."""
        found = []
        for other in self._queues.prefilling:
            if other.model is request.model:
                length = min(common_prefix(other.tokens, request.tokens), len(request.tokens) - 1)
                if length >= MIN_COMMON_PREFIX and other.num_computed < length:
                    found.append((other, length))
        return max(found, key=lambda pair: pair[1], default=(None, 0))

    def _must_yield(self, work: Request | Job, others: Sequence[Request | Job]) -> bool:
        """Whether earlier work has long waited for memory that is ours to free. It would starve if it were passed."""
        before = min(work.arrived, time.monotonic() - PASSING_SECONDS)
        return self._is_working and any(each in self._queues.blocked_since and each.arrived < before for each in others)

    @property
    def _is_working(self) -> bool:
        return bool(self._queues.running_work or self._pool.loading)

    def _need(self, request: Request, reads_disk: bool) -> int:
        memory, length = request.model.memory, len(request.tokens)
        # A lone request restores in the room that it later computes in. Other requests' steps run between its pieces.
        reading = memory.restore_bytes(length) if reads_disk and self._queues.running else 0
        held = memory.kv_bytes([length]) + request.model.image_bytes(request.images_ahead)
        return held + self._memory.reserved(request) + reading

    def _wait(self, work: Request | Job, need: int) -> None:
        now, blocked_since = time.monotonic(), self._queues.blocked_since
        if work not in blocked_since or self._is_working:
            blocked_since[work] = now
        elif now - blocked_since[work] > WAIT_SECONDS:
            error = Unavailable(
                f"This request needs {format_size(need)}, and for {WAIT_SECONDS:.0f} s only "
                f"{format_size(max(0, self._memory.free_bytes()))} has been free under the memory ceiling "
                f"({format_size(self._memory.ceiling)} now). Close other programs, unload a pinned model, "
                "or use --memory-guard aggressive."
            )
            self._queues.abort(work, error)


def _describe(request: Request, allow_truncate: bool) -> NewRequest:
    prompt, output = dataclasses.replace(request.prompt, text=""), request.tokens[request.num_prompt :].tolist()
    return NewRequest(
        prompt, output, request.sampling, request.label, request.background, allow_truncate, request.is_scoring
    )

"""The scheduler: `schedule` chooses the next step, and `update` applies its output to the requests.

A request waits until it is admitted, restores its cached prefix, prefills alone in chunks, and then decodes in a batch.
When memory runs out, the newest request is preempted into the cache. Nothing here touches a tensor.
"""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from omlx.core.cache.checkpoints import CheckpointPlan
from omlx.core.cache.keys import BLOCK
from omlx.core.cache.labels import PRIVATE
from omlx.core.engine.admission import Admission
from omlx.core.engine.history import History
from omlx.core.engine.image_chunks import ImagesAhead
from omlx.core.engine.memory_manager import MemoryManager
from omlx.core.engine.memory_model import LAST_CHUNK, MIN_CHUNK, SCORING_SHAPES
from omlx.core.engine.output import Emit, OutputProcessor
from omlx.core.engine.queues import Batch, Queues
from omlx.core.engine.request import Job, Outcome, Request
from omlx.core.engine.step import (
    DraftRequest,
    Encode,
    Forward,
    Propose,
    Release,
    Restore,
    Row,
    RunJob,
    Step,
    Unload,
)
from omlx.core.engine.time_share import TimeShare
from omlx.core.engine.updater import Updater
from omlx.core.models.batching import Batching
from omlx.core.parsing.constraint import Mask
from omlx.core.types.images import ImageSpan

if TYPE_CHECKING:
    from omlx.core.engine.worker import Worker

log = logging.getLogger(__name__)

# Only the CPU's program can pause in a prompt's last chunk. After this many tokens, only a short one is quick.
_LONG_CONTEXT = 32768


class Scheduler:
    """One plain decoding step may be in flight while the next is scheduled. Every step gets one `update`, in order."""

    def __init__(self, worker: "Worker", max_running: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self.queues = Queues(max_running)
        self.memory = MemoryManager(worker, self.queues)
        self.history = History()
        self.time_share = TimeShare(worker.device.traits.prefill_chunk, worker.device.traits.pause_seconds)
        self._worker, self._clock = worker, clock
        self._admission = Admission(self.queues, worker.pool, self.memory)
        self._outputs = OutputProcessor()
        self._updater = Updater(self.queues, self.memory, self.time_share, self.history, self._outputs)
        # The steps that await their update, each with whether it overlaps the one before on the same requests.
        self._in_flight: list[tuple[Step, bool]] = []
        self._started = clock()

    def add(self, request: Request, emit: Emit) -> None:
        for other in self.queues.requests:
            if other.background and not request.background:
                self.abort(other)
        self._worker.pool.register(request.model)
        self._outputs.add(request, emit)
        self.queues.by_id[request.id] = request
        self.queues.waiting.append(request)

    def add_job(self, job: Job) -> None:
        self._worker.add_job(job)
        self.queues.jobs.append(job)

    def abort(self, work: Request | Job, outcome: Outcome = "cancelled") -> None:
        """End a job now, or a request in the next step."""
        self.queues.abort(work, outcome)

    def abandon(self, error: Exception) -> None:
        """Fail all work at once, without the worker. This is for an engine that cannot take another step."""
        for work in self.queues.work:
            self._outputs.finish(work, error) if isinstance(work, Request) else self.abort(work, error)

    @property
    def needs_cleanup(self) -> bool:
        """Whether a request is due to be released, or a model to be unloaded."""
        return any(map(self.queues.must_leave, self.queues.requests)) or bool(
            self._worker.pool.expired(self.queues.wanted_models)
        )

    def masks(self, step: Forward) -> dict[str, Mask]:
        """Return the tokens that each constrained request of a step allows next."""
        requests = (self.queues.by_id[row.request_id] for row in step.rows)
        return {request.id: request.mask for request in requests if request.mask is not None}

    def schedule(self) -> Step | None:
        """Return the next step. None means that there is nothing to do, or nothing until the step in flight ends."""
        if not self._in_flight:
            self._started = self._clock()
        if leaving := next(filter(self.queues.must_leave, self.queues.requests), None):
            step: Step | None = self._release(leaving)
        elif expired := self._worker.pool.expired(self.queues.wanted_models):
            step = Unload(expired.id)
        elif self.queues.batches and self.time_share.is_decode_overdue:
            step = self._decode(self.queues.batches[0])
        else:
            step = self._admission.admit() or self._next_turn()
        if step:
            ids = {row.request_id for row in step.rows} if isinstance(step, Forward) else set()
            self._in_flight.append((step, not ids.isdisjoint(self._in_flight_ids())))
        return step

    def _next_turn(self) -> Step | None:
        queues, job = self.queues, self.queues.running_job
        prefilling = [request for request in queues.prefilling if not self._worker.towers.is_waiting(request.id)]
        if queues.batches and (lender := self._admission.lender) in prefilling and lender not in queues.mid_chunk:
            prefilling.remove(lender)
        if queues.batches and (self.time_share.is_decode_due or not (prefilling or job)):
            return self._decode(queues.batches[0])
        if job and not (prefilling and self.time_share.job_went_last):
            return RunJob(job.model.id, job.id)
        if prefilling:
            # A cancelled request is still here only to end its chunk.
            cancelled = next(filter(queues.aborted.__contains__, prefilling), None)
            request = cancelled or self.time_share.next_prefill(prefilling)
            if request in queues.mid_chunk:
                return self._next_slice(request)
            return Restore(request.model.id, request.id) if request.phase == "restore" else self._prefill(request)
        self.memory.make_room(0)
        return None

    def _next_slice(self, request: Request) -> Forward:
        return dataclasses.replace(self.queues.mid_chunk[request], slice_seconds=self.time_share.slice_seconds(request))

    def _prefill(self, request: Request) -> Step | None:
        """Return the request's next chunk, which ends on a checkpoint and fits the free memory, or first its image."""
        memory, start, remaining = request.model.memory, request.num_computed, request.num_remaining
        traits, has_streams = self._worker.device.traits, bool(self.queues.batches)
        prefers_slices = traits.slices_chunks and memory.can_slice and not request.background
        longest_last = MIN_CHUNK if prefers_slices and has_streams and start > _LONG_CONTEXT else LAST_CHUNK
        # A prompt that is sent again runs only its last token, which rounds differently alone than in a chunk.
        if request.max_tokens and remaining > (1 if request.sampling.is_seeded else longest_last):
            remaining -= 1
        branches = dict.fromkeys(self.queues.branches.get(request, ()), CheckpointPlan("branch", eager=False))
        images = ImagesAhead(request)
        checkpoints = {images.boundary_from(at): plan for at, plan in (branches | request.checkpoints).items()}
        longest = affordable = self.time_share.chunk(request, has_streams)
        if prefers_slices and remaining > affordable:
            longest = self.time_share.max_chunk
            # Without omlx's attention, cuDNN plans for 40 ms or more for each length of context that is new to it.
            longest -= start % longest if memory.joins_prefix and self._worker.device.kind == "cuda" else 0
        score_rows = scoring = 0
        if request.is_scoring:
            longest, score_rows, scoring = self._scoring_shape(request, min(affordable, remaining))
        chunk = min(longest, remaining, *(at - start for at in checkpoints if at > start))
        if has_streams and chunk <= traits.max_unsliced:
            # This chunk cannot pause, so it must be short.
            chunk = min(chunk, LAST_CHUNK)
        chunk = memory.fit_chunk(images.limit(chunk), start, math.inf)
        if (image := images.within(chunk)) and image is not request.encoded:
            return self._encode(request, image)
        if on_modules := bool(image and images.need_modules):
            memory = memory.on_modules
        is_joined = memory.joins_prefix and self._worker.ram and self._worker.ram.shared_bytes
        extra = scoring + (memory.copy_bytes([start]) if is_joined else 0)
        # An image's chunk may have to be whole, and on the modules it is slower than the chunks that were timed.
        is_slow = prefers_slices or on_modules or chunk > affordable
        may_slice = has_streams and is_slow and memory.can_slice and not score_rows
        # A paused chunk keeps its scratch, so it must leave the room that the other requests' steps need.
        spare = self.memory.reserved() if may_slice else 0
        fits = self.memory.make_room(memory.scratch(chunk, start + chunk) + extra + spare)
        if force_fused := memory.can_force_fusion and not fits:
            memory = memory.fused
        room = self.memory.free_bytes() - extra - spare
        chunk = images.whole(memory.fit_chunk(chunk, start, room))
        is_sliced = may_slice and memory.scratch(chunk, start + chunk) <= room
        self.memory.record_peak(memory.scratch(chunk, start + chunk) + extra)
        row = Row(
            request.id, start, chunk, checkpoint=checkpoints.get(start + chunk), is_constrained=_is_masked(request)
        )
        samples = chunk == request.num_remaining and request.max_tokens > 0
        return Forward(
            request.model.id,
            [row],
            True,
            samples,
            force_fused,
            slice_seconds=self.time_share.slice_seconds(request) if is_sliced else None,
            on_modules=on_modules,
            score_rows=score_rows,
        )

    def _scoring_shape(self, request: Request, wanted: int) -> tuple[int, int, int]:
        """Return the longest chunk to score in the memory that can be freed, the head's rows, and the logits' size."""
        memory = request.model.memory
        for longest, num_rows in SCORING_SHAPES[:-1]:
            need = memory.scoring_bytes(chunk := min(wanted, longest), num_rows)
            if self.memory.make_room(need + memory.scratch(chunk, request.num_computed + chunk)):
                return chunk, num_rows, need
        return min(wanted, SCORING_SHAPES[-1][0]), SCORING_SHAPES[-1][1], 0

    def _encode(self, request: Request, image: ImageSpan) -> Step | None:
        """Return a step of the tower. If that has yet to be loaded, the RAM cache first gives up the room for it."""
        weights = self.memory.unloaded_tower_bytes(request.model)
        if weights and not self.memory.make_room(weights) and self.memory.is_draining:
            return self._decode(self.queues.batches[0]) if self.queues.batches else None
        self.memory.record_peak(weights)
        return Encode(request.model.id, request.id, image)

    def _decode(self, batch: Batch) -> Step | None:
        requests, memory, in_flight = batch.requests, batch.model.memory, self._in_flight_ids()
        if is_ahead := any(request.id in in_flight for request in requests):
            is_ending = all(request.num_output + 1 >= request.max_tokens for request in requests)
            if is_ending or in_flight != [request.id for request in requests] or not self._worker.overlaps_steps:
                return None
        can_pack = len(requests) == 1 or memory.batching == Batching.PACKED
        if not can_pack and (lagging := next((each for each in requests if each.num_remaining > 1), None)):
            row = Row(lagging.id, lagging.num_computed, lagging.num_remaining - 1, self._take_unsent_tokens(lagging))
            return Forward(batch.model.id, [row], samples=False)
        if can_pack and all(request.draft is None for request in requests) and (wanted := self._draft_requests(batch)):
            return None if is_ahead else Propose(batch.model.id, wanted)
        lengths = [length + is_ahead for length in batch.lengths]
        ends = [len(request.tokens) + is_ahead for request in requests]
        at_once_bytes = 0
        if num_growing := sum(
            (end - 1) // BLOCK > (start - 1) // BLOCK for start, end in zip(lengths, ends, strict=True)
        ):
            num_growing = len(requests) if memory.batching == Batching.PADDED else num_growing
            need = num_growing * BLOCK * memory.token_bytes + memory.copy_bytes(lengths) + memory.decode_bytes(lengths)
            if not self.memory.make_room(need):
                return self._preempt()
            copied = min(self._worker.device.traits.at_once_bytes, memory.kv_bytes([max(lengths)]))
            at_once_bytes = copied if self.memory.free_bytes() >= need + num_growing * copied else 0
            self.memory.record_peak(need + num_growing * at_once_bytes)
        rows = [
            Row(
                request.id,
                start,
                end - start,
                self._take_unsent_tokens(request),
                drafted,
                is_constrained=_is_masked(request),
            )
            for request, start, end in zip(requests, lengths, ends, strict=True)
            for drafted in [request.draft.tokens if request.draft and can_pack else []]
        ]
        self.time_share.start_decode()
        self.queues.batches.append(self.queues.batches.pop(0))
        return Forward(batch.model.id, rows, at_once_bytes=at_once_bytes)

    def _draft_requests(self, batch: Batch) -> list[DraftRequest]:
        limits, memory = batch.speculation.choose(batch.requests), batch.model.memory
        num_positions = sum(limits.values()) + sum(request.num_remaining for request in batch.requests)
        # One request's positions are always reserved. More are run only in memory that happens to be free.
        if limits and num_positions > memory.max_positions:
            if (need := memory.decode_bytes(batch.lengths, num_positions)) > self.memory.free_bytes():
                return []
            self.memory.record_peak(need)
        return [DraftRequest(request.id, request.tokens, limit) for request, limit in limits.items()]

    def _preempt(self) -> Step | None:
        """Free memory for a batch that must grow: wait for the writer or a chunk, or preempt the newest request."""
        if self.memory.is_draining or self._in_flight:
            return None
        if self.queues.mid_chunk:
            return self._next_slice(next(iter(self.queues.mid_chunk)))
        newest = max(self.queues.running, key=lambda request: request.arrived)
        log.info("Preempting request %s until there is memory for it", newest.id)
        return self._release(newest)

    def _release(self, request: Request) -> Release | None:
        if request.id in self._in_flight_ids():
            return None
        is_recorded = (request.outcome or request in self.queues.aborted) and request.label != PRIVATE
        counts = request.cache_counts() if is_recorded else None
        return Release(
            request.model.id,
            request.id,
            self._take_unsent_tokens(request),
            request.num_computed,
            not request.has_invalid_kv,
            counts,
        )

    def _in_flight_ids(self) -> list[str]:
        """Return the ids of the requests whose next token is being sampled."""
        return [row.request_id for step, _ in self._in_flight if isinstance(step, Forward) for row in step.rows]

    def _take_unsent_tokens(self, request: Request) -> list[int]:
        """Return the request's tokens that the worker has not been sent, and count them as sent."""
        num_sent, self.queues.num_sent[request] = (
            self.queues.num_sent.get(request, len(request.tokens)),
            len(request.tokens),
        )
        return request.tokens[num_sent:].tolist()

    def update(self, step: Step, output: Any) -> None:
        """Apply the output of the oldest step in flight, or the exception that it raised."""
        _, was_overlapped = self._in_flight.pop(0)
        self._updater.apply(step, output, lambda: self._clock() - self._started, was_overlapped)
        # The time spent on drafting is charged to the step that verifies the drafts.
        if not isinstance(step, Propose):
            self._started = self._clock()


def _is_masked(request: Request) -> bool:
    return request.mask is not None or request.parser.constrained

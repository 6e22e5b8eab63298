"""The second half of the scheduler: applies each step's output. No other code changes a request."""

import logging
import time
from collections.abc import Callable
from typing import Any

from omlx.core.cache.keys import BLOCK
from omlx.core.engine.history import History
from omlx.core.engine.memory_manager import MemoryManager
from omlx.core.engine.output import OutputProcessor
from omlx.core.engine.queues import Batch, Queues
from omlx.core.engine.request import Request
from omlx.core.engine.step import (
    Encode,
    Forward,
    ForwardOutput,
    Load,
    Propose,
    Release,
    Restore,
    RestoreOutput,
    Row,
    RunJob,
    Step,
)
from omlx.core.engine.time_share import TimeShare
from omlx.core.errors import OmlxError
from omlx.core.models.batching import Batching

log = logging.getLogger(__name__)


class Updater:
    def __init__(
        self, queues: Queues, memory: MemoryManager, time_share: TimeShare, history: History, outputs: OutputProcessor
    ) -> None:
        self._queues, self._memory, self._time_share = queues, memory, time_share
        self._history, self._outputs = history, outputs

    def apply(self, step: Step, output: Any, elapsed: Callable[[], float], was_overlapped: bool) -> None:
        """Apply a step's output, or the exception that it raised. `elapsed` gives the time that the step has taken."""
        try:
            if isinstance(output, Exception):
                raise output
            self._dispatch(step, output, elapsed, was_overlapped)
        except Exception as error:  # noqa: BLE001 (no request's failure may end the engine)
            self._fail(step, error)

    def _dispatch(self, step: Step, output: Any, elapsed: Callable[[], float], was_overlapped: bool) -> None:
        match step:
            case Forward(is_prefill=True):
                self._prefill(step, output, elapsed())
            case Forward():
                self._decode(step, output, elapsed, was_overlapped)
            case Restore():
                self._restore(step, output, elapsed())
            case Encode():
                self._encode(step, output, elapsed())
            case Propose():
                for wanted, draft in zip(step.requests, output, strict=True):
                    self._queues.by_id[wanted.request_id].draft = draft
            case Release():
                self._release(self._queues.by_id[step.request_id])
            case Load():
                for request in (each for each in self._queues.waiting if each.model.id == step.model):
                    request.phase = "queue" if output else "load"
                    request.seconds["load"] += min(output, time.monotonic() - request.arrived)
            case RunJob():
                self._time_share.record_other(elapsed(), None, bool(self._queues.batches))
                if output and (job := self._queues.running_job):
                    self._queues.remove(job)
                    job.result.set_result(job.latest)

    def _restore(self, step: Restore, output: RestoreOutput | None, seconds: float) -> None:
        request = self._queues.by_id[step.request_id]
        if step.new:
            self._queues.remove(request)
            self._queues.prefilling.append(request)
            request.phase = "restore"
        request.seconds["restore"] += seconds
        if output:
            request.phase, request.num_computed = "prefill", output.restored.num_tokens
            request.checkpoints, request.cache_root = output.checkpoints, output.cache_root
            # A preempted request reports what it first found.
            if not request.num_prefilled:
                request.restored = output.restored
            self._outputs.prepare_mask(request)
        self._time_share.record_other(seconds, request, bool(self._queues.batches))

    def _encode(self, step: Encode, is_done: bool, seconds: float) -> None:
        request = self._queues.by_id[step.request_id]
        request.encoded = step.image if is_done else None
        request.seconds["prefill"] += seconds
        self._history.num_encoded += is_done
        self._time_share.record_other(seconds, request, bool(self._queues.batches))

    def _prefill(self, step: Forward, output: ForwardOutput, seconds: float) -> None:
        (row,) = step.rows
        request = self._queues.by_id[row.request_id]
        num_tokens = 0 if output.is_mid_chunk else row.num_tokens
        request.num_computed += num_tokens
        request.num_prefilled += num_tokens
        request.seconds["prefill"] += seconds
        self._history.num_prefilled += num_tokens
        self._time_share.record_other(seconds, request, bool(self._queues.batches))
        self._time_share.record_speed(request, seconds, num_tokens)
        if output.is_mid_chunk:
            self._queues.mid_chunk[request] = step
            return
        self._queues.mid_chunk.pop(request, None)
        if request in self._queues.aborted:
            return
        if step.score_rows:
            # After a preemption, the first scores are computed again.
            self._outputs.append_scores(request, output.read_scores()[request.num_scored - row.start :])
        if step.samples:
            request.phase = "decode"
            self._accept(request, row, output)
            self._join_batch(request)
        elif not request.num_remaining:
            self._outputs.finish(request, "length")

    def _decode(self, step: Forward, output: ForwardOutput, elapsed: Callable[[], float], was_overlapped: bool) -> None:
        results: dict[Request, tuple[Row, int]] = {}
        for row in step.rows:
            request = self._queues.by_id[row.request_id]
            is_live = step.samples and not self._queues.must_leave(request)
            num_accepted = self._accept(request, row, output) if is_live else 0
            # A recurrent state can only go back to the start of the row, so its next row runs these tokens again.
            is_kept = num_accepted == len(row.draft_tokens) or request.model.memory.can_trim
            request.num_computed = row.start + (row.num_tokens + num_accepted if is_kept else 0)
            request.max_batch_size = max(request.max_batch_size, len(step.rows))
            self._history.add_decoded(is_live + num_accepted, is_live * len(row.draft_tokens), num_accepted)
            results[request] = row, num_accepted
        if step.samples and (batch := self._queues.batch_of(request)):
            self._time_share.record_decode(seconds := elapsed(), step.can_overlap)
            batch.speculation.record(results, seconds, was_overlapped)
        for request in results:
            request.draft = None

    def _accept(self, request: Request, row: Row, output: ForwardOutput) -> int:
        """Append sampled tokens up to the first that differs from its draft token. Returns how many drafts held."""
        request.can_draft = request.id in output.can_draft
        request.num_drafted += len(row.draft_tokens)
        for num_accepted, draft_token in enumerate([*row.draft_tokens, None]):
            token, logprob = output.read(request.id, num_accepted, request.mask)
            request.num_accepted += bool(num_accepted)
            self._outputs.append_token(request, token, logprob)
            if request.outcome or token != draft_token:
                break
        return num_accepted

    def _join_batch(self, request: Request) -> None:
        """Move a prefilled request into its model's batch, or into a new one if padding would cost more."""
        memory, length = request.model.memory, request.num_computed

        def padding(batch: Batch) -> int:
            return (
                memory.kv_bytes([*batch.lengths, length]) - memory.kv_bytes(batch.lengths) - memory.kv_bytes([length])
            )

        can_batch = memory.batching and not request.no_batching
        others = (
            b for b in self._queues.batches if can_batch and b.model is request.model and not b.requests[0].no_batching
        )
        # A step costs about the bytes that it reads, and a second batch reads the weights again.
        batch = min((each for each in others if padding(each) <= memory.weights), key=padding, default=None)
        lengths = [*(batch.lengths if batch else ()), length]
        need = memory.decode_bytes(lengths, memory.max_positions)
        if batch and memory.batching == Batching.PADDED:
            need += padding(batch) + len(lengths) * BLOCK * memory.token_bytes + memory.copy_bytes(lengths)
            batch = batch if self._memory.make_room(need + self._memory.reserved()) else None
        self._queues.remove(request)
        if not batch:
            self._queues.batches.append(batch := Batch(request.model))
        batch.requests.append(request)
        self._queues.num_sent[request] = length
        self._memory.record_peak(need if len(batch.requests) == len(lengths) else memory.decode_bytes([length]))

    def _release(self, request: Request) -> None:
        """End a request, or put a preempted one first in the queue. It resumes from whatever the cache kept."""
        self._queues.remove(request)
        if request in self._queues.aborted:
            self._outputs.finish(request, self._queues.aborted.pop(request))
        if request.outcome is None:
            request.phase, request.num_computed, request.draft, request.has_invalid_kv = "queue", 0, None, False
            request.encoded = None
            self._queues.waiting.insert(0, request)
            return
        del self._queues.by_id[request.id]
        if isinstance(request.outcome, Exception) and not isinstance(request.outcome, OmlxError):
            log.error("Request %s failed", request.id, exc_info=request.outcome)
        self._history.add(request)
        if request.on_finished:
            request.on_finished(request)

    def _fail(self, step: Step, error: Exception) -> None:
        """A lone request fails with its step's error. Several start again, each alone, so that only the cause fails."""
        match step:
            case Forward():
                ids = [row.request_id for row in step.rows]
            case Propose():
                ids = [wanted.request_id for wanted in step.requests]
            case Release(keep=False):
                log.error("Request %s could not be released", step.request_id, exc_info=error)
                if stuck := self._queues.by_id.get(step.request_id):
                    self._outputs.finish(stuck, error)
                    self._release(stuck)
                return
            case Restore() | Encode() | Release():
                ids = [step.request_id]
            case _:
                failed = [self._queues.running_job] if isinstance(step, RunJob) else self._queues.work
                for work in (each for each in failed if each and each.model.id == step.model):
                    self._queues.abort(work, error)
                return
        if len(ids) > 1:
            log.warning("A batch failed (%s), so its requests go on one by one.", error)
        for request in filter(None, map(self._queues.by_id.get, ids)):
            if request.outcome is not None:
                log.warning("A step failed after request %s had ended (%s).", request.id, error)
            if len(ids) == 1:
                self._outputs.finish(request, error)
            request.has_invalid_kv = request.no_batching = True

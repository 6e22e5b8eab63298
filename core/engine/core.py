"""One turn of the engine: end what is over, admit what fits, run one step, and feed the cache's writer."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import mlx.core as mx

from omlx.core.cache.disk import DiskTier
from omlx.core.cache.keys import BLOCK
from omlx.core.cache.labels import PRIVATE
from omlx.core.cache.ram import RamTier
from omlx.core.cache.store import Store
from omlx.core.config.settings import Settings
from omlx.core.devices.device import Device
from omlx.core.engine.admission import Admission
from omlx.core.engine.history import History, counts_of, decoded_by
from omlx.core.engine.memory_manager import MemoryManager
from omlx.core.engine.model_pool import ModelPool
from omlx.core.engine.request import Job, Model, Request
from omlx.core.engine.scheduler import Batch, Prefill, Scheduler
from omlx.core.errors import OmlxError
from omlx.core.units import Size

log = logging.getLogger(__name__)

DEFAULT_RAM_CAP = Size(25, is_percent=True)
_IDLE_SECONDS = 0.25


class EngineCore:
    """Made and stepped by one thread. `wake` is called from the cache's writer when another turn could help."""

    def __init__(
        self,
        settings: Settings,
        wake: Callable[[], None] = lambda: None,
        device: Device | None = None,
        make_pool: Callable[[Device, RamTier | None, DiskTier | None, Settings], ModelPool] = ModelPool,
    ) -> None:
        self.device = device or Device(settings)
        # A row for each machine of a cluster.
        self.ranks: list[dict[str, Any]] = []
        self.disk = self.ram = None
        if not settings.no_cache:
            if settings.paged_ssd_cache_max_size is None or settings.paged_ssd_cache_max_size.amount:
                self.disk = DiskTier(Store(settings.cache_dir, settings.paged_ssd_cache_max_size), wake)
            self.ram = RamTier((settings.hot_cache_max_size or DEFAULT_RAM_CAP).of(self.device.capacity), self.disk)
        self.pool = make_pool(self.device, self.ram, self.disk, settings)
        self.scheduler = Scheduler(settings.max_concurrent_requests, self.device.prefill_chunk)
        self.memory_manager = MemoryManager(self.device, self.pool, self.scheduler, self.ram, self.disk)
        self.history = History()
        self._admission = Admission(self.scheduler, self.pool, self.memory_manager)

    def step(self) -> bool:
        """False when there was nothing to run."""
        self._finish_requests()
        self.pool.expire(self.scheduler.wanted_models)
        self._admit()
        started = time.monotonic()
        step = self.scheduler.choose()
        num_tokens = 0
        if isinstance(step, Batch):
            self._decode(step)
        elif isinstance(step, Prefill):
            num_tokens = self._prefill(step.request, step.max_tokens)
        elif step:
            self._run_job(step)
        else:
            self.memory_manager.make_room(0)
        self._finish_requests()
        self.memory_manager.feed_writer()
        if step:
            self.scheduler.record(step, time.monotonic() - started, num_tokens)
        return step is not None

    def rest(self) -> float:
        """How long to wait for work, after a turn that had none."""
        return _IDLE_SECONDS

    def clear(self, titles: list[str] | None = None) -> int:
        """Empty the RAM cache, or drop the conversations with these titles, and give the bytes freed."""
        if not self.ram:
            return 0
        before = self.ram.nbytes
        self.ram.clear(titles)
        return before - self.ram.nbytes

    def abort(self, matches: Callable[[Request], bool]) -> bool:
        """Cancel the requests that match, and say whether there were any. They end in the next step."""
        requests = list(filter(matches, self.scheduler.requests))
        for request in requests:
            request.cancelled = True
        return bool(requests)

    def unload(self, model: Model) -> int:
        """Unload a model now, or once its requests and jobs have ended. Returns how many it still has."""
        self.pool.pin(model, False, is_leaving=True)
        self.pool.expire(self.scheduler.wanted_models)
        work: list[Request | Job] = [*self.scheduler.requests, *self.scheduler.jobs]
        return sum(each.model is model for each in work)

    def cancel_all(self, error: Exception) -> None:
        for request in self.scheduler.requests:
            request.outcome = request.outcome or error
        while self.scheduler.jobs:
            self.scheduler.jobs.pop().result.set_exception(error)
        self._finish_requests()

    def flush(self) -> None:
        """Wait until the disk has all that is due to it."""
        if self.ram and self.disk:
            while self.ram.has_work:
                self.memory_manager.feed_writer()
                self.disk.drain()
            self.disk.drain()

    def close(self) -> None:
        if self.ram:
            self.ram.evict()
        self.flush()
        if self.disk:
            self.disk.close()
        if self.ram:
            self.ram.clear()
        self.pool.loaded.clear()
        mx.clear_cache()

    def _admit(self) -> None:
        for job in self.scheduler.jobs[:]:
            if job.blocked_since is not None:
                self._run_job(job)
        for request in self.scheduler.candidates():
            if len(self.scheduler.running) >= self.scheduler.max_running:
                return
            with self._catch_errors(request):
                if self._admission.waits_for_prefix(request):
                    continue
                if not (plan := self._admission.admit(request)):
                    # Later requests wait too, or a long one would never get its turn. They may pass one that only
                    # other programs hold up.
                    if self.scheduler.busy_models or self.memory_manager.is_draining:
                        return
                    continue
                self.scheduler.start(request)
                self.pool.runner(request.model).begin(request, plan)
                memory = request.model.memory
                copying = memory.copy_bytes(1, len(request.tokens)) if plan.in_place else 0
                restoring = memory.restoring(plan.length - plan.num_in_ram) if plan.length else 0
                self.memory_manager.record_peak(max(copying, restoring) - plan.reused_bytes)
                request.phase = "restore"
                self._restore(request)

    def _restore(self, request: Request) -> None:
        started = time.monotonic()
        restored = self.pool.runner(request.model).restore(request)
        request.seconds["restore"] += time.monotonic() - started
        if restored:
            request.phase = "prefill"
            # A resumed request reports what it first found.
            if not request.num_prefilled:
                request.restored = restored

    def _prefill(self, request: Request, max_tokens: int) -> int:
        num_tokens = 0
        with self._catch_errors(request):
            if request.phase == "restore":
                self._restore(request)
            else:
                num_tokens = self._run_chunk(request, max_tokens)
        if request.phase == "decode" and not request.is_over:
            self._join(request)
        return num_tokens

    def _run_chunk(self, request: Request, max_tokens: int) -> int:
        runner, memory, position = self.pool.runner(request.model), request.model.memory, request.num_computed
        wanted = memory.chunk(runner.next_chunk(request, max_tokens), position, math.inf)
        self.memory_manager.make_room(memory.scratch(wanted, position + wanted))
        must_fuse = memory.can_force_fusion and memory.scratch(wanted, position + wanted) > self.memory_manager.room()
        memory = memory.leanest if must_fuse else memory
        chunk = memory.chunk(wanted, position, self.memory_manager.room())
        self.memory_manager.record_peak(memory.scratch(chunk, position + chunk))
        is_last, started = chunk == request.num_remaining, time.monotonic()
        attention = runner.forcing_fusion() if must_fuse else nullcontext()
        with attention, self.device.watching_memory(memory.sync_threshold(chunk, position + chunk)) as rise:
            runner.prefill(request, chunk)
        memory.observe(chunk, position + chunk, rise())
        request.seconds["prefill"] += time.monotonic() - started
        request.num_prefilled += chunk
        self.history.add_work(prefilled=chunk)
        if is_last and request.max_tokens:
            request.phase = "decode"
        elif is_last:
            request.outcome = "length"
        return chunk

    def _join(self, request: Request) -> None:
        memory, batch = request.model.memory, self.scheduler.batch_for(request)
        if batch:
            num_rows, longest = len(batch.requests), max(batch.longest, request.num_computed)
            held = memory.resident(num_rows, batch.longest) + memory.resident(1, len(request.tokens))
            need = memory.resident(num_rows + 1, longest + BLOCK) - held + memory.copy_bytes(num_rows + 1, longest)
            need += memory.decode_bytes(num_rows + 1, longest)
            if self.memory_manager.make_room(need + self.memory_manager.reserved()):
                self.memory_manager.record_peak(need)
            else:
                batch = None
        batch = batch or Batch(request.model)
        self.memory_manager.record_peak(memory.decode_bytes(1, request.num_computed))
        with self._catch_errors(*batch.requests, request, batch=batch):
            runner = self.pool.runner(request.model)
            runner.sync(batch)
            runner.join(request, batch)
            self.scheduler.join(request, batch)

    def _decode(self, batch: Batch) -> None:
        runner, memory, num_rows = self.pool.runner(batch.model), batch.model.memory, len(batch.requests)
        if runner.must_grow(batch):
            need = num_rows * BLOCK * memory.token_bytes + memory.copy_bytes(num_rows, batch.longest + 1)
            need += memory.decode_bytes(num_rows, batch.longest)
            if not self.memory_manager.make_room(need):
                self._preempt()
                return
            # Growing a piece at a time waits for the device after each, which mlx-lm does not.
            whole = need + memory.resident(num_rows, batch.longest)
            if self.device.kind == "metal" and self.memory_manager.room() >= whole:
                need = whole
                runner.grow(batch)
            self.memory_manager.record_peak(need)
        with self._catch_errors(*batch.requests, batch=batch):
            before = decoded_by(batch.requests)
            runner.decode(batch)
            self.history.add_work(**{name: count - before[name] for name, count in decoded_by(batch.requests).items()})

    def _preempt(self) -> None:
        """Memory ran out in the middle: wait for the disk, or else pause the newest request into the cache."""
        if self.disk and self.memory_manager.is_draining:
            self.disk.drain()
            return
        newest = max(self.scheduler.running, key=lambda request: request.arrived)
        log.info("Pausing request %s until there is memory for it", newest.id)
        self._remove_running([newest], next((b for b in self.scheduler.batches if newest in b.requests), None))

    def _run_job(self, job: Job) -> None:
        try:
            if job.progress is None:
                if not self._admission.admit_job(job):
                    return
                job.progress = iter(job.steps(self.pool.worker(job.model)))
            job.latest = next(job.progress)
            return
        except StopIteration:
            job.result.set_result(job.latest)
        except Exception as error:  # noqa: BLE001 (the job's caller reports it)
            job.result.set_exception(error)
        self.scheduler.jobs.remove(job)

    def _finish_requests(self) -> None:
        for batch in self.scheduler.batches:
            if any(request.is_over for request in batch.requests):
                self._remove_running([], batch)
        for request in self.scheduler.prefilling[:]:
            if request.is_over:
                self._remove_running([request], None)
        for request in self.scheduler.waiting[:]:
            if request.is_over:
                self._end(request)

    def _remove_running(self, requests: list[Request], batch: Batch | None) -> None:
        """Move running requests into the cache, with any of the batch that are over. The others wait again."""
        members = batch.requests[:] if batch else requests
        runner = self.pool.runner(members[0].model)
        with self._catch_errors(*members, batch=batch):
            if batch:
                # The client need not wait while the rows are copied.
                for request in members:
                    if request.outcome:
                        request.end()
                runner.sync(batch)
                requests = [request for request in members if request.is_over or request in requests]
                memory = batch.model.memory
                self.memory_manager.record_peak(
                    memory.copy_bytes(len(members), batch.longest) if len(members) > 1 else 0
                )
                runner.leave(batch, requests)
            for request in requests:
                runner.release(request)
                if request.is_over:
                    self._end(request)
                else:
                    self.scheduler.requeue(request)

    def _end(self, request: Request) -> None:
        self.scheduler.remove(request)
        request.end()
        if isinstance(request.outcome, Exception) and not isinstance(request.outcome, OmlxError):
            log.error("Request %s failed", request.id, exc_info=request.outcome)
        if request.model in self.pool.loaded and request.phase != "queue" and request.topic != PRIVATE:
            self.pool.runner(request.model).cache.record(request.tokens, counts_of(request))
        self.history.add(request)
        if request.on_finished:
            request.on_finished(request)

    @contextmanager
    def _catch_errors(self, *requests: Request, batch: Batch | None = None) -> Iterator[None]:
        """A lone request fails with its error. Several try again, each by itself, so that only the cause fails."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 (no request's failure may end the engine)
            if len(requests) > 1:
                log.warning("A batch failed (%s), so its requests go on one by one.", error)
            for request in (request for request in requests if request in self.scheduler.requests):
                if request.model in self.pool.loaded:
                    self.pool.runner(request.model).drop(request, batch)
                if len(requests) == 1:
                    request.outcome = request.outcome or error
                request.no_batching = True
                self.scheduler.requeue(request)

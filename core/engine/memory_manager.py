"""Counts each byte once, and finds room before it is used. No MLX."""

import time
from typing import TYPE_CHECKING

from omlx.core.cache.keys import BLOCK
from omlx.core.engine.memory_model import NUM_CHECKPOINTS
from omlx.core.engine.request import Job, Model, Request
from omlx.core.engine.scheduler import Scheduler
from omlx.core.units import MB

if TYPE_CHECKING:
    from omlx.core.cache.disk import DiskTier
    from omlx.core.cache.ram import RamTier
    from omlx.core.cache.sequence import Sequence
    from omlx.core.devices.device import Device
    from omlx.core.engine.model_pool import ModelPool

# However much other programs hold, a model that is already loaded answers a prompt of this many tokens.
SHORT_PROMPT = 1024
# What is left for the RAM cache and for jobs, beside the weights, when other programs hold the rest.
_ALWAYS_BYTES = 256 * MB
_READING_SECONDS = 0.5


class MemoryManager:
    """`peak` is the most that it has ever allowed for. Other threads may read `ceiling`, `peak` and `shares`."""

    def __init__(
        self, device: "Device", pool: "ModelPool", scheduler: Scheduler, ram: "RamTier | None", disk: "DiskTier | None"
    ) -> None:
        self.ceiling = self._live = device.ceiling()
        self.peak = 0
        self._device = device
        self._pool = pool
        self._scheduler = scheduler
        self._ram = ram
        self._disk = disk
        self._read_at = time.monotonic()

    def shares(self) -> dict[str, int]:
        prefilling, batches = list(self._scheduler.prefilling), list(self._scheduler.batches)
        live = 0
        for request in prefilling:
            memory, length = request.model.memory, len(request.tokens)
            # A restore keeps its buffers from one piece to the next, while other steps run.
            live += memory.resident(1, length) + (memory.restoring(length) if request.phase == "restore" else 0)
        for batch in batches:
            memory, shape = batch.model.memory, (len(batch.requests), batch.longest)
            live += memory.resident(*shape) + memory.logits_bytes(*shape)
        live += sum(job.scratch for job in list(self._scheduler.jobs) if job.progress)
        return {
            "weights": self._pool.nbytes,
            "live_kv": live,
            "ram_cache": self._ram.nbytes if self._ram else 0,
            "write_queue": self._disk.queued_bytes if self._disk else 0,
        }

    def room(self) -> int:
        return self.ceiling - sum(self.shares().values())

    def reserved(self, *newcomers: Request) -> int:
        """What the running requests and the writer need to go on, beyond what they hold."""
        prefilling = [(r.model.memory, len(r.tokens)) for r in (*self._scheduler.prefilling, *newcomers)]
        # These take turns, so the largest counts. A batch's plain step is still in flight during the next turn.
        turns = [2 * self._file_bytes(), *(memory.transient_bytes(length) for memory, length in prefilling)]
        lasting = sum(NUM_CHECKPOINTS * memory.state(length) for memory, length in prefilling)
        for batch in self._scheduler.batches:
            memory, shape = batch.model.memory, (len(batch.requests), batch.longest)
            plain = memory.decode_bytes(*shape, speculating=False)
            # A row that ends is split from its batch at once, with no chance to wait for room.
            copying = BLOCK * memory.token_bytes + memory.copy_bytes(*shape)
            turns.append(max(copying, memory.decode_bytes(*shape) - plain) + memory.writing(batch.longest))
            lasting += plain - memory.logits_bytes(*shape)
        return max(turns) + lasting

    def make_room(self, need: int, model: Model | None = None, spare: "Sequence | None" = None) -> bool:
        """Free the RAM cache, then idle models, as far as it takes. `model` and `spare` stay.

        MLX's pool is never in the way, since it gets only what nothing else wants.
        """
        self._follow_other_programs()
        if self._ram and self.room() < need:
            self._ram.spill(need - self.room(), spare)
        if self._ram and self.room() < need and not self._ram.is_spilling:
            self._ram.drop_checkpoints(need - self.room(), NUM_CHECKPOINTS - 1)
        if self.room() < need and not self.is_draining:
            idle = [other for other in self._pool.idle(self._scheduler.busy_models) if other is not model]
            idle.sort(key=self._scheduler.wanted_models.__contains__)
            # Models stay when even all of them would not be enough.
            if self.room() + sum(other.memory.weights for other in idle) >= need:
                while self.room() < need and idle:
                    self._pool.unload(idle.pop(0))
        self._set_limits(0)
        return self.room() >= need

    @property
    def is_draining(self) -> bool:
        """Whether memory is about to come free by itself, as the disk takes it."""
        return bool(self._ram and self._ram.is_spilling) or bool(self._disk and self._disk.queued_bytes)

    def feed_writer(self) -> None:
        """Copy unsaved KV to the writer's queue, as far as there is room that no request was promised."""
        if self._ram and self._ram.has_work:
            # A file's bytes exist twice while they are gathered.
            held = sum(self.shares().values()) + self._file_bytes()
            self.peak = max(self.peak, held + self._ram.write_back(self.ceiling - held - self.reserved()))

    def record_peak(self, need: int) -> None:
        """Note that this much is about to be used, beside what is held."""
        self.peak = max(self.peak, sum(self.shares().values()) + need)
        self._set_limits(need)

    def _file_bytes(self) -> int:
        """The largest block of KV that the writer may still be handed."""
        sequences = self._ram.sequences if self._ram and self._ram.unsaved_bytes else []
        return BLOCK * max((sequence.kv.layout.token_bytes for sequence in sequences), default=0)

    def _set_limits(self, need: int) -> None:
        self._device.set_limits(self.ceiling, self.room(), max(need, self.reserved()))

    def _follow_other_programs(self) -> None:
        if time.monotonic() - self._read_at > _READING_SECONDS:
            self._live, self._read_at = self._device.ceiling(), time.monotonic()
        self.ceiling = max(self._live, min(self._device.capacity, self._floor()))

    def _floor(self) -> int:
        """The ceiling that lets the first assured work go on alone, whatever other programs hold."""
        work, loaded = self._first_assured(), self._pool.loaded
        if work is None:
            return self._pool.nbytes + _ALWAYS_BYTES
        # Only where a model is sure to be loaded again may it be unloaded for another's request.
        may_unload = self._device.can_overcommit and isinstance(work, Request)
        kept = {work.model, *(model for model in loaded if model.pinned or not may_unload)}
        return sum(model.memory.weights for model in kept) + max(_ALWAYS_BYTES, self._need_alone(work))

    def _need_alone(self, work: Request | Job) -> int:
        if isinstance(work, Job):
            return work.scratch
        memory, length = work.model.memory, len(work.tokens)
        need = memory.alone(length + BLOCK)
        if self._device.can_overcommit and work.phase != "decode":
            need += memory.leanest.scratch(min(length, self._device.prefill_chunk), length)
        return need

    def _first_assured(self) -> Request | Job | None:
        """The oldest running work, or else the oldest waiting work that is sure to be served."""
        scheduler = self._scheduler
        running: list[Request | Job] = [*scheduler.running, *(job for job in scheduler.jobs if job.progress)]
        waiting: list[Request | Job] = [*scheduler.candidates(), *scheduler.jobs]
        return min(running or filter(self._is_assured, waiting), key=lambda work: work.arrived, default=None)

    def _is_assured(self, work: Request | Job) -> bool:
        """On a Mac any work is. Elsewhere only a preempted reply is, and a short prompt for a loaded model."""
        if isinstance(work, Job):
            return self._device.can_overcommit
        is_loaded = work.model in self._pool.loaded
        if work.background:
            return self._device.can_overcommit and is_loaded
        return self._device.can_overcommit or work.num_output > 0 or (is_loaded and work.num_prompt <= SHORT_PROMPT)

"""Counts each byte once, and frees memory before it is used."""

import time
from typing import TYPE_CHECKING

from omlx.core.cache.keys import BLOCK, WRITE_AHEAD
from omlx.core.engine.memory_model import NUM_CHECKPOINTS
from omlx.core.engine.queues import Queues
from omlx.core.engine.request import Job, Model, Request, total_weights
from omlx.core.engine.step import Unload
from omlx.core.units import MB

if TYPE_CHECKING:
    from omlx.core.cache.sequence import CachedSequence
    from omlx.core.engine.worker import Worker

# However much other programs hold, a model that is already loaded answers a prompt of this many tokens.
SHORT_PROMPT = 1024
# What is left for the RAM cache and for jobs, beside the weights, when other programs hold the rest.
_ALWAYS_BYTES = 256 * MB
_READING_SECONDS = 0.5


class MemoryManager:
    """The ledger of the engine's memory. Other threads may read `ceiling`, `peak` and `usage`.

    `peak` is the most that was ever planned for.
    """

    def __init__(self, worker: "Worker", queues: Queues) -> None:
        self._worker, self._queues = worker, queues
        self._device, self._pool, self._ram, self._disk = worker.device, worker.pool, worker.ram, worker.disk
        self._towers = worker.towers
        self.ceiling = self._live_ceiling = self._device.ceiling()
        self.peak = 0
        self._read_at = time.monotonic()

    def usage(self) -> dict[str, int]:
        """Return the bytes that are held now, by what holds them."""
        queues, ram = self._queues, self._ram
        live = job.scratch if (job := queues.running_job) else 0
        for request in list(queues.prefilling):
            memory, length = request.model.memory, len(request.tokens)
            # A restore keeps its buffers from one piece to the next, while other steps run.
            live += memory.kv_bytes([length]) + (memory.restore_bytes(length) if request.phase == "restore" else 0)
            live += request.model.image_bytes(request.images_ahead)
        for request, step in dict(queues.mid_chunk).items():
            (row,) = step.rows
            memory = request.model.memory.for_chunk(False, step.on_modules)
            live += memory.scratch(row.num_tokens, row.start + row.num_tokens)
        for batch in list(queues.batches):
            live += batch.model.memory.kv_bytes(lengths := batch.lengths) + batch.model.memory.logits_bytes(lengths)
        return {
            "weights": self._pool.nbytes + self._towers.nbytes,
            "live_kv": max(0, live + (ram.shared_bytes - ram.borrowed_bytes if ram else 0)),
            "ram_cache": ram.nbytes if ram else 0,
            "write_queue": self._disk.queued_bytes if self._disk else 0,
        }

    def free_bytes(self) -> int:
        return self.ceiling - sum(self.usage().values())

    def reserved(self, *newcomers: Request) -> int:
        """Return what the running requests and the cache's writer need to go on, beyond what they hold."""
        prefilling = [(r.model.memory, len(r.tokens)) for r in (*self._queues.prefilling, *newcomers)]
        # These take turns, so only the largest counts.
        turns = [2 * self._file_bytes(), *(memory.transient_bytes(length) for memory, length in prefilling)]
        lasting = sum(NUM_CHECKPOINTS * memory.state_bytes(length) for memory, length in prefilling)
        seeing = [request for request in (*self._queues.prefilling, *newcomers) if request.images_ahead]
        turns += [request.model.image_chunk_bytes(request.images_ahead) for request in seeing]
        lasting += sum(map(self.unloaded_tower_bytes, {request.model for request in seeing}))
        for batch in self._queues.batches:
            memory, lengths = batch.model.memory, batch.lengths
            plain, speculating = memory.decode_bytes(lengths), memory.decode_bytes(lengths, memory.max_positions)
            growing = BLOCK * memory.token_bytes + memory.copy_bytes(lengths)
            turns.append(max(growing, speculating - plain) + memory.file_bytes(max(lengths)))
            # A batch's plain step is still in flight while the next step is prepared.
            lasting += plain - memory.logits_bytes(lengths)
        return max(turns) + lasting

    def unloaded_tower_bytes(self, model: Model) -> int:
        return model.vision.sizes.weights if model.vision and model not in self._towers.resident else 0

    def make_room(self, need: int, model: Model | None = None, spare: "CachedSequence | None" = None) -> bool:
        """Evict the RAM cache, and then unload idle towers and models, until `need` bytes are free.

        `model` and `spare` stay. MLX's pool of freed buffers gets only what nothing else wants, so it is no obstacle.
        """
        self._follow_other_programs()
        if self._ram and self.free_bytes() < need:
            self._ram.evict(need - self.free_bytes(), spare)
            if self.free_bytes() < need and not self._ram.is_evicting:
                self._ram.drop_checkpoints(need - self.free_bytes(), NUM_CHECKPOINTS - 1)
        if self.free_bytes() < need and not self.is_draining:
            self._unload_idle_towers()
            idle = [other for other in self._pool.idle(self._queues.busy_models) if other is not model]
            idle.sort(key=self._queues.wanted_models.__contains__)
            # No model is unloaded if even all of them would not be enough.
            if self.free_bytes() + self._pool.bytes_freed_by(idle) >= need:
                while self.free_bytes() < need and idle:
                    self._worker.execute(Unload(idle.pop(0).id))
        self._set_limits(0)
        return self.free_bytes() >= need

    @property
    def is_draining(self) -> bool:
        """Whether memory is about to come free by itself, as the disk takes it."""
        return bool(self._ram and self._ram.is_evicting) or bool(self._disk and self._disk.queued_bytes)

    def feed_writer(self) -> None:
        """Copy unsaved KV to the writer's queue, as far as there is memory that is not reserved."""
        if self._ram and self._ram.has_work:
            # A file's bytes exist twice while they are gathered.
            held = sum(self.usage().values()) + self._file_bytes()
            # Streams wait for each copy, and their steps come often enough to keep the writer busy.
            room, max_files = self.ceiling - held - self.reserved(), 1 if self._queues.batches else WRITE_AHEAD
            self.peak = max(self.peak, held + self._ram.write_back(room, max_files))

    def record_peak(self, need: int) -> None:
        """Note that this much is about to be used, beside what is held."""
        self.peak = max(self.peak, sum(self.usage().values()) + need)
        self._set_limits(need)

    def _unload_idle_towers(self) -> None:
        """A tower stays for a request that is running, and for the first that waits, which has counted on it."""
        wanted = {each.model for each in (*self._queues.prefilling, *self._queues.waiting[:1]) if each.images_ahead}
        for model in [model for model, tower in self._towers.resident.items() if tower.done() and model not in wanted]:
            self._towers.unload(model)

    def _file_bytes(self) -> int:
        """Return the size of the largest block of KV that the writer may still be given."""
        sequences = self._ram.sequences if self._ram and self._ram.unsaved_bytes else []
        return BLOCK * max((sequence.kv.layout.token_bytes for sequence in sequences), default=0)

    def _set_limits(self, need: int) -> None:
        self._worker.set_limits(self.ceiling, self.free_bytes(), self.reserved(), need)

    def _follow_other_programs(self) -> None:
        if time.monotonic() - self._read_at > _READING_SECONDS:
            self._live_ceiling, self._read_at = self._device.ceiling(), time.monotonic()
        self.ceiling = max(self._live_ceiling, min(self._device.capacity, self._floor()))

    def _floor(self) -> int:
        """Return the least ceiling, whatever other programs hold: enough for the oldest guaranteed work alone."""
        work = self._first_guaranteed()
        if work is None:
            return self._pool.nbytes + self._towers.nbytes + _ALWAYS_BYTES
        # A model may be unloaded for another's request only where it is sure to be loaded again.
        may_unload = self._device.can_overcommit and isinstance(work, Request)
        staying = (model for model in self._pool.loaded if model.pinned or not may_unload)
        kept = {work.model, *self._pool.loading, *staying}
        return total_weights(kept) + max(_ALWAYS_BYTES, self._need_alone(work))

    def _need_alone(self, work: Request | Job) -> int:
        if isinstance(work, Job):
            return work.scratch
        memory, length = work.model.memory, len(work.tokens)
        need = memory.min_request_bytes(length + BLOCK) + work.model.min_image_bytes(work.images_ahead)
        if self._device.can_overcommit and work.phase != "decode":
            need += memory.fused.scratch(min(length, self._device.traits.prefill_chunk), length)
        return need

    def _first_guaranteed(self) -> Request | Job | None:
        """Return the oldest running work, or else the oldest waiting work that is guaranteed to be served."""
        waiting: list[Request | Job] = [*self._queues.candidates(), *self._queues.jobs]
        work = self._queues.running_work or filter(self._is_guaranteed, waiting)
        return min(work, key=lambda each: each.arrived, default=None)

    def _is_guaranteed(self, work: Request | Job) -> bool:
        """On a Mac any work is guaranteed. Elsewhere a preempted reply is, and a short prompt for a loaded model."""
        if isinstance(work, Job):
            return self._device.can_overcommit
        is_loaded = work.model in self._pool.loaded
        if work.background:
            return self._device.can_overcommit and is_loaded
        return self._device.can_overcommit or work.num_output > 0 or (is_loaded and work.num_prompt <= SHORT_PROMPT)

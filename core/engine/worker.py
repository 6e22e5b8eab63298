"""The worker owns the device, the cache and the models, and executes the scheduler's steps."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx

from omlx.core.cache.disk import DiskTier
from omlx.core.cache.keys import READ_AHEAD
from omlx.core.cache.ram import RamTier
from omlx.core.cache.store import Store
from omlx.core.config.settings import Settings
from omlx.core.devices.cuda import transfer
from omlx.core.devices.device import Device
from omlx.core.engine.model_loader import ModelLoader
from omlx.core.engine.model_pool import ModelPool
from omlx.core.engine.request import Job, Model
from omlx.core.engine.sampler import SamplerOutput
from omlx.core.engine.step import Encode, Forward, Load, Propose, Release, Restore, RunJob, Step, Unload
from omlx.core.engine.towers import Towers
from omlx.core.units import Size

DEFAULT_RAM_CAP = Size(25, is_percent=True)
_IDLE_SECONDS = 0.25

MakeLoader = Callable[[Settings, Device, RamTier | None, DiskTier | None], ModelLoader]


class Worker:
    """Made and used by one thread. Other threads call `wake` when their work lets another step be scheduled."""

    # Whether a decoding step may take its tokens from the previous step's output, which is still on the device.
    overlaps_steps = True

    def __init__(
        self,
        settings: Settings,
        wake: Callable[[], None] | None = None,
        device: Device | None = None,
        make_loader: MakeLoader = ModelLoader,
    ) -> None:
        self.device = device or Device(settings)
        # In a cluster, a row of the status for each machine.
        self.ranks: list[dict[str, Any]] = []
        self.disk = self.ram = None
        if not settings.no_cache:
            if settings.paged_ssd_cache_max_size is None or settings.paged_ssd_cache_max_size.amount:
                self.disk = DiskTier(Store(settings.cache_dir, settings.paged_ssd_cache_max_size), wake)
            self.ram = RamTier((settings.hot_cache_max_size or DEFAULT_RAM_CAP).of(self.device.capacity), self.disk)
        if self.device.kind == "cuda":
            transfer.open_channels(READ_AHEAD + 1)
        self.loader = make_loader(settings, self.device, self.ram, self.disk)
        self.pool = ModelPool(self.loader, self.device, self.ram, wake)
        self.towers = Towers(self.device, wake)
        self._jobs: WeakValueDictionary[str, Job] = WeakValueDictionary()

    def execute(self, step: Step) -> Any:
        """Run a step, and return the output that its docstring names."""
        model = self.pool.find(step.model)
        match step:
            case Forward(is_prefill=True):
                return self._prefill(model, step)
            case Forward():
                return self.pool.runner(model).forward(step)
            case Restore():
                return self.pool.runner(model).restore(step)
            case Encode():
                if (features := self.towers.encode(model, step)) is not None:
                    self.pool.runner(model).take_features(step, features)
                return features is not None
            case Propose():
                return self.pool.runner(model).propose(step)
            case Release():
                self.towers.release(step.request_id)
                return self.pool.runner(model).release(step) if model in self.pool.loaded else None
            case Load():
                return self.pool.load(model)
            case Unload():
                self.towers.unload(model)
                return self.pool.unload(model)
            case RunJob():
                return self._run_job(self._jobs[step.job_id])

    def add_job(self, job: Job) -> None:
        self.pool.register(job.model)
        self._jobs[job.id] = job

    def set_limits(self, ceiling: int, free_bytes: int, reserved: int, need: int) -> None:
        """Take the memory manager's figures for the next step."""
        self.device.set_limits(ceiling, free_bytes, max(reserved, need))

    def idle_timeout(self) -> float:
        """Return how long to wait for work when there is no step to run."""
        return _IDLE_SECONDS

    def clear_cache(self, titles: list[str] | None = None) -> int:
        """Empty the RAM cache, or drop the conversations with these titles. Returns the bytes freed."""
        if not self.ram:
            return 0
        before = self.ram.nbytes
        self.ram.clear(titles)
        return before - self.ram.nbytes

    def flush(self, feed_writer: Callable[[], object]) -> None:
        """Wait until the disk has all that is due to it."""
        if self.ram and self.disk:
            while self.ram.has_work:
                feed_writer()
                self.disk.drain()
            self.disk.drain()

    def close(self, feed_writer: Callable[[], object]) -> None:
        """Save the RAM cache, and free everything."""
        if self.ram:
            self.ram.evict_model()
            self.flush(feed_writer)
            self.ram.clear()
        if self.disk:
            self.disk.close()
        self.towers.close()
        self.pool.close()
        mx.clear_cache()

    def _prefill(self, model: Model, step: Forward) -> SamplerOutput:
        """Run a chunk, and correct the model's estimate of scratch by what the chunk took."""
        (row,), memory = step.rows, model.memory.for_chunk(step.force_fused, step.on_modules)
        shape, was_loading = (row.num_tokens, row.start + row.num_tokens), self.pool.loading or self.towers.is_loading
        with self.device.watching_memory(memory.sync_threshold(*shape)) as rise:
            output = self.pool.runner(model).forward(step)
        # Another model's weights, the copy of a shared prefix or the logits of scoring would be taken for scratch.
        is_disturbed = step.score_rows or was_loading or (self.ram and self.ram.shared_bytes)
        if step.slice_seconds is None and not is_disturbed:
            memory.observe(*shape, rise())
        return output

    def _run_job(self, job: Job) -> bool:
        job.progress = job.progress or iter(job.steps(self.pool.runner(job.model)))
        for value in job.progress:
            job.latest = value
            return False
        return True

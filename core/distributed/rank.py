"""What every rank has: a device, a shard of the model, and a report on both. All ranks make these together."""

import dataclasses
import socket
import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from omlx.core import VERSION
from omlx.core.cache.disk import DiskTier
from omlx.core.cache.keys import runtime
from omlx.core.cache.prefix_cache import PrefixCache
from omlx.core.cache.ram import RamTier
from omlx.core.config.settings import Settings
from omlx.core.devices.device import Device
from omlx.core.distributed import sharding
from omlx.core.distributed.cache import ShardCache
from omlx.core.distributed.communicator import Communicator
from omlx.core.engine.core import EngineCore
from omlx.core.engine.memory_model import MemoryModel
from omlx.core.engine.model_pool import ModelPool
from omlx.core.engine.request import Model
from omlx.core.errors import OmlxError
from omlx.core.models.fingerprint import fingerprint
from omlx.core.models.info import ModelInfo

_READING_SECONDS = 0.5


class RankDevice(Device):
    """Its capacity and its ceiling are those of the tightest rank."""

    def __init__(self, settings: Settings, link: Communicator) -> None:
        super().__init__(settings)
        limits = link.gather([self.capacity, link.rank, super().how_to_raise])
        self.capacity, self._tightest, self._advice = min(limits)
        self.others_ceiling = self.capacity

    @property
    def how_to_raise(self) -> str:
        return f"on rank {self._tightest}, {self._advice}"

    def can_force_fusion(self, model: nn.Module, head_size: int, dtype: mx.Dtype) -> bool:
        """The other ranks would not be told to."""
        return False

    def ceiling(self) -> int:
        return min(super().ceiling(), self.others_ceiling)


class ShardPool(ModelPool):
    """Only the cluster's model is split. Rank 0 runs any other by itself."""

    def __init__(
        self,
        device: Device,
        ram: RamTier | None,
        disk: DiskTier | None,
        settings: Settings,
        link: Communicator,
        info: ModelInfo,
    ) -> None:
        super().__init__(device, ram, disk, settings)
        self.link = link
        self.info = dataclasses.replace(info, path=info.path.resolve())
        self._check_alike(
            {
                "versions of omlx": VERSION,
                "releases of mlx-lm": runtime(),
                "kinds of device": device.kind,
                "values of --kv-bits": settings.kv_bits,
                "values of --pipeline": settings.pipeline,
            }
        )
        self.split, self._probe = sharding.choose(self.info, link.group, settings)
        self._numerics = device.tune(self._probe)
        # Last, since the first fingerprint reads every weight.
        self.weights = fingerprint(self.info)
        self._check_alike(
            {
                "weights or config.json": self.weights,
                "splits": self.split.name,
                "arithmetic (`omlx doctor` checks the fast path)": self._numerics,
            }
        )
        own = super().measure(self.info)
        del self._probe
        self.own_bytes, self.memory = own.weights, _largest(own, link)

    def is_split(self, info: ModelInfo) -> bool:
        return info.kind == "chat" and info.path == self.info.path

    def measure(self, info: ModelInfo) -> MemoryModel:
        return self.memory if self.is_split(info) else super().measure(info)

    def _build(self, info: ModelInfo, to_run: bool = False) -> tuple[nn.Module, str]:
        """The split model is measured once, on the shard that chose the split."""
        return (self._probe, self._numerics) if self.is_split(info) and not to_run else super()._build(info, to_run)

    def _modules(self, info: ModelInfo, to_run: bool) -> nn.Module:
        if not self.is_split(info):
            return super()._modules(info, to_run)
        if fingerprint(info) != self.weights:
            raise OmlxError(f"The weights of {info.name!r} have changed since the cluster started.")
        return self.split.load()

    def _cache(self, model: Model, module: nn.Module, numerics: str) -> PrefixCache:
        if not self.is_split(model.info):
            return super()._cache(model, module, numerics)
        share = f"{numerics} {self.split.name} {self.link.rank + 1}/{self.link.size}"
        cache = ShardCache(*self._cache_parts(model, module, share))
        cache.connect(self.link)
        return cache

    def _check_alike(self, facts: dict[str, object]) -> None:
        first, *others = self.link.gather(facts)
        for rank, theirs in enumerate(others, start=1):
            if name := next((name for name in first if theirs.get(name) != first[name]), None):
                raise OmlxError(f"Ranks 0 and {rank} have different {name}. Make them the same on every machine.")


class Rank(EngineCore):
    """A loop whose pool holds a shard."""

    device: RankDevice
    pool: ShardPool

    def __init__(
        self,
        settings: Settings,
        link: Communicator,
        pool: Callable[..., ShardPool],
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(settings, wake, RankDevice(settings, link), pool)
        self.link = link
        self._report: dict[str, Any] = {}
        self._reported_at = -_READING_SECONDS

    def report(self) -> dict[str, Any]:
        """This rank's row in the status."""
        if time.monotonic() - self._reported_at > _READING_SECONDS:
            self._reported_at = time.monotonic()
            self._report = {
                "rank": self.link.rank,
                "host": socket.gethostname(),
                "device": self.device.name,
                "ceiling": self.device.own_ceiling(),
            }
        is_loaded = any(self.pool.is_split(model.info) for model in self.pool.loaded)
        return self._report | {"held": mx.get_active_memory(), "weight_bytes": self.pool.own_bytes * is_loaded}


def _largest(own: MemoryModel, link: Communicator) -> MemoryModel:
    """A footprint that covers every rank's, so that one ledger serves for all."""
    sizes = {name: value for name, value in vars(own).items() if isinstance(value, int)}
    theirs = link.gather(sizes)
    largest = {name: max(each[name] for each in theirs) for name in sizes}
    return MemoryModel(**largest | {name: min(each[name] for each in theirs) for name in ("batchable", "num_layers")})

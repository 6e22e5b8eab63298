"""The loaded models."""

import contextlib
import functools
import logging
import time
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from omlx.core.cache.disk import DiskTier
from omlx.core.cache.keys import CacheNamespace, revised, runtime
from omlx.core.cache.kv import KVLayout
from omlx.core.cache.prefix_cache import PrefixCache
from omlx.core.cache.ram import RamTier
from omlx.core.config.settings import Settings
from omlx.core.devices.device import Device
from omlx.core.embeddings.encoder import Encoder, load_encoder
from omlx.core.engine.draft_model import DraftModelProposer
from omlx.core.engine.measure import measure, weight_bytes
from omlx.core.engine.memory_model import MemoryModel
from omlx.core.engine.model_runner import ModelRunner
from omlx.core.engine.request import Model
from omlx.core.errors import ModelUnusable
from omlx.core.models.batching import is_known_to_batch
from omlx.core.models.fingerprint import while_unchanged
from omlx.core.models.info import ModelInfo
from omlx.core.models.loader import load_lazily, wrap_load_errors
from omlx.core.units import format_size

log = logging.getLogger(__name__)


@dataclass
class Loaded:
    worker: Any
    used: float = field(default_factory=time.monotonic)
    # It goes as soon as nothing wants it, whatever its timeout.
    is_leaving: bool = False


class ModelPool:
    """Loads and unloads on the engine thread. Its callers see to it that no model is unloaded under a request."""

    def __init__(self, device: Device, ram: RamTier | None, disk: DiskTier | None, settings: Settings) -> None:
        self.loaded: dict[Model, Loaded] = {}
        self._device = device
        self._ram = ram
        self._disk = disk
        self._settings = settings

    @property
    def nbytes(self) -> int:
        return sum(model.memory.weights for model in list(self.loaded))

    def is_split(self, info: ModelInfo) -> bool:
        """Whether the model is spread over a cluster."""
        return False

    def measure(self, info: ModelInfo) -> MemoryModel:
        """Reads no weight and changes nothing, so any one thread may call it."""
        if info.kind != "chat":
            return MemoryModel(info.weight_bytes)
        module = self._build(info)[0]
        with wrap_load_errors(info):
            memory = measure(module, self._layout(module, info), info, self._device)
        if self._settings.no_speculation:
            memory.max_positions = 1
        return memory

    def runner(self, model: Model) -> ModelRunner:
        runner: ModelRunner = self.worker(model)
        return runner

    def worker(self, model: Model) -> Any:
        """The model's runner or encoder, which is loaded if need be."""
        if model not in self.loaded:
            started = time.monotonic()
            self.loaded[model] = Loaded(self._load(model))
            # A module draws first weights that are never used. Until this, MLX's random key keeps each draw's graph.
            mx.eval(mx.random.state)
            self._device.wire(self.nbytes)
            size = format_size(model.memory.weights)
            log.info("Loaded %s (%s) in %.1f s", model.info.name, size, time.monotonic() - started)
        self.loaded[model].used = time.monotonic()
        return self.loaded[model].worker

    def unload(self, model: Model) -> None:
        if model not in self.loaded:
            return
        worker = self.loaded.pop(model).worker
        if self._ram and isinstance(worker, ModelRunner):
            self._ram.evict(worker.cache.origin)
        del worker
        model.on_unload()
        self._device.give_back()
        self._device.wire(self.nbytes)
        log.info("Unloaded %s", model.info.name)

    def pin(self, model: Model, pinned: bool, is_leaving: bool = False) -> None:
        model.pinned = pinned
        if loaded := self.loaded.get(model):
            loaded.is_leaving = is_leaving

    def idle(self, busy: set[Model]) -> list[Model]:
        """The models that may be unloaded, least recently used first."""
        models = (model for model in self.loaded if model not in busy and not model.pinned)
        return sorted(models, key=lambda model: self.loaded[model].used)

    def expire(self, busy: set[Model]) -> None:
        for model in self.idle(busy):
            if self.loaded[model].is_leaving or time.monotonic() - self.loaded[model].used > model.idle_timeout:
                self.unload(model)

    def _modules(self, info: ModelInfo, to_run: bool) -> nn.Module:
        """Unless they are `to_run`, no weight may be read."""
        return load_lazily(info, self._settings.trust_remote_code)

    def _build(self, info: ModelInfo, to_run: bool = False) -> tuple[nn.Module, str]:
        module = self._modules(info, to_run)
        return module, self._device.tune(module)

    def _load(self, model: Model) -> ModelRunner | Encoder:
        if model.info.kind != "chat":
            encoder = load_encoder(model.info)
            model.memory.weights = weight_bytes(encoder.model)
            return encoder
        draft = None
        if model.draft:
            vocab_size = min(model.memory.vocab_size, model.draft.memory.vocab_size)
            draft = functools.partial(DraftModelProposer, *self._read(model.draft), vocab_size)
        return ModelRunner(*self._read(model), draft)

    def _read(self, model: Model) -> tuple[nn.Module, PrefixCache]:
        with while_unchanged(model.info) as weights:
            module, numerics = self._build(model.info, to_run=True)
            # One tensor at a time, so that converted weights never all exist twice.
            for part in module.modules():
                mx.eval([value for value in part.values() if isinstance(value, mx.array)])
            mx.eval(module.parameters())
        # The weights may have been replaced since the request was accepted.
        model.weights = weights
        return module, self._cache(model, module, numerics)

    def _cache(self, model: Model, module: nn.Module, numerics: str) -> PrefixCache:
        return PrefixCache(*self._cache_parts(model, module, numerics))

    def _cache_parts(
        self, model: Model, module: nn.Module, numerics: str
    ) -> tuple[CacheNamespace, KVLayout, RamTier | None, DiskTier | None]:
        layout, name = self._layout(module, model.info), model.info.name
        if layout.unknown and self._ram:
            log.warning("%s keeps its KV in a %s, so its prompts are not cached.", name, " and a ".join(layout.unknown))
        numerics = f"{numerics} {layout.dtypes}" + (f" {layout.bits}-bit KV" if layout.bits else "")
        # KV that a batch computed for such a model may be wrong, so it must not be found.
        numerics += " alone" if layout.can_merge and not is_known_to_batch(module) else ""
        origin = CacheNamespace(
            name, str(model.info.path), model.weights, runtime(), revised(numerics), bool(layout.stateful)
        )
        return origin, layout, None if layout.unknown else self._ram, self._disk

    def _layout(self, module: nn.Module, info: ModelInfo) -> KVLayout:
        layout = KVLayout(module)
        if not self._settings.kv_bits:
            return layout
        # Packed KV has no attention with sinks, and a layer that shares another's KV cannot tell that it is packed.
        for stays_packed in (True, False):
            with contextlib.suppress(ValueError, TypeError, AttributeError, IndexError):
                return KVLayout(module, int(self._settings.kv_bits), stays_packed)
        raise ModelUnusable(
            f"Model {info.name!r} cannot take --kv-bits, since its attention cannot read it. Leave it out."
        )

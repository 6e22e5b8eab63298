"""Builds a model for the device: to measure it, which reads no weight, or to run it."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map

from omlx.core import fs
from omlx.core.cache import batch
from omlx.core.cache.disk import DiskTier
from omlx.core.cache.keys import BLOCK, CacheNamespace, as_tokens, revised, runtime
from omlx.core.cache.kv import KV
from omlx.core.cache.layers import KVLayout
from omlx.core.cache.prefix_cache import PrefixCache
from omlx.core.cache.ram import RamTier
from omlx.core.config.settings import Settings
from omlx.core.devices.attention import Packing, RaggedCache
from omlx.core.devices.device import Device
from omlx.core.embeddings.encoder import Encoder, load_encoder
from omlx.core.engine.head_loader import LazyHead
from omlx.core.engine.large_tensors import load_with_large_tensors
from omlx.core.engine.lora import with_adapter
from omlx.core.engine.measure import measure, weight_bytes
from omlx.core.engine.memory_model import DRAFT_CHUNK, MemoryModel
from omlx.core.engine.model_runner import ModelRunner
from omlx.core.engine.proposers import DraftModelProposer, NgramProposer, Proposer
from omlx.core.engine.request import Model
from omlx.core.engine.sampler import Sampler, SamplerOutput, Slot
from omlx.core.errors import ModelUnusable
from omlx.core.models import files
from omlx.core.models.adapter import ModelAdapter, adapt
from omlx.core.models.batching import is_known_to_batch
from omlx.core.models.fingerprint import while_unchanged
from omlx.core.models.heads import HeadInfo
from omlx.core.models.info import ModelInfo
from omlx.core.models.loader import load_lazily, wrap_load_errors
from omlx.core.types.sampling import SamplingParams

log = logging.getLogger(__name__)

# A model's kinds of layer come round within this many.
_MAX_PERIOD = 6


class ModelLoader:
    """Measures and loads models. Any one thread may call it, for a model that the engine thread is not running."""

    def __init__(self, settings: Settings, device: Device, ram: RamTier | None, disk: DiskTier | None) -> None:
        self._settings, self._device, self._ram, self._disk = settings, device, ram, disk
        # The tuned modules that some loaded model uses, for a base and its adapters to share.
        self._bases: WeakValueDictionary[str, nn.Module] = WeakValueDictionary()

    def is_split(self, info: ModelInfo) -> bool:
        """Whether the model is spread over a cluster."""
        return False

    def is_ready(self, info: ModelInfo) -> bool:
        """Whether a model that has been read here can run. In a cluster, the other ranks must have read it too."""
        return True

    def measure(self, info: ModelInfo) -> MemoryModel:
        if info.kind != "chat":
            return MemoryModel(info.weight_bytes)
        base = self._whole(info).module
        memory = self._measure(with_adapter(base, info.adapter) if info.adapter else base, info)
        memory.shared = _base_id(info), weight_bytes(base)
        return memory

    def measure_head(self, head: HeadInfo, info: ModelInfo) -> MemoryModel:
        """Return what a prediction head adds to a model's sizes. Raises ModelUnusable if it does not load."""
        whole = self._whole(info)
        memory = LazyHead(head, info, whole, self._device, self._layout).measure()
        memory.weights += sum(map(weight_bytes, _vocabulary_modules(whole))) if self.is_split(info) else 0
        return memory

    def load(self, model: Model) -> ModelRunner | Encoder:
        """Read a model's weights. Every array in the result is evaluated, so another thread may use it."""
        if model.info.kind != "chat":
            encoder = load_encoder(model.info)
            evaluate_arrays(encoder)
            model.memory.weights = weight_bytes(encoder.model)
            return encoder
        proposers: list[Proposer] = [NgramProposer()]
        if draft := model.draft:
            ours, theirs = model.memory, draft.memory
            # A step's time goes with the bytes of its weights or, where the host is the limit, with its layers.
            cost = max(theirs.weights / ours.weights, 0.5 * theirs.num_layers / ours.num_layers)
            chunk = min(DRAFT_CHUNK, self._device.traits.prefill_chunk // 8)
            proposers.append(
                DraftModelProposer(*self._read(draft), min(ours.vocab_size, theirs.vocab_size), cost, chunk)
            )
        adapter, cache = self._read(model)
        if model.head:
            # A split output matrix needs all ranks, and only rank 0 drafts. So it keeps a whole one for its head.
            whole = self._whole(model.info) if self.is_split(model.info) else adapter
            head = LazyHead(model.head, model.info, whole, self._device, self._layout)
            evaluate_arrays([head.module, *_vocabulary_modules(whole)])
            proposers.append(head.proposer(cache, functools.partial(PrefixCache, ram=self._ram, disk=self._disk)))
        for each in filter(None, (cache, *(proposer.cache for proposer in proposers))):
            _copy_a_row(each.layout)
        return ModelRunner(model, adapter, cache, proposers, self.is_split(model.info))

    def _whole(self, info: ModelInfo) -> ModelAdapter:
        """Return a model that is not split, and not evaluated."""
        module = load_lazily(info, self._settings.trust_remote_code)
        self._device.tune(module)
        return adapt(module)

    def _measure(self, module: nn.Module, info: ModelInfo) -> MemoryModel:
        with wrap_load_errors(info):
            memory = measure(module, self._layout(adapt(module), info), info, self._device)
        if self._settings.no_speculation:
            memory.max_positions = 1
        return memory

    def _read(self, model: Model) -> tuple[ModelAdapter, PrefixCache]:
        with while_unchanged(model.info) as fingerprint:
            module, numerics = self._tuned(model.info)
            evaluate_arrays(module)
        # The weights may have been replaced since the request was accepted.
        model.fingerprint, adapter = fingerprint, adapt(module)
        layout, name = self._layout(adapter, model.info), model.info.name
        if self._warms_up(model.info):
            _decode_and_grow(adapter, layout)
        if self._device.traits.warms_up:
            _sample_once(layout)
        # Some layers keep arrays that they work out on their first call, which was the layout's probe.
        evaluate_arrays(module)
        if layout.unknown and self._ram:
            log.warning("%s keeps its KV in a %s, so its prompts are not cached.", name, " and a ".join(layout.unknown))
        numerics = f"{numerics}{self._shard_name(model.info)} {layout.dtypes}"
        numerics += f" {layout.bits}-bit KV" if layout.bits else ""
        # KV that a batch once computed for such a model may be wrong, so it must not be found.
        numerics += " alone" if layout.can_merge and not is_known_to_batch(module) else ""
        folder, is_stateful = str(model.info.folder), bool(layout.stateful)
        namespace = CacheNamespace(name, folder, fingerprint, runtime(), revised(numerics), is_stateful)
        cache = self._cache(model.info, namespace, layout, None if layout.unknown else self._ram)
        cache.reads_parts = not model.memory.joins_prefix
        return adapter, cache

    def _tuned(self, info: ModelInfo) -> tuple[nn.Module, str]:
        """Return a model's modules and the name of their numerics. The weights of a loaded base are not read again."""
        key = _base_id(info) + self._shard_name(info)
        if (base := self._bases.get(key)) is None:
            if self._warms_up(info):
                self._run_first_layers(info)
            base = self._modules(info)
            base.numerics = self._device.tune(base)
            self._bases[key] = base
        return with_adapter(base, info.adapter) if info.adapter else base, base.numerics

    def _warms_up(self, info: ModelInfo) -> bool:
        return self._device.traits.warms_up and not self.is_split(info)

    def _run_first_layers(self, info: ModelInfo) -> None:
        """Run a long chunk through a layer of each kind, with zeros for weights, in the room for the real ones."""
        module = load_lazily(info, self._settings.trust_remote_code)
        module.update(tree_map(mx.zeros_like, module.parameters()))
        self._device.tune(module)
        kv = KV(self._layout(model := adapt(module), info))
        batch.forward(model, [kv], mx.arange(BLOCK, dtype=mx.uint32) % kv.layout.vocab_size, Packing([0], [BLOCK]))
        for count in range(1, min(_MAX_PERIOD + 1, len(kv.layers) // 2) + 1):
            kv.evaluate(count / len(kv.layers))

    def _layout(self, adapter: ModelAdapter, info: ModelInfo) -> KVLayout:
        layout = self._quantized_layout(adapter, info) if self._settings.kv_bits else KVLayout(adapter)
        batch.probe(adapter, layout, self._attention(info))
        layout.is_paced = self._device.traits.paces_layers and not self.is_split(info)
        return layout

    def _quantized_layout(self, adapter: ModelAdapter, info: ModelInfo) -> KVLayout:
        # Packed KV has no attention with sinks, and a layer that shares another's KV cannot tell that it is packed.
        for stays_packed in (self._device.traits.reads_packed_kv, False):
            with contextlib.suppress(ValueError, TypeError, AttributeError, IndexError):
                return KVLayout(adapter, int(self._settings.kv_bits or 0), stays_packed)
        # A model that fails without quantising too has another fault, and this raises it.
        KVLayout(adapter)
        raise ModelUnusable(
            f"Model {info.name!r} cannot take --kv-bits, since its attention cannot read it. Leave it out."
        )

    # A cluster overrides the next four for the model that it splits.

    def _modules(self, info: ModelInfo) -> nn.Module:
        on_card = self._device.kind == "cuda"
        # The CPU's first model has no stream to pause, and may as well be read by all cores.
        if self._device.is_portable or not (on_card or self._bases):
            return load_lazily(info, self._settings.trust_remote_code)
        return load_with_large_tensors(info, self._settings.trust_remote_code, on_card)

    def _attention(self, info: ModelInfo) -> type[RaggedCache] | None:
        return self._device.attention

    def _shard_name(self, info: ModelInfo) -> str:
        return ""

    def _cache(self, info: ModelInfo, namespace: CacheNamespace, layout: KVLayout, ram: RamTier | None) -> PrefixCache:
        return PrefixCache(namespace, layout, ram, self._disk)


def _base_id(info: ModelInfo) -> str:
    """Return what identifies the files of a model, or of an adapter's base, as they are now."""
    return ascii((info.path, fs.stamp([info.path / "config.json", *files.shards(info.path), *info.path.glob("*.py")])))


def _vocabulary_modules(model: ModelAdapter) -> list[nn.Module]:
    """Return a model's embedding and its output matrix."""
    return [module for name, module in model.module.named_modules() if name.endswith(("embed_tokens", "lm_head"))]


def _decode_and_grow(adapter: ModelAdapter, layout: KVLayout) -> None:
    """Run a short step, and then copy its KV. MLX takes 80 ms to load the kernels that copy strided arrays."""
    kv = KV(layout)
    hidden = batch.forward(adapter, [kv], mx.zeros(1, mx.uint32), Packing([0], [1], is_evaluated=True))
    mx.eval(adapter.head(hidden).argmax(axis=-1))
    kv.reserve(BLOCK)


def _copy_a_row(layout: KVLayout) -> None:
    """Run the kernel that the cache's reads and writes use, if there is one."""
    if copier := layout.row_copier:
        mx.eval(copier.gather([mx.zeros((1, heads, 1, width), dtype) for heads, width, dtype in layout.columns], 0, 1))


def _sample_once(layout: KVLayout) -> None:
    """Sample with the options that have kernels of their own."""
    params = SamplingParams(repetition_penalty=2, presence_penalty=1, logprobs=1)
    slot = Slot("", Sampler(params, as_tokens([0]), layout.vocab_size), 0, mx.zeros(1, mx.uint32))
    output = SamplerOutput(mx.zeros((1, layout.vocab_size), layout.dtype), [slot])
    output.sample({"": np.ones(1, bool)})
    output.read("", 0, None)


def evaluate_arrays(model: object) -> None:
    """Evaluate a model's arrays one at a time, so that converted weights never all exist twice."""
    for array in _arrays_in(model, set()):
        mx.eval(array)
    # A module draws first weights that are never used. Until this, MLX's random key keeps the graph of each draw.
    mx.eval(mx.random.state)


def _arrays_in(value: Any, seen: set[int]) -> Iterator[mx.array]:
    """Yield every array that a value holds. Modules keep some outside their parameters, in lists and in helpers."""
    if isinstance(value, mx.array):
        yield value
    elif id(value) not in seen and not isinstance(value, type):
        seen.add(id(value))
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        for each in (*items, *getattr(value, "__dict__", {}).values()):
            yield from _arrays_in(each, seen)

"""What omlx knows of mlx-lm's cache classes.

A full-attention layer keeps every token's keys and values, so it can be cut at any position. The other layers
(sliding-window, chunked, recurrent and compressed) hold state, which can only be saved whole.
"""

import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import ArraysCache, CacheList, ChunkedKVCache, KVCache, RotatingKVCache
from mlx_lm.models.deepseek_v41 import LayerCache as CompressedCache

from omlx.core.cache.keys import BLOCK, COPY_BYTES
from omlx.core.cache.quantized import QuantizedKV, quantize
from omlx.core.devices import decoder
from omlx.core.devices.attention import RaggedCache
from omlx.core.devices.cpu.attention import CpuCache
from omlx.core.devices.cuda.attention import CudaCache
from omlx.core.devices.cuda.rows import RowCopier
from omlx.core.devices.spans import InPlaceCache
from omlx.core.devices.windows import WindowCache
from omlx.core.models.adapter import ModelAdapter
from omlx.core.models.batching import Batching

# The types that a cache file can hold, by their names in safetensors.
DTYPES = {
    "F32": mx.float32,
    "F16": mx.float16,
    "BF16": mx.bfloat16,
    "I64": mx.int64,
    "I32": mx.int32,
    "U32": mx.uint32,
    "U8": mx.uint8,
    "BOOL": mx.bool_,
}
_PROBE_TOKENS = 2
# The arrays of DeepSeek V4.1's cache. The second and third grow by a row for each group of tokens.
_COMPRESSED = ("window", "compress_kv", "index_k", "pending_kv", "pending_gate")


class KVLayout:
    """The shape of a model's KV, found by a forward pass that is never evaluated.

    With `bits`, the full-attention layers are quantised. `batching` and `attention` are set by `batch.probe`.
    """

    def __init__(self, model: ModelAdapter, bits: int | None = None, stays_packed: bool = True) -> None:
        self.bits = bits
        self.batching = Batching.NONE
        self.attention = RaggedCache
        # Whether even a chunk that is not sliced is run by a LayerPacer.
        self.is_paced = False
        self._empty = quantize(model.make_cache(), bits, stays_packed) if bits else model.make_cache()
        layers = self.make_layers()
        logits = model.head(model.run(mx.zeros((1, _PROBE_TOKENS), mx.uint32), layers))
        self.vocab_size, self.dtype = logits.shape[-1], logits.dtype
        # A program may keep its KV in a narrower type than it computes in.
        launcher = decoder.launcher_of(model.module)
        for layer in layers:
            if launcher and (kv_dtype := launcher.kv_dtype) and type(layer) in (KVCache, RotatingKVCache):
                layer.keys, layer.values = layer.keys.astype(kv_dtype), layer.values.astype(kv_dtype)
        found = list(leaves(layers))
        self.unknown = sorted({type(leaf).__name__ for leaf in found if not _is_known(leaf)})
        self.can_merge = not self.unknown and all(_can_merge(leaf) for leaf in found)
        used = [(number, leaf) for number, leaf in enumerate(found) if _is_known(leaf) and arrays([leaf])]
        # These two hold positions in `leaves`.
        self.full = [number for number, leaf in used if type(leaf) is KVCache]
        self.stateful = [number for number, leaf in used if type(leaf) is not KVCache]
        # Whether the last few tokens can be taken back without a saved state.
        self.can_trim = all(_window(found[number]) for number in self.stateful)
        # The heads, width and type of each full-attention layer's keys, and then of its values.
        self.columns = [(a.shape[1], a.shape[3], a.dtype) for n in self.full for a in found[n].state[:2]]
        self.token_bytes = sum(heads * width * dtype.size for heads, width, dtype in self.columns)
        windows = [found[number] for number in self.stateful if _window(found[number])]
        self.window = max(map(_window, windows), default=0)
        self.window_token_bytes = sum(leaf.nbytes // leaf.keys.shape[2] for leaf in windows)
        self._windows = {
            number: (layer.max_size, [array.shape[1::2] for array in layer.state[:2]], layer.keys.dtype)
            for number, layer in enumerate(layers)
            if type(layer) is RotatingKVCache and not (layer.empty() or layer.keep)
        }
        self.recurrent_bytes = sum(found[n].nbytes for n in self.stateful if not _window(found[n]))
        # An unknown class is assumed to grow with every token.
        self.unknown_bytes = sum(a.nbytes for a in arrays(leaf for leaf in found if not _is_known(leaf))) // BLOCK
        self.dtypes = " ".join(sorted({str(array.dtype) for array in arrays(found)}))
        # The bytes that state gains with each token.
        self.growing_bytes = 0
        if compressed := [leaf for leaf in found if type(leaf) is CompressedCache]:
            model.run(mx.zeros((1, max(BLOCK, compressed[0].window_size)), mx.uint32), layers)
            grown = sum(a.nbytes for leaf in compressed for a in (leaf.compress_kv, leaf.index_k) if a is not None)
            self.growing_bytes = -(-grown // compressed[0].offset)
            self.recurrent_bytes = sum(leaf.nbytes for leaf in compressed) - grown

    @property
    def state_bytes(self) -> int:
        return self.recurrent_bytes + self.window * self.window_token_bytes

    @property
    def is_on_host(self) -> bool:
        """Whether the CPU's kernels write the full-attention KV in place, so that the host may do so too."""
        return bool(self.full) and issubclass(self.attention, CpuCache)

    @functools.cached_property
    def row_copier(self) -> RowCopier | None:
        """The kernel that copies the full-attention KV to and from a cache file's rows, if CUDA's kernels write it.

        MLX's own writes may leave a buffer that is not contiguous.
        """
        if self.batching < Batching.RAGGED or not issubclass(self.attention, CudaCache):
            return None
        # A quantised layer's words give the size of its heads, and its scales their type.
        words = [(width * 32 // self.bits) for _, width, dtype in self.columns if self.bits and dtype == mx.uint32]
        head_sizes = set(words or (width for _, width, _ in self.columns))
        is_in_place = len(head_sizes) == 1 and CudaCache.takes_chunks(head_sizes.pop(), self.columns[-1][2])
        return RowCopier(self.columns) if is_in_place else None

    def make_layers(self) -> list[Any]:
        layers = copy.deepcopy(self._empty)
        # Our kernels cannot append to mlx-lm's rings, which a padded batch needs.
        if self.batching >= Batching.RAGGED and issubclass(self.attention, InPlaceCache):
            for number, arguments in self._windows.items():
                layers[number] = WindowCache(*arguments)
        return layers


def leaves(layers: Iterable[Any]) -> Iterator[Any]:
    """Yield the caches that hold arrays. A layer may group several of them."""
    for layer in layers:
        if type(layer) in (CacheList, QuantizedKV):
            yield from leaves(layer.caches)
        else:
            yield layer


def arrays(layers: Iterable[Any]) -> list[mx.array]:
    states = [getattr(leaf, "state", ()) for leaf in leaves(layers)]
    return [value for value in dict(tree_flatten(states)).values() if isinstance(value, mx.array)]


def evaluating_in_pieces(groups: Iterable[Sequence[mx.array]]) -> Iterator[None]:
    """Evaluate copies as they are made, so that the old and the new buffers never all exist at once, and yield."""
    pending: list[mx.array] = []
    for group in groups:
        pending += group
        if sum(array.nbytes for array in pending) >= COPY_BYTES:
            mx.eval(pending)
            pending = []
            yield
    if pending:
        mx.eval(pending)


def evaluate_in_pieces(groups: Iterable[Sequence[mx.array]]) -> None:
    for _ in evaluating_in_pieces(groups):
        pass


def get_state(leaf: Any) -> list[mx.array | None]:
    """Return a stateful layer's arrays. A window's buffers come oldest token first, cut to the window."""
    if type(leaf) is ArraysCache:
        return list(leaf.cache)
    if type(leaf) is CompressedCache:
        return [getattr(leaf, name) for name in _COMPRESSED]
    if type(leaf) is WindowCache:
        return [*leaf.last(leaf.max_size)]
    if type(leaf) is ChunkedKVCache:
        return [array[:, :, -leaf.chunk_size :] for array in leaf.keys_and_values()]
    ordered = [leaf._temporal_order(array) for array in (leaf.keys, leaf.values)]
    return [leaf._trim(array.shape[2] - leaf.max_size, array) for array in ordered]


def set_state(leaf: Any, slots: Iterator[Any], position: int) -> None:
    """Give a stateful layer the arrays that `get_state` returned at `position`."""
    if type(leaf) is ArraysCache:
        leaf.cache = [next(slots) for _ in leaf.cache]
    elif type(leaf) is CompressedCache:
        vars(leaf).update(zip(_COMPRESSED, slots, strict=False), offset=position)
    elif type(leaf) is WindowCache:
        leaf.resume(next(slots), next(slots), position)
    elif type(leaf) is RotatingKVCache:
        keys, values = next(slots), next(slots)
        leaf.state = (keys, values, position, leaf.keep, leaf.max_size, keys.shape[2])
    else:
        keys, values = next(slots), next(slots)
        leaf.state = (keys, values, position, leaf.chunk_size, position - keys.shape[2])


def trim(leaf: Any, num_tokens: int) -> None:
    """Take back the last tokens of an attention layer's latest update, which must have had more than that many."""
    if type(leaf) is RotatingKVCache:
        # An update of several tokens leaves the buffers in order, with a whole window before its first token.
        leaf.keys, leaf.values = leaf.keys[:, :, :-num_tokens], leaf.values[:, :, :-num_tokens]
    leaf.trim(num_tokens)


def _is_known(leaf: Any) -> bool:
    """Judge by exact class and after the probe, since a subclass or a model may count positions in its own way."""
    if type(leaf) is ArraysCache:
        return all(array.dtype in DTYPES.values() for array in arrays([leaf]))
    known = (KVCache, RotatingKVCache, ChunkedKVCache, CompressedCache)
    return type(leaf) in known and (leaf.empty() or leaf.offset == _PROBE_TOKENS)


def _can_merge(leaf: Any) -> bool:
    if type(leaf) is ArraysCache:
        return all(array is not None for array in leaf.cache)
    # Merging would lose a window's pinned first tokens.
    return hasattr(leaf, "merge") and not leaf.empty() and not getattr(leaf, "keep", 0)


def _window(leaf: Any) -> int:
    return int(getattr(leaf, "max_size", 0) or getattr(leaf, "chunk_size", 0))

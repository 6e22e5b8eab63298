"""Works out a model's MemoryModel from a copy of the model that is never evaluated."""

from typing import NamedTuple

import mlx.nn as nn
from mlx.utils import tree_flatten

from omlx.core.cache import pacing
from omlx.core.cache.layers import KVLayout
from omlx.core.cache.quantized import NUM_UNPACKED
from omlx.core.devices import decoder
from omlx.core.devices.cuda import layers as cuda_layers
from omlx.core.devices.device import Device
from omlx.core.devices.spans import InPlaceCache
from omlx.core.engine.memory_model import MemoryModel
from omlx.core.models.batching import Batching
from omlx.core.models.info import ModelInfo

# Unfused attention holds the scores and their softmax, and the host can be two layers ahead of the device.
_SCORE_COPIES = 5
_UNFUSED = ("kv_lora_rank", "attn_logit_softcapping")


def weight_bytes(model: nn.Module) -> int:
    return sum(array.nbytes for array in dict(tree_flatten(model.parameters())).values())


class _Shape(NamedTuple):
    """A model's sizes as its config gives them. `inner` is the width of a token's widest MLP, or of all its experts."""

    hidden: int
    inner: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    has_experts: bool
    has_plain_attention: bool


def _read_shape(model: nn.Module, info: ModelInfo) -> _Shape:
    # A config may leave out the sizes that are its architecture's defaults.
    defaults = getattr(getattr(model, "language_model", model), "args", None)

    def setting(key: str) -> object:
        return info.text_config.get(key, getattr(defaults, key, None))

    def stated(*keys: str) -> int:
        return max((value for value in map(setting, keys) if type(value) is int), default=0)

    hidden, num_heads = stated("hidden_size", "d_model", "n_embd"), stated("num_attention_heads", "n_head")
    # Each of a token's experts has its own copy of the hidden state too.
    expert_width = (stated("moe_intermediate_size") or stated("intermediate_size")) + hidden
    experts = stated("num_experts_per_tok", "top_k_experts") * expert_width
    return _Shape(
        hidden=hidden,
        inner=max(stated("intermediate_size", "intermediate_size_mlp"), experts) or 4 * hidden,
        num_heads=num_heads,
        num_kv_heads=stated("num_key_value_heads") or max(1, num_heads),
        head_size=stated("head_dim", "global_head_dim") or hidden // max(1, num_heads),
        has_experts=experts > 0,
        # Latent attention has wider keys than values, and capped scores must be written out to be capped.
        has_plain_attention=not any(map(setting, _UNFUSED)),
    )


def measure(model: nn.Module, layout: KVLayout, info: ModelInfo, device: Device) -> MemoryModel:
    size, traits = layout.dtype.size, device.traits
    hidden, inner, num_heads, num_kv_heads, head_size, has_experts, is_plain = _read_shape(model, info)
    is_fused = is_plain and device.fuses_attention(head_size, layout.dtype)
    attends = layout.token_bytes or layout.window or layout.growing_bytes or layout.unknown
    # A program never writes its attention scores out.
    launcher = decoder.launcher_of(model) if issubclass(layout.attention, InPlaceCache) else None
    in_program = launcher.token_scratch if launcher and layout.bits in (None, *launcher.kv_bits) else None
    is_ragged = is_plain and layout.batching >= Batching.RAGGED
    has_kernel = is_ragged and layout.attention.takes_chunks(head_size, layout.dtype)
    in_place = bool(in_program) or has_kernel
    all_scores = _SCORE_COPIES * num_heads * size
    scores = all_scores if attends and not in_place else 0
    unpacked = 4 * num_kv_heads * head_size * size * NUM_UNPACKED if layout.bits and not in_place else 0
    is_causal = is_ragged and not (layout.bits or layout.window)
    in_modules = size * (4 * inner + 8 * hidden) * traits.layers_in_flight
    # No kernel takes the mask of an image whose tokens see each other. Only Gemma 3 has that outside its windows.
    has_scores = info.architecture == "gemma3" or not (has_kernel or is_fused)
    # Without the kernel, the pacer cannot start on a chunk whose hidden states are needed.
    in_flight = pacing.LAYERS_OF_SCRATCH if layout.is_paced and has_kernel else traits.layers_in_flight
    return MemoryModel(
        weights=weight_bytes(model),
        token_bytes=layout.token_bytes + layout.unknown_bytes,
        recurrent_bytes=layout.recurrent_bytes,
        growing_bytes=layout.growing_bytes,
        window=layout.window,
        window_token_bytes=layout.window_token_bytes,
        token_scratch=in_program or in_modules,
        chunk_share=in_flight / traits.layers_in_flight,
        pair_scratch=0 if is_fused else scores,
        context_scratch=unpacked + traits.max_unfused_queries * scores,
        row_scratch=unpacked + (scores if is_fused else 0),
        unpacking_scratch=cuda_layers.unpacking_scratch(model, in_flight) if device.kind == "cuda" else 0,
        max_packed_chunk=cuda_layers.MAX_PACKED_ROWS,
        max_chunk_by_context=max(2048, traits.prefill_chunk) * 32768,
        copies_on_host=layout.is_on_host and in_place,
        joins_prefix=not in_place,
        module_token_scratch=in_modules + 2 * layout.window * all_scores,
        module_pair_scratch=all_scores if has_scores else 0,
        vocab_size=layout.vocab_size,
        num_layers=max(1, len(layout.full) // (3 if layout.bits else 1)),
        layers_in_flight=traits.layers_in_flight,
        batching=layout.batching,
        can_trim=layout.can_trim,
        max_positions=1 if layout.unknown else device.max_positions(max(1, num_heads // num_kv_heads)),
        # In a mixture, each token reads experts of its own.
        position_cost=traits.position_cost * (2 if has_experts else 1),
        fuses_by_shape=traits.fuses_by_shape and not is_fused,
        can_force_fusion=is_causal and device.can_force_fusion(head_size, layout.dtype),
    )

"""The multi-token-prediction head of Qwen3.5 and Qwen3.6: its modules, its weights and its adapter."""

import copy
import re
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import ArraysCache, KVCache

from omlx.core.models import files
from omlx.core.models.adapter import ModelAdapter
from omlx.core.models.heads import PREFIX, HeadInfo
from omlx.core.models.info import ModelInfo
from omlx.core.models.loader import fill, read_tensors

Weights = dict[str, mx.array]

_MLP = "layers.0.mlp"
_EXPERT = re.compile(rf"{_MLP}\.experts\.(\d+)\.(.+)")
# With their 1 added, the published heads have means above these. Without it, their means are below.
_LEAST_EMBEDDING_NORM = 0.1
_LEAST_NORM = 0.5


class QwenHead(nn.Module):
    """One full-attention layer over a token's embedding, joined to the hidden state of the position before it."""

    def __init__(self, info: ModelInfo) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # mlx-lm edits the config's RoPE parameters in place.
        args = qwen3_5.TextModelArgs.from_dict(copy.deepcopy({**info.text_config, "full_attention_interval": 1}))
        self.pre_fc_norm_embedding = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.fc = nn.Linear(2 * args.hidden_size, args.hidden_size, bias=False)
        self.layers = [qwen3_5.DecoderLayer(args, 0)]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)

    def __call__(self, embeddings: mx.array, hidden: mx.array, cache: Any = None) -> mx.array:
        """Return the hidden states from which the model's output matrix predicts the token after each embedding."""
        x = self.fc(mx.concatenate([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)], axis=-1))
        output: mx.array = self.norm(self.layers[0](x, create_attention_mask(x, cache), cache))
        return output.astype(embeddings.dtype)


class QwenHeadAdapter(ModelAdapter):
    """Runs the head as a model of its own, between the embedding and the output matrix of `target`.

    `hidden` has a row for each token of the next call: the hidden state of the position before it. The cache's last
    layer is a slot for one such row, which the caller fills so that a checkpoint saves it. It starts as zeros.
    """

    def __init__(self, module: nn.Module, target: ModelAdapter, hidden: mx.array | None = None) -> None:
        super().__init__(module)
        self._target, self._hidden = target, hidden

    def after(self, hidden: mx.array) -> "QwenHeadAdapter":
        return QwenHeadAdapter(self.module, self._target, hidden)

    def make_cache(self) -> list[Any]:
        slot, like = ArraysCache(1), self.embed(mx.zeros(1, mx.uint32))
        slot[0] = mx.zeros(like.shape, like.dtype)
        # The engine's thread cannot evaluate what the loader's thread left lazy.
        mx.eval(slot[0])
        return [KVCache(), slot]

    def embed(self, tokens: mx.array) -> mx.array:
        return self._target.embed(tokens)

    def forward(self, embeddings: mx.array, tokens: mx.array, cache: list[Any]) -> mx.array:
        hidden = mx.zeros_like(embeddings) if self._hidden is None else self._hidden.reshape(embeddings.shape)
        output: mx.array = self.module(embeddings, hidden, cache[0])
        return output

    def head(self, hidden: mx.array) -> mx.array:
        return self._target.head(hidden)


def load_qwen_head(head: HeadInfo, model: ModelInfo) -> QwenHead:
    """Build the head to the model's sizes. No weight is read until it is evaluated."""
    stored = read_tensors(head.files)
    own = {PREFIX.sub("", name): array for name, array in stored.items() if PREFIX.match(name)}
    weights = {name: a for name, a in (own or stored).items() if not name.startswith(("embed_tokens.", "lm_head."))}
    module = QwenHead(model)
    fill(module, _stack_experts(weights))
    # Qwen stores each norm's weight less 1. A stand-alone head without the prefix has had the 1 added.
    if own or not head.stands_alone:
        _add_ones(module, is_raw=not head.stands_alone and files.is_shard(head.files[0].name) and _is_raw(model))
    return module


def _is_raw(model: ModelInfo) -> bool:
    """Whether the shards are as Qwen publishes them. A conversion to MLX transposes the convolutions."""
    tensors = (each for shard in files.shards(model.path) for each in files.tensor_specs(shard).items())
    return any(name.endswith("conv1d.weight") and shape[-1] != 1 for name, (_, shape) in tensors)


def _add_ones(head: QwenHead, is_raw: bool) -> None:
    """Add 1 to the norms that lack it. In a raw checkpoint all seven do.

    Converters add it to some norms and not to others. Only two norms show by their mean whether they have it, so each
    of them decides for its neighbours, and the last norm lacks it if both do.
    """
    layer = head.layers[0]
    inputs_lack = is_raw or head.pre_fc_norm_embedding.weight.mean() < _LEAST_EMBEDDING_NORM
    layer_lacks = is_raw or layer.input_layernorm.weight.mean() < _LEAST_NORM
    last_lacks = (head.norm.weight.mean() < _LEAST_NORM) | (inputs_lack & layer_lacks)
    for norm in (head.pre_fc_norm_embedding, head.pre_fc_norm_hidden):
        norm.weight = norm.weight + inputs_lack
    for norm in (layer.input_layernorm, layer.post_attention_layernorm, layer.self_attn.q_norm, layer.self_attn.k_norm):
        norm.weight = norm.weight + layer_lacks
    head.norm.weight = head.norm.weight + last_lacks


def _stack_experts(weights: Weights) -> Weights:
    """Give the experts mlx-lm's layout. Qwen stores them one by one, or stacked with gate and up in one tensor."""
    result: Weights = {}
    experts: dict[str, dict[int, mx.array]] = {}
    for name, array in weights.items():
        if match := _EXPERT.fullmatch(name):
            experts.setdefault(match[2], {})[int(match[1])] = array
        elif name == f"{_MLP}.experts.gate_up_proj":
            for part, half in zip(("gate_proj", "up_proj"), mx.split(array, 2, axis=-2), strict=True):
                result[f"{_MLP}.switch_mlp.{part}.weight"] = mx.contiguous(half)
        elif name == f"{_MLP}.experts.down_proj":
            result[f"{_MLP}.switch_mlp.down_proj.weight"] = array
        else:
            result[name] = array
    for name, arrays in experts.items():
        result[f"{_MLP}.switch_mlp.{name}"] = mx.stack([arrays[number] for number in sorted(arrays)])
    return result

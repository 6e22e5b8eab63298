"""The BERT backbone of an `Encoder`. RoBERTa and XLM-RoBERTa differ only in position ids and weight names."""

# mlx.nn.Module has few annotations.
# mypy: disable-error-code="no-untyped-call, no-any-return"

import re
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
from mlx import nn
from mlx_lm.utils import infer_quant_config

from omlx.core.embeddings.tokenizer import CHUNK
from omlx.core.models import files
from omlx.core.models.architectures import num_labels
from omlx.core.models.info import ModelInfo

ACTIVATIONS = {
    "gelu": nn.gelu,
    "gelu_new": nn.gelu_approx,
    "gelu_pytorch_tanh": nn.gelu_approx,
    "relu": nn.relu,
    "silu": nn.silu,
}

# Maps a checkpoint's weight names to this module's. The patterns apply in order.
_RENAMES = {
    r"^(bert|roberta)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^embeddings\.LayerNorm": "norm",
    r"^embeddings\.": "",
    r"^encoder\.layer\.": "layers.",
    r"attention\.self\.": "",
    r"attention\.output\.dense": "attention_out",
    r"attention\.output\.LayerNorm": "attention_norm",
    r"intermediate\.dense": "up",
    r"output\.dense": "down",
    r"output\.LayerNorm": "norm",
    r"^classifier\.dense": "pooler",
    r"^pooler\.dense": "pooler",
    r"^classifier(\.out_proj)?": "score",
}


class BertLayer(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        hidden, inner, eps = config["hidden_size"], config["intermediate_size"], config.get("layer_norm_eps", 1e-12)
        self.num_heads = config["num_attention_heads"]
        self.activation = ACTIVATIONS[config.get("hidden_act", "gelu")]
        self.query, self.key, self.value, self.attention_out = (nn.Linear(hidden, hidden) for _ in range(4))
        self.up, self.down = nn.Linear(hidden, inner), nn.Linear(inner, hidden)
        self.attention_norm, self.norm = nn.LayerNorm(hidden, eps), nn.LayerNorm(hidden, eps)

    def heads(self, x: mx.array) -> mx.array:
        return x.reshape(*x.shape[:2], self.num_heads, -1).swapaxes(1, 2)

    def __call__(self, x: mx.array, keys: mx.array, values: mx.array, mask: mx.array | None) -> mx.array:
        queries = self.heads(self.query(x))
        mixed = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=keys.shape[-1] ** -0.5, mask=mask)
        x = self.attention_norm(x + self.attention_out(mixed.swapaxes(1, 2).reshape(x.shape)))
        return self.norm(x + self.down(self.activation(self.up(x))))


class Bert(nn.Module):
    def __init__(self, config: Mapping[str, Any], is_reranker: bool) -> None:
        super().__init__()
        hidden = config["hidden_size"]
        self.padding_id = None if config["model_type"] == "bert" else config.get("pad_token_id", 1)
        self.word_embeddings = nn.Embedding(config["vocab_size"], hidden)
        self.position_embeddings = nn.Embedding(config["max_position_embeddings"], hidden)
        self.token_type_embeddings = nn.Embedding(config.get("type_vocab_size", 2), hidden)
        self.norm = nn.LayerNorm(hidden, config.get("layer_norm_eps", 1e-12))
        self.layers = [BertLayer(config) for _ in range(config["num_hidden_layers"])]
        if is_reranker:
            self.pooler, self.score = nn.Linear(hidden, hidden), nn.Linear(hidden, num_labels(config))

    def states(self, ids: mx.array, segments: mx.array, lengths: mx.array) -> Generator[mx.array, None, mx.array]:
        """Return the last hidden states. Yields each layer's chunks, for the caller to evaluate one at a time."""
        if self.padding_id is None:
            positions = mx.arange(ids.shape[1])
            x = self.word_embeddings(ids) + self.token_type_embeddings(segments)
        else:
            is_word = mx.not_equal(ids, self.padding_id)
            positions = mx.cumsum(is_word, axis=1) * is_word + self.padding_id
            x = self.word_embeddings(ids) + self.token_type_embeddings(mx.zeros_like(ids))
        x = self.norm(x + self.position_embeddings(positions))
        is_real = mx.arange(ids.shape[1]) < lengths[:, None]
        mask = None if is_real.all().item() else is_real[:, None, None, :]
        for layer in self.layers:
            keys, values, parts = layer.heads(layer.key(x)), layer.heads(layer.value(x)), []
            for start in range(0, ids.shape[1], CHUNK):
                parts.append(layer(x[:, start : start + CHUNK], keys, values, mask))
                yield parts[-1]
            x = mx.concatenate(parts, axis=1)
        return x

    def logits(self, states: mx.array, lengths: mx.array) -> mx.array:
        return self.score(mx.tanh(self.pooler(states[:, 0].astype(mx.float32))))


def load_bert(info: ModelInfo) -> Bert:
    model = Bert(info.config, is_reranker=info.kind == "reranker")
    stored = {name: array for shard in files.shards(info.path) for name, array in read_weights(shard).items()}
    # A RoBERTa classifier may carry an unused pooler. Sorting lets `classifier.dense` overwrite it.
    renamed = {_rename(name): stored[name] for name in sorted(stored, key=lambda name: name.startswith("classifier"))}
    weights = {name: array for name, array in renamed.items() if name.partition(".")[0] in model}
    nn.quantize(
        model,
        class_predicate=lambda path, module: f"{path}.scales" in weights and infer_quant_config(path, module, weights),
    )
    model.load_weights(list(weights.items()))
    return model


def read_weights(file: Path) -> dict[str, mx.array]:
    return cast(dict[str, mx.array], mx.load(str(file), format="safetensors"))


def _rename(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name

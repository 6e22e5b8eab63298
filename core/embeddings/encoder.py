"""Loads and runs an embedding or reranking model, on the engine's thread only.

A batch of `EncoderInput` from `encoder_text` goes in, and one vector or score for each input comes out.
"""

# mlx.nn.Module has few annotations.
# mypy: disable-error-code="no-untyped-call, no-any-return"

from collections.abc import Iterator, Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx import nn
from numpy.typing import NDArray

from omlx.core.embeddings.bert import Bert, load_bert, read_weights
from omlx.core.embeddings.pipeline import read_pipeline, unusable
from omlx.core.embeddings.qwen3 import Qwen3, load_qwen3
from omlx.core.embeddings.tokenizer import EncoderInput
from omlx.core.errors import short_message
from omlx.core.models import files
from omlx.core.models.info import ModelInfo

_ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU, "Sigmoid": nn.Sigmoid}


class Embedder(nn.Module):
    def __init__(self, backbone: Bert | Qwen3, pooling: tuple[str, ...], stages: list[nn.Module]) -> None:
        super().__init__()
        self.backbone, self.pooling, self.stages = backbone, pooling, nn.Sequential(*stages)

    def finish(self, states: mx.array, lengths: mx.array) -> mx.array:
        pooled = [_pool(mode, states.astype(mx.float32), lengths) for mode in self.pooling]
        return self.stages(mx.concatenate(pooled, axis=1))


class Reranker(nn.Module):
    def __init__(self, backbone: Bert | Qwen3) -> None:
        super().__init__()
        self.backbone = backbone

    def finish(self, states: mx.array, lengths: mx.array) -> mx.array:
        """Return the probability that each document is relevant, from one logit or from two."""
        logits = self.backbone.logits(states, lengths)
        return mx.sigmoid(logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0])


class L2Normalize(nn.Module):
    def __call__(self, vectors: mx.array) -> mx.array:
        return vectors / mx.maximum(mx.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


class Encoder:
    """Computes an embedder's vectors, shaped (rows, dimensions), or a reranker's scores from 0 to 1, shaped (rows,)."""

    def __init__(self, model: Embedder | Reranker) -> None:
        self.model = model

    def run(self, batch: Sequence[EncoderInput]) -> NDArray[np.float32]:
        *_, result = self.steps(batch)
        assert result is not None
        return result

    def steps(self, batch: Sequence[EncoderInput]) -> Iterator[NDArray[np.float32] | None]:
        """Run a batch in short steps, so that chat can decode in between. Yields None for each, then the result."""
        ids, segments = _padded([tokens.ids for tokens in batch]), _padded([tokens.segments for tokens in batch])
        lengths = mx.array([len(tokens) for tokens in batch])
        pieces = self.model.backbone.states(ids, segments, lengths)
        try:
            while True:
                mx.eval(next(pieces))
                yield None
        except StopIteration as end:
            states = end.value
        yield np.array(self.model.finish(states, lengths).astype(mx.float32))


def load_encoder(info: ModelInfo) -> Encoder:
    try:
        model = _build(info)
        mx.eval(model.parameters())
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise unusable(info, f"its weights do not match its config ({short_message(error)})") from error
    return Encoder(model)


def _build(info: ModelInfo) -> Embedder | Reranker:
    load = load_qwen3 if info.architecture == "qwen3" else load_bert
    if info.kind == "reranker":
        return Reranker(load(info))
    pipeline = read_pipeline(info)
    stages = [_load_dense(info, folder) if name == "Dense" else L2Normalize() for name, folder in pipeline.stages]
    return Embedder(load(info), pipeline.pooling, stages)


def _load_dense(info: ModelInfo, folder: Path) -> nn.Module:
    config, file = files.read_object(folder / "config.json"), folder / "model.safetensors"
    if not config or not file.exists():
        raise unusable(info, f"{folder.name} lacks its config.json or its model.safetensors")
    if config.get("use_residual"):
        raise unusable(info, f"{folder.name} has a residual connection, which omlx does not support")
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise unusable(info, f"omlx does not support the activation {activation}")
    weights = {name.removeprefix("linear."): array for name, array in read_weights(file).items()}
    outputs, inputs = weights["weight"].shape
    linear = nn.Linear(inputs, outputs, bias="bias" in weights).load_weights(list(weights.items()))
    return nn.Sequential(linear, _ACTIVATIONS[activation]())


def _padded(rows: list[Sequence[int]]) -> mx.array:
    length = max(map(len, rows))
    return mx.array([[*row, *[0] * (length - len(row))] for row in rows])


def _pool(mode: str, states: mx.array, lengths: mx.array) -> mx.array:
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states[mx.arange(len(lengths)), lengths - 1]
    ranks = mx.arange(1, states.shape[1] + 1)[None, :, None]
    is_real = ranks <= lengths[:, None, None]
    if mode == "max":
        return mx.where(is_real, states, -mx.inf).max(axis=1)
    weights = (is_real * ranks if mode == "weightedmean" else is_real).astype(mx.float32)
    total = weights.sum(axis=1)
    return (states * weights).sum(axis=1) / (mx.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)

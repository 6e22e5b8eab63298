"""Gemma 4's assistant: a few narrow layers that have no KV of their own, and attend to the model's."""

import copy
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma4_text

from omlx.core.models.heads import HeadInfo
from omlx.core.models.loader import fill, read_tensors


class GemmaAssistant(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        text = copy.deepcopy(config["text_config"])
        text |= {"num_kv_shared_layers": text["num_hidden_layers"], "hidden_size_per_layer_input": 0}
        args, model_width = gemma4_text.ModelArgs.from_dict(text), config["backbone_hidden_size"]
        self.embed_scale = model_width**0.5
        self.pre_projection = nn.Linear(2 * model_width, args.hidden_size, bias=False)
        self.layers = [gemma4_text.DecoderLayer(args, number) for number in range(args.num_hidden_layers)]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.post_projection = nn.Linear(args.hidden_size, model_width, bias=False)
        # This is an embedding so that single rows of it can be read, even when it is quantised.
        self.lm_head = nn.Embedding(args.vocab_size, args.hidden_size)
        # The share of the output matrix that one guess reads.
        self.scored_share = 1.0
        if config.get("use_ordered_embeddings"):
            num_clusters, self.top_k = config.get("num_centroids", 2048), config.get("centroid_intermediate_top_k", 32)
            if args.vocab_size % num_clusters or not 0 < self.top_k <= num_clusters:
                raise ValueError("its clusters do not divide its vocabulary")
            self.centroids = nn.Linear(args.hidden_size, num_clusters, bias=False)
            self.token_ordering = mx.zeros(args.vocab_size, mx.int32)
            self.scored_share = self.top_k / num_clusters

    def __call__(
        self, embeddings: mx.array, hidden: mx.array, kv: Mapping[str, tuple[Any, Any]], positions: mx.array
    ) -> tuple[mx.array, mx.array]:
        """Guess one token for each row, and return the guesses with the hidden states to feed back.

        `embeddings` are the model's, before its scaling. `kv` has its keys and values for each type of layer.
        """
        x = self.pre_projection(mx.concatenate([embeddings * self.embed_scale, hidden], axis=-1))[:, None]
        for layer in self.layers:
            x, _, _ = layer(x, shared_kv=kv[layer.layer_type], offset=positions)
        x = self.norm(x)[:, 0]
        return self._likeliest(x), self.post_projection(x)

    def _likeliest(self, x: mx.array) -> mx.array:
        """With ordered embeddings, only the tokens of the likeliest clusters are scored."""
        if "centroids" not in self:
            return mx.argmax(self.lm_head.as_linear(x), axis=-1)
        scores = self.centroids(x)
        clusters = mx.argpartition(scores, -self.top_k, axis=-1)[:, -self.top_k :]
        tokens = self.token_ordering.reshape(scores.shape[-1], -1)[clusters].flatten(1)
        best = mx.argmax(self.lm_head(tokens) @ x[:, :, None], axis=1)
        return mx.take_along_axis(tokens, best, axis=1)[:, 0].astype(mx.uint32)


def load_assistant(head: HeadInfo) -> GemmaAssistant:
    """Build the assistant. No weight is read until it is evaluated."""
    stored = {
        name.removeprefix("model.").removeprefix("masked_embedding."): array
        for name, array in read_tensors(head.files).items()
    }
    # The assistant is given the model's embeddings, so its own serve only as a tied output matrix.
    used, unused = "embed_tokens.", "lm_head."
    if not head.config.get("tie_word_embeddings", True):
        used, unused = unused, used
    module = GemmaAssistant(head.config)
    fill(module, {name.replace(used, "lm_head."): a for name, a in stored.items() if not name.startswith(unused)})
    return module

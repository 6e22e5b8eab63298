"""Tiny prediction heads, random or fitted to a few replies, and the guesses that they should make."""

import json

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
from mlx.utils import tree_flatten
from mlx_lm.models.base import create_causal_mask
from mlx_lm.utils import load_model

from omlx.core.models.gemma_assistant import GemmaAssistant
from omlx.core.models.info import describe
from omlx.core.models.qwen_head import QwenHead
from support.models import random_model

_PAIR = ["sliding_attention", "full_attention"]
_GEMMA = {"global_head_dim": 64, "sliding_window": 24, "hidden_size_per_layer_input": 0, "use_double_wide_mlp": False}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_OVERRIDES = {
    "qwen": {"family": "hybrid"},
    "experts": {"family": "hybrid", "model_type": "qwen3_5_moe", "shared_expert_intermediate_size": 32, **_EXPERTS},
    "gemma": {
        "model_type": "gemma4_text",
        **_GEMMA,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": 2 * _PAIR,
    },
}


def write_head(folder, config, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder


class Pair:
    """A random model in `folder`, and a head for it that stands alone in `head_folder`. Both run on plain mlx-lm."""

    def __init__(self, parent, family, folder=None):
        self.folder = folder or random_model(parent / family, **_OVERRIDES[family])
        self.head_folder = parent / "head"
        model, config = load_model(self.folder)
        self._model, self._is_gemma = getattr(model, "language_model", model), family == "gemma"
        if self._is_gemma:
            text = config | {"num_hidden_layers": 2, "layer_types": _PAIR}
            self._config = {"model_type": "gemma4_assistant", "backbone_hidden_size": 64, "text_config": text}
            self._config["tie_word_embeddings"] = False
            self._head = GemmaAssistant(self._config)
        else:
            self._config, self._head = (
                {"model_type": "qwen3_5_mtp", "text_config": config},
                QwenHead(describe(self.folder)),
            )
            # The history must outweigh the last token, or a wrong cache would give the same guesses.
            self._head.layers[0].self_attn.o_proj.weight *= 20
        self._save()

    def first_guesses(self, tokens, origin=0):
        """Return the head's guess at the token after each of these, from `origin` on, computed in one pass."""
        logits, _ = self._guess(*self._inputs(tokens, origin))
        return dict(enumerate(logits.argmax(-1)[0].tolist(), start=origin))

    def fit(self, replies, num_steps=16):
        """Fit the first three guesses to each (tokens, length of the prompt)."""
        examples = [(self._inputs(tokens), mx.array(tokens), start) for tokens, start in replies]
        mx.eval(examples)

        def loss():
            total = 0
            for (embeddings, hidden, kv), tokens, start in examples:
                for depth in range(3):
                    logits, hidden = self._guess(mx.roll(embeddings, -depth, axis=1), hidden, kv)
                    total += nn.losses.cross_entropy(logits[0, start : -1 - depth], tokens[start + 1 + depth :]).mean()
            return total

        optimizer = mlx.optimizers.Adam(5e-3)
        for _ in range(num_steps):
            optimizer.update(self._head, nn.value_and_grad(self._head, loss)()[1])
            mx.eval(self._head.parameters(), optimizer.state)
        self._save()

    def _save(self):
        write_head(self.head_folder, self._config, dict(tree_flatten(self._head.parameters())))

    def _inputs(self, tokens, origin=0):
        """Return each token's embedding, the hidden state before it, and the model's keys and values."""
        tokens, cache = mx.array([tokens]), self._model.make_cache()
        hidden = mx.pad(self._model.model(tokens, cache)[:, origin:-1], [(0, 0), (1, 0), (0, 0)])
        kv = dict(zip(_PAIR, (layer.keys_and_values() for layer in cache), strict=True)) if self._is_gemma else None
        return self._model.model.embed_tokens(tokens[:, origin:]), hidden, kv

    def _guess(self, embeddings, hidden, kv):
        head = self._head
        if not self._is_gemma:
            hidden = head(embeddings, hidden)
            return self._model.lm_head(hidden), hidden
        x = head.pre_projection(mx.concatenate([embeddings * 8, hidden], axis=-1))
        for layer, window in zip(head.layers, (_GEMMA["sliding_window"], None), strict=True):
            # Each position sees the KV before it. The first sees its own, and is never asked for a guess.
            mask = create_causal_mask(x.shape[1], window_size=window)
            x, _, _ = layer(x, mx.concatenate([mask[:1], mask[:-1]]), shared_kv=kv[layer.layer_type], offset=0)
        return head.lm_head.as_linear(head.norm(x)), head.post_projection(head.norm(x))

"""Writes head_reference.json: what transformers computes for tiny random prediction heads and their models.

Run it with `python -P` where torch is installed. The stored file is from torch 2.13.0 and transformers 5.27.1. It holds
the names and shapes of the weights, and `seeded` makes their values again without torch.
"""

import json
import zlib
from pathlib import Path

import numpy as np

FILE = Path(__file__).with_suffix(".json")
TOKENS = [40 + 37 * number % 83 for number in range(21)]
NUM_GUESSES = 4

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 264,
}
_QWEN = {
    **_SIZES,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
}
_GEMMA = {
    **_SIZES,
    "global_head_dim": 64,
    "sliding_window": 12,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
_PAIR = ["sliding_attention", "full_attention"]
# The names that Qwen's checkpoints give to the modules of transformers.
_CHECKPOINT_NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}


def seeded(name, shape):
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith("token_ordering"):
        return random.permutation(shape[0])
    if len(shape) == 1:
        return random.uniform(0.5, 1, shape).astype(np.float32)
    return (random.standard_normal(shape) / shape[-1] ** 0.5).astype(np.float32)


def _fill(module, rename=lambda name: name):
    tensors = {rename(name): tensor for name, tensor in module.eval().state_dict().items()}
    if "lm_head.weight" in tensors and module.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    for name, tensor in tensors.items():
        tensor.copy_(tensor.new_tensor(seeded(name, tuple(tensor.shape))))
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def _qwen(model_type, config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.modeling_layers import MtpModel

    def rename(name):
        first, _, rest = name.partition(".")
        return f"mtp.{_CHECKPOINT_NAMES[first]}.{rest}"

    mtp = {"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(f"{model_type}_text", **config, **mtp))
    head, tokens = MtpModel(model, 1).eval(), torch.tensor([TOKENS])
    shapes = _fill(model, lambda name: name.replace("model.", "model.language_model.")) | _fill(head.layers[0], rename)
    hidden = model.model(tokens[:, :-1]).last_hidden_state
    output = head.forward_layer(0, hidden, torch.arange(1, len(TOKENS))[None], None, input_ids=tokens[:, 1:])
    return {
        "config": {"model_type": model_type, "text_config": config},
        "shapes": shapes,
        "hidden": _rounded(output[0, -1]),
        "guesses": model.lm_head(output)[0].argmax(-1).tolist(),
    }


def _gemma(options, text_options):
    """The guesses are made as in transformers' SinglePositionMultiTokenCandidateGenerator."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = {**_GEMMA, **text_options, "num_hidden_layers": 6, "num_kv_shared_layers": 2, "layer_types": 3 * _PAIR}
    text = {**_GEMMA, **text_options, "hidden_size": 32, "num_hidden_layers": 2, "layer_types": _PAIR}
    head_config = {"backbone_hidden_size": 64, "text_config": text, **options}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma4_text", **config))
    head = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma4_assistant", **head_config))
    shapes, head_shapes = _fill(model), _fill(head)
    output = model(torch.tensor([TOKENS]), output_hidden_states=True, return_shared_kv_states=True, use_cache=False)
    # A decoding model's cache holds only the window.
    kv = dict(output.shared_kv_states)
    kv["sliding_attention"] = tuple(side[:, :, -config["sliding_window"] :] for side in kv["sliding_attention"])
    hidden, token, guesses = output.hidden_states[-1][:, -1:], output.logits[:, -1:].argmax(-1), []
    for _ in range(NUM_GUESSES):
        joined = torch.cat([model.get_input_embeddings()(token), hidden], dim=-1)
        step = head(inputs_embeds=joined, position_ids=torch.tensor([[len(TOKENS)]]), shared_kv_states=kv)
        hidden, token = step.last_hidden_state, step.logits.argmax(-1)
        guesses.append(token.item())
    return {
        "config": {"model_type": "gemma4_text", **config},
        "shapes": shapes,
        "head_config": {"model_type": "gemma4_assistant", **head_config},
        "head_shapes": head_shapes,
        "hidden": _rounded(hidden[0, 0]),
        "guesses": guesses,
    }


def _rounded(vector):
    return [round(value, 5) for value in vector.tolist()]


def main():
    import torch

    torch.set_grad_enabled(False)
    ordered = {"use_ordered_embeddings": True, "num_centroids": 24, "centroid_intermediate_top_k": 3}
    cases = {
        "dense": _qwen("qwen3_5", _QWEN),
        "experts": _qwen("qwen3_5_moe", _QWEN | _EXPERTS),
        "gemma": _gemma({}, {}),
        "ordered": _gemma(ordered, {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    }
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items())
    FILE.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()

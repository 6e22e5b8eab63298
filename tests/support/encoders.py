"""Tiny random embedders and rerankers, saved as transformers saves them. Their weights are the same everywhere."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file
from tokenizers import processors

from support.models import SPECIAL, byte_tokenizer

QUERY = "Why is the sky blue?"
TEXTS = ["Air scatters blue light most.", "Bread", "Café — 青い空 🙂", "Long wavelengths pass. " * 30, "Sky is up."]

SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
QWEN3 = {"num_key_value_heads": 2, "head_dim": 32, "rms_norm_eps": 1e-6, "rope_theta": 1e6}
MEAN = {"pooling_mode_mean_tokens": True}
ALL_POOLINGS = {"pooling_mode": ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]}


def bert(folder, model_type="bert", labels=0, pooling=MEAN, dense=False, **overrides):
    """Save a BERT-style embedder, or a reranker if `labels` is set."""
    is_bert = model_type == "bert"
    tokenizer = byte_tokenizer()
    pair = "<|im_start|> $A <|im_end|> " + ("$B:1 <|im_end|>:1" if is_bert else "<|im_end|> $B <|im_end|>")
    tokenizer.post_processor = _template("<|im_start|> $A <|im_end|>", pair)
    config = {
        **SHAPE,
        "model_type": model_type,
        "architectures": [("Bert" if is_bert else "XLMRoberta") + ("ForSequenceClassification" if labels else "Model")],
        "vocab_size": tokenizer.get_vocab_size(),
        "max_position_embeddings": 1024,
        "type_vocab_size": 2 if is_bert else 1,
        "pad_token_id": 0,
        **_labels(labels),
        **overrides,
    }
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    shapes = {
        "embeddings.word_embeddings.weight": (config["vocab_size"], hidden),
        "embeddings.position_embeddings.weight": (config["max_position_embeddings"], hidden),
        "embeddings.token_type_embeddings.weight": (config["type_vocab_size"], hidden),
        **_affine("embeddings.LayerNorm", hidden),
        **(_affine("pooler.dense", hidden, hidden) if is_bert or not labels else {}),
    }
    for layer in (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"])):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            shapes |= _affine(f"{layer}.attention.{name}", hidden, hidden)
        shapes |= _affine(f"{layer}.intermediate.dense", inner, hidden) | _affine(
            f"{layer}.output.dense", hidden, inner
        )
        shapes |= _affine(f"{layer}.attention.output.LayerNorm", hidden) | _affine(f"{layer}.output.LayerNorm", hidden)
    if labels:
        shapes = {f"{'bert' if is_bert else 'roberta'}.{name}": shape for name, shape in shapes.items()}
        shapes |= _affine("classifier" if is_bert else "classifier.out_proj", labels, hidden)
        shapes |= {} if is_bert else _affine("classifier.dense", hidden, hidden)
    _save(folder, config, shapes, tokenizer, segments=is_bert)
    return folder if labels else _declare(folder, hidden, pooling, dense)


def qwen3(folder, reranker=False, tied=True, labels=0, **overrides):
    """Save a Qwen3 model. A reranker without `labels` is recognised only by "rerank" in its folder's name."""
    tokenizer = byte_tokenizer([b"yes", b"no"])
    if not reranker:
        tokenizer.post_processor = _template("$A <|endoftext|>", "$A $B <|endoftext|>")
    config = {
        **SHAPE,
        **QWEN3,
        "model_type": "qwen3",
        "architectures": ["Qwen3ForSequenceClassification" if labels else "Qwen3ForCausalLM"],
        "vocab_size": tokenizer.get_vocab_size(),
        "max_position_embeddings": 2048,
        "tie_word_embeddings": tied,
        **_labels(labels),
        **overrides,
    }
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    block = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.o_proj": (hidden, queries),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, hidden)),
        **dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (head,)),
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    modules = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    modules |= {
        f"layers.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in block.items()
    }
    shapes = {f"{'model.' if reranker else ''}{name}.weight": shape for name, shape in modules.items()}
    if labels:
        shapes["score.weight"] = (labels, hidden)
    elif reranker and not tied:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    _save(folder, config, shapes, tokenizer, segments=False)
    return folder if reranker else _declare(folder, hidden, {"pooling_mode_lasttoken": True}, dense=False)


VARIANTS = {
    "bert": bert,
    "bert-poolings": lambda folder: bert(folder, pooling=ALL_POOLINGS, hidden_act="gelu_new"),
    "bert-dense": lambda folder: bert(folder, dense=True),
    "bert-reranker": lambda folder: bert(folder, labels=1),
    "bert-reranker-two-labels": lambda folder: bert(folder, labels=2),
    "xlm-roberta": lambda folder: bert(folder, "xlm-roberta", pooling={"pooling_mode_cls_token": True}),
    "xlm-roberta-reranker": lambda folder: bert(folder, "xlm-roberta", labels=1),
    "qwen3": lambda folder: qwen3(folder, tied=False),
    "qwen3-reranker": lambda folder: qwen3(folder, reranker=True),
    "qwen3-reranker-untied": lambda folder: qwen3(folder, reranker=True, tied=False),
    "qwen3-classifier": lambda folder: qwen3(folder, reranker=True, labels=1),
}


def _labels(count):
    return {"id2label": {str(index): f"LABEL_{index}" for index in range(count)}} if count else {}


def _template(single, pair):
    return processors.TemplateProcessing(single, pair, [(token, index) for index, token in enumerate(SPECIAL)])


def _affine(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _weights(shapes):
    weights = {}
    for name, shape in shapes.items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        scaled = noise / shape[1] ** 0.5 if len(shape) == 2 else 0.1 * noise + name.endswith("weight")
        weights[name] = scaled.astype(np.float32)
    return weights


def _save(folder, config, shapes, tokenizer, segments):
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    about = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": SPECIAL[0],
        "model_input_names": ["input_ids", "attention_mask", *["token_type_ids"] * segments],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(about))
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_weights(shapes), folder / "model.safetensors", {"format": "pt"})


def _declare(folder, hidden, pooling, dense):
    names = ["Transformer", "Pooling", *["Dense"] * dense, "Normalize"]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{name}" if i else "", "type": f"sentence_transformers.models.{name}"}
        for i, name in enumerate(names)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": hidden, **pooling}))
    if dense:
        (folder / "2_Dense").mkdir()
        about = {"in_features": hidden, "out_features": 24, "activation_function": "torch.nn.modules.activation.Tanh"}
        (folder / "2_Dense/config.json").write_text(json.dumps(about))
        save_file(_weights(_affine("linear", 24, hidden)), folder / "2_Dense/model.safetensors")
    return folder

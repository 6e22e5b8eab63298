"""Scripted puppets and models with code of their own, beside the self-test's random models."""

import itertools

import mlx.core as mx

from omlx.cli.selftest.models import BASE as BASE
from omlx.cli.selftest.models import CHATML as CHATML
from omlx.cli.selftest.models import END as END
from omlx.cli.selftest.models import FAMILIES as FAMILIES
from omlx.cli.selftest.models import GLYPHS, initial_weights, save
from omlx.cli.selftest.models import RECURRENT as RECURRENT
from omlx.cli.selftest.models import SPECIAL as SPECIAL
from omlx.cli.selftest.models import byte_tokenizer as byte_tokenizer
from omlx.cli.selftest.models import random_model as random_model

# With so few tokens to choose from, a random model often repeats three of them, and then often does not go on alike.
FEW_TOKENS = {len(SPECIAL) + ord(letter): 100.0 for letter in "ab"}


def cut(script):
    """Split text into distinct byte strings, with no regard for characters or markers."""
    pieces, piece = [], b""
    for byte in script.encode():
        piece += bytes([byte])
        if len(piece) >= 3 and piece not in pieces:
            pieces.append(piece)
            piece = b""
    return [*pieces[:-1], b"".join(pieces[-1:]) + piece]


def puppet(folder, script, template=CHATML, markers=()):
    """Answers every prompt with `script`: text, or a list of the distinct byte strings that are its tokens.

    Its layers are all zero, so each token alone decides the next. `markers` become single tokens of the prompt.
    """
    pieces = cut(script) if isinstance(script, str) else script
    tokenizer = byte_tokenizer([piece for piece in pieces if len(piece) > 1], markers)
    ids = [tokenizer.token_to_id("".join(GLYPHS[byte] for byte in piece)) for piece in pieces]
    config = {
        **BASE,
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": 64 * (len(ids) // 64 + 1),
        "vocab_size": tokenizer.get_vocab_size(),
    }
    weights = {name: mx.full(w.shape, float("norm" in name)) for name, w in initial_weights(config).items()}
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, 0] = 1
    head[ids[0], 0] = 8
    for axis, (token, following) in enumerate(itertools.pairwise([*ids, END]), start=1):
        embedding[token, 0], embedding[token, axis], head[following, axis] = 0, 1, 8
    return save(folder, config, weights, tokenizer, template)


def custom_model(folder, code):
    """A dense model whose own code, which needs `trust_remote_code`, derives from mlx-lm's Llama."""
    random_model(folder, model_file="custom.py")
    (folder / "custom.py").write_text(f"from mlx_lm.models import cache, llama\nModelArgs = llama.ModelArgs\n{code}")
    return folder

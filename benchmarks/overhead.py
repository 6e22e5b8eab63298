"""Measure omlx's own cost for each request and each token, at 10,000 and at 100,000 tokens.

python benchmarks/overhead.py

The model has one narrow recurrent layer, so its own work does not grow with the context. Any growth comes from omlx:
HTTP, the chat template, the tokenizer, prefix matching, cache writes and the n-gram search.
"""

import json
import shutil
import statistics
import tempfile
from pathlib import Path

import mlx.core as mx
from harness import Server, ask, folder_of, omlx_server, prose
from mlx.utils import tree_flatten
from mlx_lm.models import mamba

SHAPE = {"model_type": "mamba", "vocab_size": 49152, "hidden_size": 16, "intermediate_size": 16, "state_size": 2}
SHAPE |= {"num_hidden_layers": 1, "conv_kernel": 2, "time_step_rank": 1, "use_bias": False, "use_conv_bias": False}
TOKENS_PER_MESSAGE = 500


def write_model(folder: Path) -> None:
    weights = dict(tree_flatten(mamba.Model(mamba.ModelArgs.from_dict(SHAPE)).parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps({**SHAPE, "max_position_embeddings": 131072}))
    for file in Path(folder_of("smollm")).glob("tokenizer*"):
        shutil.copy(file, folder)


def measure(server: Server, num_tokens: int) -> tuple[float, float]:
    """Return the median milliseconds to the first token of a later turn, and for each token after it."""
    texts, turns = [prose(TOKENS_PER_MESSAGE) for _ in range(num_tokens // TOKENS_PER_MESSAGE + 1)], []
    for number in range(10):
        turns.append(ask(server, texts, 64, ignore_eos=True, temperature=1))
        texts += ["Done.", f"Step {number}?"]
    del turns[0]
    first_token = statistics.median(turn.first_token for turn in turns)
    per_token = statistics.median(1 / turn.decode_rate for turn in turns)
    return 1000 * first_token, 1000 * per_token


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        with omlx_server(folder) as server:
            short, long = measure(server, 10_000), measure(server, 100_000)
    for label, few, many in zip(("next turn's first token", "each token"), short, long, strict=True):
        print(f"{label}: {few:.2f} ms at 10,000 tokens, {many:.2f} ms at 100,000, {many / few:.1f}x")


if __name__ == "__main__":
    main()

"""Compare the memory manager's predicted peak with the peak that MLX measures.

    python benchmarks/memory.py [MODEL ...] [--tokens 4000]

Each model gets a fresh server. It is sent one cold prompt, that prompt's next turn, and four at once. A MODEL may be
a cache family, which selects a small random model. The default is six families. The run passes if no prediction is
under the measured peak, or more than 25% over it.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Server, ask, omlx_server, text_of

from omlx.core.units import MB

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

FAMILIES = ("dense", "window", "chunked", "hybrid", "listed", "recurrent")
MAX_RATIO = 1.25
# Prefill never needs the last layer's output, so each kind of layer must come earlier too.
NUM_LAYERS = 8


def build(folder: Path, family: str) -> str:
    from support import models

    config, shape = models.FAMILIES[family], {"num_hidden_layers": NUM_LAYERS}
    if "layer_types" in config:
        shape["layer_types"] = config["layer_types"] * (NUM_LAYERS // 2)
    if "text_config" in config:
        shape["text_config"] = config["text_config"] | shape
    return str(models.random_model(folder / family, family, **shape))


def stages(server: Server, num_tokens: int) -> Iterator[str]:
    prompt = text_of(server, num_tokens)
    first = ask(server, [prompt], max_tokens=32)
    yield f"at {first.prompt_tokens} tokens"
    ask(server, [prompt, first.text, "Go on."], max_tokens=300)
    yield "after the next turn"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: ask(server, [f"{n}. {prompt[: len(prompt) * n // 16]}"], 64), range(1, 5)))
    yield "after four at once"


def passes(server: Server, stage: str) -> bool:
    memory = server.status()["memory"]
    predicted, measured = memory["predicted_peak"] / MB, memory["measured_peak"] / MB
    passed = 1 <= predicted / measured <= MAX_RATIO
    figures = f"{predicted:.1f} MB predicted, {measured:.1f} MB measured, {predicted / measured:.3f}x"
    print(f"  {'pass' if passed else 'FAIL'} {stage}: {figures}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=FAMILIES)
    parser.add_argument("--tokens", type=int, default=4000)
    args = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for model in args.models:
            print(model, flush=True)
            with omlx_server(build(Path(folder), model) if model in FAMILIES else model) as server:
                results += [passes(server, stage) for stage in stages(server, args.tokens)]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())

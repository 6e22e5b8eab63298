"""Measure how much peak memory --kv-bits saves, and how much it changes the logits.

python benchmarks/kv_bits.py smollm --tokens 4000

The logits are compared on real text, which is this project's licence.
"""

import argparse
import time
from pathlib import Path

from harness import ask, folder_of, omlx_server, text_of

from omlx.core import devices
from omlx.core.config.settings import Settings

NUM_POSITIONS = 1024


def compare_peaks(model: str, num_tokens: int) -> None:
    prompt = ""
    for flags in ((), ("--kv-bits", "8"), ("--kv-bits", "4")):
        with omlx_server(model, *flags) as server:
            prompt = prompt or text_of(server, num_tokens)
            timed = ask(server, [prompt], 64, ignore_eos=True)
            # The reply ends shortly before its KV is moved to the cache.
            while (memory := server.status()["memory"])["live_kv"]:
                time.sleep(0.05)
            peak, kv = memory["measured_peak"] / 2**20, memory["ram_cache"] / 2**20
            name = " ".join(flags) or "unquantised"
            print(f"{name}: peak {peak:.0f} MB, KV {kv:.0f} MB, {timed.decode_rate:.1f} tokens/s")


def compare_logits(folder: Path) -> None:
    devices.prepare()
    import mlx.core as mx
    from mlx_lm.utils import load_model

    from omlx.core.cache.layers import KVLayout
    from omlx.core.devices.device import Device
    from omlx.core.models.adapter import adapt
    from omlx.core.tokenization.tokenizer import load_chat

    model = load_model(folder)[0]
    Device(Settings()).tune(model)
    text = " ".join(Path(__file__).parents[1].joinpath("LICENSE").read_text().split())
    tokens = mx.array([load_chat(folder).encode(text)[:NUM_POSITIONS]])

    def logprobs(bits: int | None) -> mx.array:
        logits = model(tokens, cache=KVLayout(adapt(model), bits).make_layers())[0].astype(mx.float32)
        return logits - mx.logsumexp(logits, axis=-1, keepdims=True)

    exact = logprobs(None)
    for bits in (8, 4):
        rounded = logprobs(bits)
        divergence = (mx.exp(exact) * (exact - rounded)).sum(axis=-1).mean().item()
        agreement = (exact.argmax(axis=-1) == rounded.argmax(axis=-1)).mean().item()
        print(f"--kv-bits {bits}: mean KL divergence {divergence:.5f}, the same top token at {agreement:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--peaks-only", action="store_true", help="skip the logits, as for random weights")
    args = parser.parse_args()
    compare_peaks(args.model, args.tokens)
    if not args.peaks_only:
        compare_logits(Path(folder_of(args.model)))


if __name__ == "__main__":
    main()

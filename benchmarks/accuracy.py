"""Measure how far the engine's logits are from those of the same weights in float32.

python benchmarks/accuracy.py smollm --kv-bits 8

The text is this project's licence. It runs through the device's layers as the engine's steps do: in chunks of prefill,
a token at a time, and a token at a time in each of eight sequences. The last two start after half of the text.
"""

import argparse
from pathlib import Path
from typing import Any

from harness import folder_of

from omlx.core import devices
from omlx.core.config.settings import Settings

BATCH_SIZE = 8


def exact_logits(folder: Path, tokens: Any) -> Any:
    import mlx.core as mx
    from mlx_lm.utils import dequantize_model, load_model

    model = load_model(folder)[0]
    model.set_dtype(mx.float32)
    logits = dequantize_model(model)(tokens[None])[0]
    mx.eval(logits)
    return logits


def engine_logits(folder: Path, tokens: Any, kv_bits: int | None) -> dict[str, Any]:
    """Return the logits of each kind of step. Those of decoding are for the second half of the tokens."""
    import mlx.core as mx
    from mlx_lm.utils import load_model

    from omlx.core.cache import batch
    from omlx.core.cache.kv import KV
    from omlx.core.cache.layers import KVLayout
    from omlx.core.devices.attention import Packing
    from omlx.core.devices.device import Device
    from omlx.core.models.adapter import adapt

    module, device = load_model(folder, lazy=True)[0], Device(Settings())
    device.tune(module)
    mx.eval(module.parameters())
    model = adapt(module)
    batch.probe(model, layout := KVLayout(model, kv_bits, device.traits.reads_packed_kv), device.attention)

    def step(kvs: list[KV], length: int) -> Any:
        packing = Packing([kv.length for kv in kvs], [length] * len(kvs), is_evaluated=True)
        hidden = batch.forward(model, kvs, tokens[mx.array(packing.positions)], packing)
        mx.eval(hidden)
        return hidden

    def prefill(kv: KV, end: int) -> list[Any]:
        chunk = device.traits.prefill_chunk
        return [step([kv], min(chunk, end - start)) for start in range(0, end, chunk)]

    def decode(num_sequences: int) -> Any:
        kvs, num_steps = [KV(layout) for _ in range(num_sequences)], len(tokens) // 2 // num_sequences
        for number, kv in enumerate(kvs):
            prefill(kv, len(tokens) - (num_sequences - number) * num_steps)
        return mx.stack([model.head(step(kvs, 1)) for _ in range(num_steps)], axis=1).flatten(0, 1)

    prefilled = mx.concatenate(list(map(model.head, prefill(KV(layout), len(tokens)))))
    return {"prefill": prefilled, "decoding": decode(1), f"decoding {BATCH_SIZE} at once": decode(BATCH_SIZE)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--kv-bits", type=int, choices=(4, 8))
    args = parser.parse_args()
    devices.prepare()
    import mlx.core as mx
    from mlx import nn

    from omlx.core.tokenization.tokenizer import load_chat

    folder = Path(folder_of(args.model))
    text = " ".join(Path(__file__).parents[1].joinpath("LICENSE").read_text().split())
    tokens = mx.array(load_chat(folder).encode(text)[: args.tokens])
    reference = nn.log_softmax(exact_logits(folder, tokens))
    for name, logits in engine_logits(folder, tokens, args.kv_bits).items():
        exact, found = reference[-len(logits) :], nn.log_softmax(logits.astype(mx.float32))
        divergence = (mx.exp(exact) * (exact - found)).sum(axis=-1).mean().item()
        agreement = (exact.argmax(axis=-1) == found.argmax(axis=-1)).mean().item()
        print(f"{name}: mean KL divergence {divergence:.5f}, the same top token at {agreement:.1%}")


if __name__ == "__main__":
    main()

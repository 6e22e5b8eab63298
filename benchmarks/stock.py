"""Compare omlx, through HTTP, with mlx-lm's bare `generate_step`, on stock MLX, in alternating rounds.

python benchmarks/stock.py smollm --tokens 1419 --output 32 --rounds 1
"""

import argparse
import statistics
import time
from pathlib import Path

import mlx.core as mx
from harness import ask, folder_of, omlx_server, text_of
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model


def time_generate_step(model: object, num_prompt: int, num_output: int) -> tuple[float, float]:
    """Return the seconds to the first token, and the tokens per second after it."""
    prompt, started = mx.random.randint(100, 200, (num_prompt,)), time.perf_counter()
    times = [time.perf_counter() - started for _ in generate_step(prompt, model, max_tokens=num_output)]
    return times[0], (len(times) - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=1419)
    parser.add_argument("--output", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    model, theirs, ours = load_model(Path(folder_of(args.model)))[0], [], []
    with omlx_server(args.model, "--no-speculation") as server:
        # A GPU compiles kernels for each new shape, so it warms up at full length.
        warm_up = args.tokens if mx.default_device() == mx.gpu else 50
        time_generate_step(model, warm_up, args.output if warm_up > 50 else 2)
        ask(server, [text_of(server, warm_up)], args.output)
        for _ in range(args.rounds):
            timed = ask(server, [text_of(server, args.tokens)], args.output)
            ours.append((timed.first_token, timed.decode_rate))
            theirs.append(time_generate_step(model, timed.prompt_tokens, timed.usage["completion_tokens"]))
    print(f"{timed.prompt_tokens} prompt tokens, {timed.usage['completion_tokens']} output, median of {args.rounds}")
    (our_wait, our_rate), (wait, rate) = (map(statistics.median, zip(*each, strict=True)) for each in (ours, theirs))
    print(f"first token: generate_step {wait:.3f} s, omlx {our_wait:.3f} s, {wait / our_wait:.2f}x sooner")
    print(f"decode: generate_step {rate:.1f} tokens/s, omlx {our_rate:.1f}, {our_rate / rate:.2f}x")


if __name__ == "__main__":
    main()

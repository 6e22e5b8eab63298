"""Time whole processes: one token from `omlx run` and from `mlx_lm.generate`, and a long prompt across a restart.

python benchmarks/startup.py smollm --tokens 7000
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import folder_of, prose


def timed(program: str, *args: str) -> tuple[float, str]:
    command, started = [str(Path(sys.executable).with_name(program)), *args], time.perf_counter()
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
    return time.perf_counter() - started, done.stdout


def one_token(model: str, rounds: int) -> None:
    ours = ("omlx", "run", model, "hi", "--max-tokens", "1")
    theirs = ("mlx_lm.generate", "--model", folder_of(model), "--prompt", "hi", "--max-tokens", "1")
    pairs = [(timed(*ours)[0], timed(*theirs)[0]) for _ in range(rounds + 1)][1:]
    our_seconds, seconds = map(statistics.median, zip(*pairs, strict=True))
    print(f"one token: mlx_lm.generate {seconds:.2f} s, omlx run {our_seconds:.3f} s, {seconds / our_seconds:.1f}x")


def restart(model: str, num_tokens: int) -> None:
    prompt, results = prose(num_tokens), []
    for _ in range(2):
        timed("omlx", "stop")
        seconds, output = timed("omlx", "run", model, prompt, "--max-tokens", "1", "--json")
        usage = json.loads(output)["usage"]
        results.append((usage["time_to_first_token"], seconds))
    print(f"{usage['prompt_tokens']} tokens, {usage['prompt_tokens_details']['cached_tokens']} cached after the stop")
    for label, (cold, again) in zip(
        ("first token", "with the engine's start"), zip(*results, strict=True), strict=True
    ):
        print(f"{label}: {cold:.2f} s, then {again:.2f} s, {cold / again:.1f}x sooner")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=7000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["OMLX_HOME"] = home
        try:
            one_token(args.model, args.rounds)
            restart(args.model, args.tokens)
        finally:
            timed("omlx", "stop")


if __name__ == "__main__":
    main()

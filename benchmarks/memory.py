"""The ledger's predicted peak against the peak that MLX measures.

    python benchmarks/memory.py MODEL [MODEL ...] --tokens 32000

Each model gets a fresh server. It is sent one cold prompt, that prompt's next turn, and four at once.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

from harness import Server, ask, omlx_server, text_of


def report(server: Server, label: str) -> None:
    memory = server.status()["memory"]
    predicted, measured = memory["predicted_peak"] / 2**20, memory["measured_peak"] / 2**20
    print(f"  {label}: {predicted:.1f} MB predicted, {measured:.1f} MB measured, {predicted / measured:.3f}x")


def measure(server: Server, num_tokens: int) -> None:
    prompt = text_of(server, num_tokens)
    first = ask(server, [prompt], max_tokens=32)
    report(server, f"at {first.prompt_tokens} tokens")
    ask(server, [prompt, first.text, "Go on."], max_tokens=300)
    report(server, "after the next turn")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: ask(server, [f"{n}. {prompt[: len(prompt) * n // 16]}"], 64), range(1, 5)))
    report(server, "after four at once")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tokens", type=int, default=4000)
    args = parser.parse_args()
    for model in args.models:
        print(model)
        with omlx_server(model) as server:
            measure(server, args.tokens)


if __name__ == "__main__":
    main()

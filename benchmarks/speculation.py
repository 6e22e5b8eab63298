"""Decoding with and without speculation, on a file that is returned with a small edit and on prose.

python benchmarks/speculation.py smollm [--draft-model MODEL]
"""

import argparse
import math
import statistics

from harness import Server, ask, omlx_server

FILE = """import csv
import sys


def read_orders(path):
    with open(path, newline="") as file:
        return [row for row in csv.DictReader(file) if row["status"] != "cancelled"]


def total_by_customer(orders):
    totals = {}
    for order in orders:
        amount = float(order["price"]) * int(order["quantity"])
        totals[order["customer"]] = totals.get(order["customer"], 0) + amount
    return totals


def print_report(totals, limit=10):
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    for rank, (customer, amount) in enumerate(ranked[:limit], start=1):
        print(f"{rank:>3} {customer:<30} {amount:>12.2f}")


if __name__ == "__main__":
    print_report(total_by_customer(read_orders(sys.argv[1])))
"""
TASKS = {
    "edit": f"```python\n{FILE}```\n\nChange `limit=10` to `limit=20` in this code, and return the whole code.",
    "prose": "Explain how bees make honey, and why they do it.",
}


def parting(guessing: Server, plain: Server, task: str) -> str:
    """Where the two replies first differ, and how near a tie that was without speculation."""
    body = {"model": "default", "messages": [{"role": "user", "content": task}], "max_tokens": 256, "temperature": 0}
    body |= {"logprobs": True, "top_logprobs": 5}
    answers = (server.client.post("/v1/chat/completions", body) for server in (guessing, plain))
    replies = (answer["choices"][0]["logprobs"]["content"] for answer in answers)
    for number, (ours, theirs) in enumerate(zip(*replies, strict=False)):
        if ours["token"] != theirs["token"]:
            rival = next((top["logprob"] for top in theirs["top_logprobs"] if top["token"] == ours["token"]), -math.inf)
            return f"the replies part at token {number}, between logits {theirs['logprob'] - rival:.3f} apart"
    return "the same reply"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    with omlx_server(args.model, *flags) as guessing, omlx_server(args.model, "--no-speculation") as plain:
        for name, task in TASKS.items():
            pairs = [(ask(guessing, [task], 256), ask(plain, [task], 256)) for _ in range(args.rounds + 1)][1:]
            ratios = [ours.decode_rate / theirs.decode_rate for ours, theirs in pairs]
            ours, theirs = pairs[-1]
            print(
                f"{name}: {statistics.median(ratios):.3f}x ({min(ratios):.2f} to {max(ratios):.2f}); last round "
                f"{ours.decode_rate:.1f} against {theirs.decode_rate:.1f} tokens/s, {ours.usage['completion_tokens']} "
                f"tokens, acceptance rate {ours.usage['acceptance_rate']}; {parting(guessing, plain, task)}"
            )


if __name__ == "__main__":
    main()

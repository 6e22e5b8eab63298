"""Many agents at once: the KV of a shared prefix, speculation in a batch, and a stream's longest pauses.

python benchmarks/fanout.py smollm [--tokens 4000] [--only sharing speculation pauses] [--other MODEL]
"""

import argparse
import contextlib
import itertools
import sqlite3
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Server, Timed, ask, folder_of, omlx_server, prose, text_of, wait_until_idle
from speculation import TASKS

from omlx.core.units import format_size
from omlx.server.client.http import Client

NUM_AGENTS = 8


def together(server: Server, chats: Sequence[Sequence[str]], max_tokens: int, **fields: object) -> list[Timed]:
    with ThreadPoolExecutor(len(chats)) as pool:
        return list(pool.map(lambda texts: ask(server, texts, max_tokens, **fields), chats))


def joint_rate(replies: Sequence[Timed]) -> float:
    """Return the tokens a second of requests that were sent at once, from the first token to the last."""
    seconds = max(reply.times[-1] for reply in replies) - min(reply.first_token for reply in replies)
    return sum(reply.usage["completion_tokens"] - 1 for reply in replies) / seconds


def sharing(args: argparse.Namespace) -> None:
    with omlx_server(args.model, "--no-speculation", *args.flags) as server, ThreadPoolExecutor(1) as pool:
        for num_agents in (1, NUM_AGENTS):
            opening = text_of(server, args.tokens)
            chats = [[opening, "Noted.", f"Agent {number}: go on."] for number in range(num_agents)]
            running, held, batch = pool.submit(together, server, chats, 128, ignore_eos=True), 0, 0
            while not running.done():
                status = server.status()
                if all(request["phase"] == "decode" for request in status["requests"]):
                    held, batch = max(held, status["memory"]["live_kv"]), max(batch, status["batch"]["running"])
                time.sleep(0.1)
            replies = running.result()
            print(
                f"{num_agents} on a cold prompt of {replies[0].prompt_tokens:,} tokens: {batch} at once, live KV "
                f"{format_size(held)}, the last first token after {max(each.first_token for each in replies):.2f} s, "
                f"{joint_rate(replies):.1f} tokens/s together"
            )


def speculation(args: argparse.Namespace) -> None:
    batches = {
        "three edits": [[TASKS["edit"].replace("limit=20", f"limit={limit}")] for limit in (20, 30, 40)],
        "three stories": [[f"Write a long story about a {thing}."] for thing in ("river", "garden", "bridge")],
    }
    with omlx_server(args.model, *args.flags) as drafting, omlx_server(args.model, "--no-speculation") as plain:
        for name, chats in batches.items():
            # Sampling keeps a small model from repeating itself, which would make the stories a copying task.
            # An edit ends with its code, before any remarks on it.
            fields = {"temperature": 1, "ignore_eos": True} if "stories" in name else {"stop": "\n```\n"}
            rounds = [
                [rate(each, chats, seed=n, **fields) for each in (drafting, plain)] for n in range(args.rounds + 1)
            ]
            ratios = [ours / theirs for ours, theirs in rounds[1:]]
            print(
                f"{name}: {statistics.median(ratios):.3f}x ({min(ratios):.2f} to {max(ratios):.2f}); last round "
                f"{rounds[-1][0]:.1f} against {rounds[-1][1]:.1f} tokens/s"
            )


def rate(server: Server, chats: Sequence[Sequence[str]], **fields: object) -> float:
    replies = together(server, chats, 256, **fields)
    wait_until_idle(server)
    return joint_rate(replies)


def pauses(args: argparse.Namespace) -> None:
    with omlx_server(args.model, "--no-speculation", *args.flags) as server:
        stream, stored = [text_of(server, args.tokens)], text_of(server, args.tokens)
        ask(server, [stored], 1)
        server.stop()
        server.start()
        # A model may be named by its path only on the server's Unix socket.
        home = Path(server.env["OMLX_HOME"])
        other, owner = {"model": folder_of(args.other)}, Client(next(home.rglob("*.sock")))

        def locked_index() -> None:
            (path,) = home.rglob("index.sqlite")
            with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db, ThreadPoolExecutor(1) as pool:
                db.execute("BEGIN EXCLUSIVE")
                pool.submit(ask, server, [prose(20)], 4)
                time.sleep(3)
                db.execute("COMMIT")

        events: dict[str, Callable[[], object]] = {
            "nothing": lambda: time.sleep(3),
            "short requests": lambda: [ask(server, [prose(20)], 16) for _ in range(8)],
            "a cold prompt": lambda: ask(server, [text_of(server, args.tokens)], 1),
            "a restore from disk": lambda: ask(server, [stored], 1),
            "agents on that prompt": lambda: together(server, [[stored, "Noted.", prose(20)] for _ in range(4)], 8),
            "the first grammar": lambda: ask(server, [prose(20)], 8, response_format={"type": "json_object"}),
            "a locked index": locked_index,
            "a load": lambda: owner.post("/omlx/load", other),
            "that model's first answer": lambda: owner.post(
                "/v1/completions", other | {"prompt": prose(300), "max_tokens": 8}
            ),
            "an unload": lambda: owner.post("/omlx/unload", other),
        }
        for name, event in events.items():
            print(f"longest pause beside {name}: {1000 * longest_pause(server, stream, event):.0f} ms", flush=True)


def longest_pause(server: Server, texts: Sequence[str], event: Callable[[], object]) -> float:
    """Return the longest gap between the tokens of a reply that streams for as long as the event takes."""
    started, ended = threading.Event(), threading.Event()
    times: list[float] = []

    def is_enough() -> bool:
        times.append(time.perf_counter())
        if len(times) > 8:
            started.set()
        return ended.is_set()

    with ThreadPoolExecutor(1) as pool:
        # With log-probabilities every token is sent, even one that is only part of a character.
        reply = pool.submit(ask, server, texts, 20_000, is_enough, ignore_eos=True, logprobs=True)
        started.wait()
        try:
            event()
            time.sleep(0.5)
        finally:
            ended.set()
        reply.result()
    return max(later - earlier for earlier, later in itertools.pairwise(times[8:]))


def main() -> None:
    parts = {part.__name__: part for part in (sharing, speculation, pauses)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--other", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="the model to load meanwhile")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args, flags = parser.parse_known_args()
    args.flags = flags
    for name in args.only:
        parts[name](args)


if __name__ == "__main__":
    main()

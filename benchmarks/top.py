"""Measure how much an attached `omlx top` slows decoding.

    python benchmarks/top.py [MODEL] [--rounds 20] [--seconds 5] [--size 200x50]

One server decodes the same reply with the dashboard running and with it suspended, in alternating order. The dashboard
is the real command on a pseudo-terminal; what a terminal emulator spends on painting it is not counted.
"""

import argparse
import contextlib
import os
import pty
import signal
import statistics
import subprocess
import sys
import tempfile
import termios
import threading
import time
from pathlib import Path

import psutil

from omlx.core.engine.history import NUM_RECENT
from omlx.core.errors import OmlxError
from omlx.server.client import address
from omlx.server.client.http import Client

OMLX = str(Path(sys.executable).with_name("omlx"))


@contextlib.contextmanager
def running(*args, **options):
    with subprocess.Popen([OMLX, *args], **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGCONT)
            process.terminate()


@contextlib.contextmanager
def engine(model):
    with running("serve", model, "--port", "0", "--log-level", "warning", "--no-speculation") as server:
        client = Client(address.socket_path())
        while server.poll() is None:
            with contextlib.suppress(OmlxError):
                if client.get("/omlx/status")["models"]:
                    break
            time.sleep(0.2)
        else:
            sys.exit("The server did not start.")
        yield client


@contextlib.contextmanager
def dashboard(columns, rows):
    """Run `omlx top` on a pseudo-terminal, and yield its process once it has drawn the engine's figures."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (rows, columns))
    drawn = threading.Event()

    def drain():
        with contextlib.suppress(OSError):
            while output := os.read(ours, 1 << 16):
                if b"Requests" in output:
                    drawn.set()

    threading.Thread(target=drain, daemon=True).start()
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": str(columns), "LINES": str(rows)}
    with running("top", stdin=theirs, stdout=theirs, stderr=theirs, env=environment, start_new_session=True) as top:
        if not drawn.wait(60):
            sys.exit("The dashboard drew nothing.")
        yield psutil.Process(top.pid)


def decode(client, num_tokens):
    """Return the tokens per second that a streaming client sees, over at least `num_tokens` tokens."""
    messages = [{"role": "user", "content": "Write a very long story about a lighthouse."}]
    count, seconds = 0, 0.0
    while count < num_tokens:
        body = {"model": "default", "messages": messages, "temperature": 0, "max_tokens": num_tokens + 1 - count}
        chunks = client.stream("/v1/chat/completions", {**body, "stream_options": {"include_usage": True}})
        arrivals = [(time.perf_counter(), chunk) for chunk in chunks]
        first = next(at for at, chunk in arrivals if chunk["choices"] and chunk["choices"][0]["delta"].get("content"))
        count += arrivals[-1][1]["usage"]["completion_tokens"] - 1
        seconds += arrivals[-1][0] - first
    return count / seconds


def compare(client, top, num_rounds, num_tokens):
    """Return the speeds with and without the dashboard, and its share of a core while it runs."""
    speeds, shares = {True: [], False: []}, []
    for number in range(num_rounds):
        for attached in (True, False) if number % 2 else (False, True):
            top.resume() if attached else top.suspend()
            # Resuming makes the dashboard repaint the whole screen, which should not be measured.
            time.sleep(1)
            started, cpu_before = time.perf_counter(), sum(top.cpu_times()[:2])
            speeds[attached].append(decode(client, num_tokens))
            if attached:
                shares.append((sum(top.cpu_times()[:2]) - cpu_before) / (time.perf_counter() - started))
    return speeds[True], speeds[False], statistics.mean(shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=20, help="pairs of measurements, at least 2")
    parser.add_argument("--seconds", type=float, default=5, help="length of each measurement")
    parser.add_argument("--size", default="200x50", help="of the terminal")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="omlx-", dir="/tmp") as home:
        os.environ["OMLX_HOME"] = home
        with engine(args.model) as client:
            # A full history makes the snapshot and the table as large as they get.
            for _ in range(NUM_RECENT):
                decode(client, 1)
            num_tokens = max(2, round(args.seconds * decode(client, 32)))
            with dashboard(*map(int, args.size.split("x"))) as top:
                attached, alone, cpu = compare(client, top, max(2, args.rounds), num_tokens)
    slowdowns = [1 - with_top / without for with_top, without in zip(attached, alone, strict=True)]
    error = statistics.stdev(slowdowns) / len(slowdowns) ** 0.5
    print(f"{args.model}, {args.size}, {len(slowdowns)} pairs of {num_tokens} tokens")
    print(f"without omlx top  {statistics.mean(alone):.2f} tokens/s")
    print(f"with omlx top     {statistics.mean(attached):.2f} tokens/s")
    print(f"slowdown          {statistics.mean(slowdowns):.1%} (standard error {error:.1%})")
    print(f"omlx top used     {cpu:.1%} of a core")


if __name__ == "__main__":
    main()

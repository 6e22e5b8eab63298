import contextlib
import csv
import json
import platform
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from omlx.cli.benchmark.plan import COUNTS, BenchmarkPlan, Measurement
from omlx.cli.benchmark.report import build_result
from omlx.cli.benchmark.timer import Timer, Timing, decode_rate
from support.models import puppet
from support.server import serving

QUICK = ("--runs", 2, "--max-tokens", 12, "--context", 300, "--batch", 2)


@contextlib.contextmanager
def plain_server(seen, usage=None, lifetime=1000):
    """Run a minimal server that lists no models, refuses `ignore_eos` and long prompts, and never sends [DONE]."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if len(seen) >= lifetime:
                return None
            if "ignore_eos" in body or len(str(body)) > 5000:
                return self.send_error(400)
            seen.append((self.server.server_port, body, self.headers["Authorization"]))
            self.send_response(200)
            self.end_headers()
            for delta in ({"role": "assistant", "content": ""}, *[{"content": "a\u2028"}] * 3):
                chunk = json.dumps({"choices": [{"delta": delta}], "usage": usage}, ensure_ascii=False)
                self.wfile.write(f": ping\r\n\r\ndata: {chunk}\r\n\r\n".encode())
            return None

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_the_temporary_server_is_measured(cli, config, home, tmp_path):
    # Left to itself, this model would end each reply after three tokens.
    puppet(tmp_path / "models/brief", "Yes, sir.")
    config.write_text(f'model_dir = "{tmp_path}/models"\napi_key = "hunter2"\npaged_ssd_cache_dir = "{home}/kv"\n')
    config.write_text(config.read_text() + '[models.brief]\nalias = "b"\ncontext_limit = 1000\n')
    done = cli("bench", "b", *QUICK, "--batch", "none", "--context", "300,2k", "--kv-bits", 8, "--json")
    result = json.loads(done.stdout)
    rows = {row["test"]: row for row in result["rows"]}
    assert list(rows) == ["cold", "next turn", "warm", "restart"]
    assert all(len(row["runs"]) == 2 for row in rows.values())
    for run in rows["cold"]["runs"]:
        assert abs(run["prompt_tokens"] - 300) <= 3 and run["cached_tokens"] < 30 and run["output_tokens"] == 12
    assert all(run["cached_tokens"] > 290 for test in ("next turn", "warm", "restart") for run in rows[test]["runs"])
    assert rows["cold"]["peak_memory"] > 0 and rows["cold"]["decode_tokens_per_second"]["median"] > 0
    assert result["notes"] == ["2,048 tokens: skipped on omlx, whose window of 1,000 is too short."]
    [server] = result["servers"]
    assert (server["speculation"], server["kv_bits"], server["sampling"]["ignore_eos"]) == (False, 8, True)
    assert server["device"] and "hunter2" not in done.output
    assert list(home.iterdir()) == [config]


def test_servers_are_compared(cli, tiny, stand_in, monkeypatch):
    stand_in("notifyutil", "echo com.apple.system.thermalpressurelevel 1")
    mac = SimpleNamespace(**vars(platform) | {"system": lambda: "Darwin"})
    with serving(tiny()) as served, plain_server([]) as plain:
        monkeypatch.setattr("omlx.cli.benchmark.report.platform", mac)
        done = cli("bench", "--url", f"{served.url}/v1#dense", "--url", f"{plain}#m", *QUICK)
    lines = [line for line in done.stdout.splitlines() if line.startswith("300 cold")]
    assert re.search(r"\d m?s\b", lines[0]) and "x " not in lines[0] and lines[1].count("x ") == 2
    assert re.search(r"(?m)^batch of 2 @ \S+ +[\d.,]+ +█", done.stdout)
    assert "█" in lines[2] + lines[3] and "moderate, then moderate" in done.stdout and "restart" not in done.stdout
    assert f"{plain} reports no usage" in done.stderr and f"{plain} reports no cached tokens" in done.stderr


def test_speculation_is_recorded_and_marked(cli, tmp_path):
    model = puppet(tmp_path / "repeater", "Yes, sir.")
    with serving(model, draft_model=shutil.copytree(model, tmp_path / "twin")) as served:
        quick = ("bench", "--url", f"{served.url}#repeater", *QUICK, "--runs", 1, "--batch", "none")
        cold = next(csv.DictReader(cli(*quick, "--csv").stdout.splitlines()))
        shown = cli(*quick).stdout
    assert [cold[name] for name in ("speculation", "draft_model", "speculated")] == ["True", "twin", "True"]
    assert cold["output_tokens"] == "12" and int(cold["accepted_tokens"]) > 0
    assert "speculation from the prompt and twin" in shown and "300 cold *" in shown


def test_rounds_are_interleaved_with_new_prompts_and_no_stored_key(cli, monkeypatch):
    monkeypatch.setenv("OMLX_API_KEY", "hunter2")
    seen = []
    with plain_server(seen) as a, plain_server(seen) as b:
        done = cli("bench", "m", "--url", a, "--url", b, *QUICK, "--batch", "none", "--context", "300,4k")
    cold = [(f"127.0.0.1:{port}", body["messages"][0]["content"]) for port, body, _ in seen if body["max_tokens"] == 12]
    assert [server for server, _ in cold] == [a, b, b, a]
    assert len({prompt.splitlines()[0] for _, prompt in cold}) == 4
    assert {key for *_, key in seen} == {None}
    assert f"4,096 tokens: skipped on {a}" in done.stderr


def test_csv_holds_no_formula_and_a_false_cold_run_is_pointed_out(cli):
    with plain_server([], {"prompt_tokens": 300, "prompt_tokens_details": {"cached_tokens": 200}}) as url:
        done = cli("bench", " =cmd();=1", "--url", url, *QUICK, "--csv")
    rows = list(csv.DictReader(done.stdout.splitlines()))
    assert (rows[0]["model"], rows[0]["test"], rows[0]["cached_tokens"]) == ("'=cmd(),=1", "cold", "200")
    assert "not cold" in done.stderr


def test_the_timer_counts_only_chunks_with_text():
    with plain_server([]) as url:
        timing = Timer(url, "m").time([{"role": "user", "content": "Hi"}], 5)
    assert (timing.text, timing.output_tokens, timing.prompt_tokens) == ("a\u2028" * 3, 3, None)


def test_rates_are_computed_from_arrival_times():
    one, other = Timing(1, (3, 4, 5), "", 110, 10, 5), Timing(1, (4, 8), "", None, None, 6)
    assert (one.time_to_first_token, one.prefill_tokens_per_second, decode_rate([one])) == (2, 50, 2)
    assert decode_rate([one, other]) == 2
    assert decode_rate([Timing(1, (3,), "", 1, 0, 9)]) is None


@pytest.mark.parametrize("words", ["--context 8x", "--batch 0", "--json --csv", "--url 127.0.0.1:0 --no-cache"])
def test_bad_usage(cli, words):
    assert "Error: " in cli("bench", *words.split(), code=2).stderr


def test_results_are_reported_after_a_server_dies(cli):
    with plain_server([], lifetime=6) as url:
        done = cli("bench", "m", "--url", url, *QUICK, code=1)
    assert "300 warm" in done.stdout and "some tests are missing" in done.stderr


def test_a_speedup_is_the_median_of_the_rounds_ratios():
    def row(server, *seconds):
        blank = dict.fromkeys((*COUNTS, "prefill_tokens_per_second"))
        runs = [{**blank, "time_to_first_token": wait, "decode_tokens_per_second": 1 / wait} for wait in seconds]
        return (server, "cold", 1), Measurement(server, "cold", 1, runs)

    targets = [SimpleNamespace(name="a"), SimpleNamespace(name="b")]
    plan = BenchmarkPlan(targets, [1], [], 3, 1, dict([row("a", 2, 8, 4), row("b", 1, 4, 16)]))
    second = build_result(plan, [], None)["rows"][1]
    assert second["time_to_first_token"] == {"median": 4, "min": 1, "max": 16, "speedup": 2}
    assert second["decode_tokens_per_second"]["speedup"] == 2


def test_an_unreachable_server_is_reported(cli):
    with plain_server([]) as url:
        assert "omlx bench MODEL" in cli("bench", "--url", url, code=1).stderr
    assert "does not answer" in cli("bench", "m", "--url", url, code=1).stderr

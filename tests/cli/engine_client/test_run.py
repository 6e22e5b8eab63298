import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from omlx.core import fs, paths
from omlx.core.errors import OmlxError
from omlx.server.client import address, daemon
from support.engine import chat_of, conversation, words
from support.models import puppet
from support.server import OMLX, eventually, has_ended, omlx
from support.templates import QWEN_MARKERS, QWEN_XML


def ask(*args, **options):
    done = omlx("run", *args, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def engine():
    found = daemon.running()
    return found and found[1]


def requests():
    return daemon.running()[0].get("/omlx/status")["requests"]


def test_a_real_model_answers_and_keeps_to_a_schema(tmp_path, real_hub):
    done = omlx("run", "smollm", "What is the capital of France?", "--temperature", 0, "--max-tokens", 16, "-v")
    assert "Paris" in done.stdout
    assert "prompt: 37 tokens, 0 cached, 37 computed at" in done.stderr
    city = {"type": "string", "maxLength": 12}
    schema = {"type": "object", "properties": {"city": city, "big": {"type": "boolean"}}, "required": ["city", "big"]}
    (tmp_path / "schema.json").write_text(json.dumps({**schema, "additionalProperties": False}))
    for seed in range(2):
        answer = ask("smollm", "Name a city.", "--schema", tmp_path / "schema.json", "--seed", seed)
        assert [type(value) for value in json.loads(answer["text"]).values()] == [str, bool]


def test_one_engine_serves_many_commands(tiny, tmp_path):
    options = (tiny(), "--max-tokens", 8, "--temperature", 1.5)
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda seed: ask(*options, "--seed", seed, "hi"), (1, 1, 2, 3)))
    assert answers[0]["text"] == answers[1]["text"] != answers[2]["text"]
    eventually(lambda: len(daemon.running()[0].get("/omlx/status")["recent"]) == 4)
    assert address.socket_path().stat().st_mode & 0o077 == address.socket_path().parent.stat().st_mode & 0o077 == 0

    (tmp_path / "notes.txt").write_text("from a file\n")
    whole = ask(*options, "-s", "Be brief.", "piped\n\nfrom a file\n\nthe question")
    parts = ask(*options, "-s", "Be brief.", "-f", "notes.txt", "the", "question", stdin=b"piped\n", cwd=tmp_path)
    num_tokens = len(
        chat_of(tiny()).prompt(conversation("piped\n\nfrom a file\n\nthe question", system="Be brief.")).tokens
    )
    assert whole["usage"]["prompt_tokens"] == parts["usage"]["prompt_tokens"] == cached(parts) + 1 == num_tokens

    relative = omlx("run", f"./{tiny().name}", "hi", *options[1:], "--seed", 1, cwd=tiny().parent)
    assert (relative.stdout, relative.stderr) == (answers[0]["text"] + "\n", "")

    endless = [OMLX, "run", tiny(), "go on"]
    for leave, code in [(lambda run: run.send_signal(signal.SIGINT), 130), (lambda run: run.stdout.close(), 0)]:
        with subprocess.Popen(endless, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
            run.stdout.read(1)
            leave(run)
            assert (run.wait(), run.stderr.read().strip()) == (code, b"")
        eventually(lambda: not requests())


def test_a_prompt_outlives_a_stop_and_a_kill(tiny):
    options = (tiny("hybrid"), "--max-tokens", 4, "--temperature", 0)
    first, pid = ask(*options, words(1500)), engine()["pid"]
    assert cached(first) == 0
    assert json.loads(omlx("stop", "--json").stdout) == {"stopped": True}
    assert not engine()
    second = ask(*options, words(1500))
    assert (second["text"], engine()["pid"] != pid) == (first["text"], True)
    assert cached(second) > 1500

    third = ask(*options, words(1500, 1))
    eventually(lambda: daemon.running()[0].get("/omlx/status")["cache"]["write_backlog"] == 0)
    os.kill(engine()["pid"], signal.SIGKILL)
    fourth = ask(*options, words(1500, 1), "--local")
    assert fourth["text"] == third["text"]
    assert cached(fourth) > 1500
    assert not engine()


def test_an_engine_that_dies_in_mid_answer_is_reported_on_a_line_of_its_own(tiny):
    command = [OMLX, "run", tiny(), "hi", "--temperature", "0"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        assert run.stdout.read(10)
        os.kill(engine()["pid"], signal.SIGKILL)
        assert b"\nError: The engine stopped" in run.stdout.read()
    assert run.returncode == 1


def test_an_engine_with_other_settings_is_replaced_and_an_idle_one_exits(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("OMLX_HOME", str(tmp_path / ("long" * 30)))
    ask(tiny(), "hi", "--max-tokens", 1)
    pid = engine()["pid"]
    done = omlx("run", tiny(), "hi", "--max-tokens", 1, "--no-cache", "--keepalive", "1s")
    assert "--no-cache" in done.stderr
    assert done.returncode == 0 and (engine() or {}).get("pid") != pid
    eventually(lambda: not engine())


def test_commands_with_differing_settings_each_get_their_turn(tiny):
    def run(number):
        return omlx("run", tiny(), "hi", "--max-tokens", 1, "--max-concurrent-requests", number)

    with ThreadPoolExecutor() as pool:
        done = list(pool.map(run, (1, 2, 3)))
    assert [(each.returncode, each.stderr.count("Restarting") <= 1) for each in done] == [(0, True)] * 3


def test_a_busy_engine_that_is_to_be_replaced_can_still_be_seen_and_stopped(tiny):
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([OMLX, "run", tiny(), "go on"], **quiet) as endless:
        eventually(lambda: engine() and requests())
        with subprocess.Popen([OMLX, "run", tiny(), "hi", "--no-cache"], **quiet) as waiting:
            eventually(lambda: engine()["retiring"])
            assert len(requests()) == 1
            with subprocess.Popen([OMLX, "stop"], **quiet) as stop:
                eventually(lambda: not engine())
                waiting.kill()
                endless.kill()
                assert stop.wait() == 0


def test_a_failed_start_does_not_quote_an_earlier_engines_log(monkeypatch):
    fs.make_private(paths.log_file().parent)
    paths.log_file().write_text("An earlier engine's line\n")
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(OmlxError, match="did not start: it gave no reason"):
        daemon.connect({}, print)


def test_serve_takes_over_is_never_replaced_and_drains_on_sigterm(tiny):
    ask(tiny(), words(100), "--max-tokens", 1)
    earlier = psutil.Process(engine()["pid"])
    with subprocess.Popen([OMLX, "serve", tiny(), "--port", "0"], stderr=subprocess.DEVNULL) as server:
        eventually(lambda: (engine() or {}).get("pid") == server.pid)
        eventually(lambda: has_ended(earlier))
        assert cached(ask(tiny(), words(100), "--max-tokens", 1)) > 100
        refused = omlx("run", tiny(), "hi", "--no-cache")
        assert (refused.returncode, "--no-cache" in refused.stderr, "--local" in refused.stderr) == (1, True, True)
        server.send_signal(signal.SIGSTOP)
        try:
            suspended = omlx("run", tiny(), "hi")
        finally:
            server.send_signal(signal.SIGCONT)
        assert (suspended.returncode, f"kill -CONT {server.pid}" in suspended.stderr) == (1, True)
        taken = omlx("serve", "--port", engine()["url"].rpartition(":")[2])
        assert (taken.returncode, "--port" in taken.stderr) == (1, True)
        with ThreadPoolExecutor() as pool:
            long = pool.submit(ask, tiny(), "go on", "--max-tokens", 600)
            eventually(requests)
            server.terminate()
            assert long.result()["usage"]["completion_tokens"] == 600
        assert server.wait() == 0


def test_reasoning_goes_to_stderr_and_escape_codes_never_reach_a_terminal(tmp_path):
    model = puppet(tmp_path / "model", "Let me see.\n</think>\n\nRed \x1b[31m!", QWEN_XML, QWEN_MARKERS)
    done = omlx("run", model, "hi", "--think")
    assert (done.stdout, done.stderr.strip()) == ("Red \x1b[31m!\n", "Let me see.")
    assert ask(model, "hi", "--no-think")["reasoning"] == ""
    ours, theirs = pty.openpty()
    subprocess.run([OMLX, "run", model, "hi", "--think"], stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL)
    assert os.read(ours, 1000) == b"Red \\x1b[31m!\r\n"


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (["run", "smollm"], 2, "nothing to answer"),
        (["run", "./nowhere", "hi"], 1, "no model in"),
        (["run", "smollm", "hi", "--temperature", "9"], 2, "--temperature"),
        (["run", "smollm", "hi", "--hot-cache-max-size", "lots"], 2, "like 500MB"),
        (["run", "Why is the sky blue?"], 2, "Name a model before the prompt"),
        (["chat", "smollm"], 2, "Did you mean 'run'"),
        (["rnu"], 2, "Did you mean 'run'"),
    ],
)
def test_mistakes_get_a_sentence_and_no_traceback(args, code, words):
    done = omlx(*args)
    assert (done.returncode, done.stdout) == (code, "")
    assert words in done.stderr
    assert "Traceback" not in done.stderr


def test_debug_adds_the_traceback():
    assert "Traceback" in omlx("run", "./nowhere", "hi", "--debug").stderr


def test_a_draft_model_that_is_refused_is_reported_and_not_shown_as_in_use(tiny, tmp_path):
    other = puppet(tmp_path / "other", "Its tokenizer has more words.")
    done = omlx("run", tiny(), "hi", "--max-tokens", 1, "-v", "--draft-model", other)
    assert "does not draft for dense" in done.stderr and "output: 1 token\n" in done.stderr
    assert json.loads(omlx("ps", "--json").stdout)["decoding"]["draft_model"] is None

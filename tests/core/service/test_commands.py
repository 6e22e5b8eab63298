"""load, unload, show, embed and rerank, against a real `omlx serve`."""

import json
import subprocess

import pytest
from click.testing import CliRunner

from omlx.cli.main import main
from omlx.server.client import daemon
from omlx.server.client.http import Client
from support.server import OMLX


def omlx(*args, stdin=None, status=0):
    done = CliRunner().invoke(main, list(map(str, args)), input=stdin)
    assert done.exit_code == status, done.output
    return done


def report(*args, stdin=None):
    return json.loads(omlx(*args, "--json", stdin=stdin).stdout)


@pytest.fixture
def client(models_folder, home):
    """A server for each test, since they load and unload its models."""
    home.mkdir()
    tables = "[models.thinker]\nalias = 'sage'\n[models.ranker]\npin = true"
    (home / "config.toml").write_text(f"model_dir = ['{models_folder}']\nmemory_guard_gb = 0.03\n{tables}")
    with subprocess.Popen([OMLX, "serve", "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        url = next(line for line in process.stderr if "Serving at" in line).split()[-1]
        yield Client(url)
        process.terminate()


def test_load_pin_and_unload(client):
    def pins():
        return {model["name"]: model["pinned"] for model in client.get("/omlx/status")["models"]}

    assert pins() == {"ranker": True}
    assert report("load", "sage", "--pin")["was_loaded"] is False
    assert report("run", "sage", "Hi", "--max-tokens", 1)["model"] == "thinker"
    assert pins() == {"ranker": True, "thinker": True}
    assert "Name one, or pass --all" in omlx("unload", status=2).stderr
    assert "No model named 'ant'" in omlx("unload", "ant", status=1).stderr
    assert [reply["model"] for reply in report("unload", "sage")] == ["thinker"]
    omlx("load", "embedder")
    omlx("unload", "--all")
    assert pins() == {}
    omlx("load", "ranker")
    assert pins() == {"ranker": True}


def test_show_gives_the_window_that_the_server_advertises(client):
    for name, longest in (("ant", 32768), ("embedder", 1025)):
        assert (
            1 < report("show", name)["context_window"] == client.get(f"/v1/models/{name}")["context_length"] < longest
        )


def test_show_and_unload_start_no_engine(models_folder):
    text = omlx("show", models_folder / "ant", "--memory-guard-gb", 0.001).stdout
    # Keys and values, in 2 layers of 2 heads of 32 floats.
    assert "1.0 KB per token" in text and "llama" in text and "does not fit" in text
    assert report("unload", "--all") == []
    assert daemon.running() is None


def test_embed_and_rerank_read_arguments_files_and_pipes(client, tmp_path):
    (tmp_path / "notes").write_bytes("sky\r\n\r\nblue\r\n".encode("utf-16"))
    sky, blue = map(json.loads, omlx("embed", "embedder", "sky", "blue").stdout.splitlines())
    lines = report("embed", "embedder", "-f", tmp_path / "notes", "--lines")
    assert [(each["line"], each["embedding"]) for each in lines] == [(1, sky), (3, blue)]
    piped = report("embed", "embedder", stdin="sky\n" * 256 + "blue\n")
    assert (len(piped), piped[-1]["text"], piped[-1]["embedding"]) == (257, "blue", pytest.approx(blue, abs=1e-5))
    assert "pass --truncate" in omlx("embed", "embedder", "x" * 2000, status=1).stderr
    assert "is a chat model" in omlx("embed", "ant", "sky", status=1).stderr

    ranked = report("rerank", "ranker", "Why?", "sky", "blue", "bread")
    scores = [each["score"] for each in ranked]
    assert scores == sorted(scores, reverse=True) and len(set(scores)) == 3
    best = omlx("rerank", "ranker", "Why?", "-n", 1, stdin="sky\nblue\nbread\n").stdout
    assert best == f"{scores[0]:.6f}\t{ranked[0]['text']}\n"

"""The requests that commands send to a running engine."""

import time
from types import SimpleNamespace

import pytest

from omlx.cli.engine_client import EngineClient
from omlx.core.config.settings import Settings
from support.encoders import bert
from support.server import eventually, omlx


def test_the_status_is_polled_only_while_the_stream_is_silent(monkeypatch):
    monkeypatch.setattr("omlx.cli.engine_client._POLL_SECONDS", 0.5)
    polls = []

    def get(route):
        polls.append(route)
        return {"requests": [], "batch": {"waits_for_memory": False}}

    def stream(route, body):
        for _ in range(120):
            yield {"id": "reply"}
            time.sleep(0.01)
        assert not polls
        eventually(lambda: polls)

    client = EngineClient(Settings(), SimpleNamespace(get=get, stream=stream))
    assert len(list(client.stream("/v1/chat/completions", {}))) == 120


@pytest.mark.parametrize(
    ("command", "labels", "subject"), [(["embed"], 0, "Input"), (["rerank", "Why?"], 1, "Document")]
)
def test_a_text_that_is_too_long_is_named_by_its_index_among_all(tmp_path, command, labels, subject):
    bert(tmp_path / "encoder", labels=labels)
    done = omlx(command[0], tmp_path / "encoder", *command[1:], "--local", stdin=b"sky\n" * 259 + b"x" * 2000)
    assert done.returncode == 1 and f"{subject} 259 " in done.stderr and "pass --truncate" in done.stderr


def test_a_model_of_another_kind_is_refused_before_an_engine_starts(tmp_path, home):
    bert(tmp_path / "encoder")
    for command in (["run", tmp_path / "encoder", "hi"], ["launch", "pi", "--print", "-m", tmp_path / "encoder"]):
        assert "is an embedding model, and this needs a chat one" in omlx(*command).stderr
    assert not (home / "logs").exists()

import threading

import openai
import pytest

from omlx.core.errors import OmlxError
from omlx.server.client import Client
from support.models import SPECIAL, custom_model
from support.server import eventually, serving

# SystemExit passes every handler of a request's failure, as the thread's death would.
FATAL = f"""
class Model(llama.Model):
    def __call__(self, inputs, cache):
        if (inputs == {len(SPECIAL) + ord("~")}).any().item():
            raise SystemExit
        return super().__call__(inputs, cache)
"""


def ask(served, text):
    messages = [{"role": "user", "content": text}]
    return served.openai.chat.completions.create(model="default", messages=messages, max_tokens=1)


def test_a_dead_engine_answers_everyone_and_is_unhealthy(tmp_path):
    with serving(custom_model(tmp_path / "fatal", FATAL), trust_remote_code=True) as served:
        assert Client(served.url).get("/health") == {"status": "ok"}
        for text in ("~", "harmless"):
            with pytest.raises(openai.InternalServerError, match="The engine stopped") as failure:
                ask(served, text)
            assert failure.value.status_code == 503
        with pytest.raises(OmlxError, match="503"):
            Client(served.url).get("/health")


def test_a_stuck_engine_is_unhealthy_until_it_moves(monkeypatch):
    monkeypatch.setattr("omlx.core.engine.engine.STUCK_SECONDS", 0.5)
    with serving() as served:
        engine, released = served.server.service.engine, threading.Event()
        engine.call(lambda loop: released.wait())
        eventually(lambda: engine.problem)
        with pytest.raises(OmlxError, match="503"):
            Client(served.url).get("/health")
        released.set()
        eventually(lambda: not engine.problem)


def test_a_models_own_code_needs_trust(tmp_path):
    folder = custom_model(tmp_path / "own", f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(OmlxError, match="--trust-remote-code"), serving(folder):
        pass
    assert not (tmp_path / "ran").exists()

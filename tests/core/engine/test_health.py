import threading

import pytest

from omlx.core.errors import OmlxError
from omlx.server.client.http import Client
from support.models import custom_model
from support.server import eventually, serving


def test_a_stuck_engine_is_unhealthy_until_it_moves(monkeypatch):
    monkeypatch.setattr("omlx.core.engine.engine.STUCK_SECONDS", 0.5)
    with serving() as served:
        engine, released = served.server.service.engine, threading.Event()
        engine._call(lambda core: released.wait())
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

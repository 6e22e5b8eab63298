import functools
import os
import signal

import pytest

from omlx.core import devices
from omlx.core.models import discovery

# Before any test module imports MLX.
devices.prepare()
# On recent Macs, MLX would multiply float32 with ten bits of mantissa, which is outside the tests' tolerances.
os.environ["MLX_ENABLE_TF32"] = "0"
# A shell starts a background job with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

REAL_HUB_CACHE = discovery.hub_cache()


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    """Keep every test and fixture away from the user's own settings, cache, engine and models."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("OMLX_", "XDG_")) or name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
                patch.delenv(name)
        patch.setenv("OMLX_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("HOME", str(tmp_path_factory.mktemp("user")))
        patch.setenv("OLLAMA_MODELS", "~/.ollama/models")
        yield
        assert not discovery.scan([]), "A test left a model where later tests find it. Give it the `real_hub` fixture."


@pytest.fixture
def real_hub(monkeypatch):
    """For a test of a published model, which is then downloaded once on a machine."""
    monkeypatch.setenv("HF_HUB_CACHE", str(REAL_HUB_CACHE))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("OMLX_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a random model of a cache family, built once. All of them share a parent."""
    from support.models import random_model

    parent = tmp_path_factory.mktemp("tiny")
    return functools.cache(lambda family="dense": random_model(parent / family, family))


@pytest.fixture
def rigs():
    """Makes step loops, and closes them afterwards."""
    from support.engine import Rig

    made = []

    def make(*args, **kwargs):
        made.append(Rig(*args, **kwargs))
        return made[-1]

    yield make
    for rig in made:
        rig.core.close()

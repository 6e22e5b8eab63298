import shutil
import time
from types import SimpleNamespace

import pytest

from support.hub import MockHub
from support.models import random_model


@pytest.fixture
def user(tmp_path, monkeypatch):
    """A home folder with no models in it."""
    for name in ("HF_HUB_OFFLINE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "user"


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("original") / "tiny")


@pytest.fixture
def copy_model(original):
    """Copy a tiny chat model to a folder."""
    return lambda folder: shutil.copytree(original, folder)


@pytest.fixture
def hub(user, original, monkeypatch):
    """A mock hub that serves acme/tiny and receives all the test's downloads."""
    hub = MockHub()
    hub.publish("acme/tiny", original)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_TOKEN", "")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(user / "token"))
    for module in ("file_download", "utils._http"):
        monkeypatch.setattr(f"huggingface_hub.{module}.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 10_000)
    yield hub
    hub.close()

import pytest

from omlx.core.engine.devices import blas, host

# Before any test module imports MLX.
if host.device_kind() == "cpu":
    blas.load()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Keep every test out of the user's own settings, cache and engine."""
    monkeypatch.setenv("OMLX_HOME", str(tmp_path / "home"))
    return tmp_path / "home"

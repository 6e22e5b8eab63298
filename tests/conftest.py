import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Keep every test out of the user's own settings, cache and engine."""
    monkeypatch.setenv("OMLX_HOME", str(tmp_path / "home"))
    return tmp_path / "home"

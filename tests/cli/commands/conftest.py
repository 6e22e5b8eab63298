import os
import shlex

import pytest
from click.testing import CliRunner

from omlx.cli.main import main


@pytest.fixture
def cli():
    """A function that runs a command in this process, and checks its exit code."""

    def run(*args, code=0, **options):
        result = CliRunner().invoke(main, list(map(str, args)), prog_name="omlx", **options)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def config(home):
    home.mkdir()
    return home / "config.toml"


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """A function that puts a fake program first on PATH, and returns a function that lists the program's calls."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def make(name, script=""):
        calls = folder / f"{name}.calls"
        calls.write_text("")
        (folder / name).write_text(f'#!/bin/sh\necho "$*" >> {shlex.quote(str(calls))}\n{script}\n')
        (folder / name).chmod(0o755)
        return lambda: calls.read_text().splitlines()

    return make

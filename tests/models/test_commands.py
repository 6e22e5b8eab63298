import json
import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner

from omlx.cli.main import main
from omlx.core.models import places

pytestmark = pytest.mark.usefixtures("user")


def omlx(*args):
    return CliRunner().invoke(main, list(map(str, args)))


def test_pull_ls_rm(hub):
    assert "no models" in omlx("ls").stderr and json.loads(omlx("ls", "--json").stdout) == []
    pulled = json.loads(omlx("pull", "acme/tiny", "--hf-endpoint", hub.url, "--json").stdout)
    assert json.loads(omlx("ls", "--json").stdout) == [pulled]
    assert omlx("ls").stdout.splitlines()[1].split()[:3] == ["acme/tiny", "chat", "llama"]
    assert "already on disk" in omlx("pull", "acme/tiny").stderr and hub.weight_bytes_sent == pulled["weight_bytes"]
    [deleted] = json.loads(omlx("rm", "acme/tiny", "--yes", "--json").stdout)
    assert deleted["bytes"] > pulled["weight_bytes"] and not places.repo_folder("acme/tiny").exists()


def test_pull_explains_a_name_that_it_cannot_use(hub):
    result = omlx("pull", "tiny")
    assert result.exit_code == 1 and "publisher/model" in result.stderr and not hub.requests


def test_ls_gives_reasons_and_keeps_names_harmless(put, tmp_path):
    (put(tmp_path / "models/\x1b[31mred") / "model.safetensors").write_bytes(b"")
    result = omlx("ls", "--model-dir", "models", "--model-dir", "mistyped")
    assert "\\x1b[31mred" in result.stdout and "Incomplete" in result.stdout and "mistyped" in result.stderr


@pytest.mark.parametrize("args", [["tiny", "-y"], ["ACME/TINY", "-y"], ["acme", "-y"], ["acme/tiny", "x", "-y"], []])
def test_rm_needs_exact_names_and_consent(put, tmp_path, args):
    folder = put(tmp_path / "models/acme/tiny")
    assert omlx("rm", *(args or ["acme/tiny"]), "--model-dir", "models").exit_code == (1 if args else 2)
    assert (folder / "model.safetensors").exists()


@pytest.mark.parametrize(("answer", "deletes"), [(b"\n", False), (b"y\n", True)])
def test_rm_asks_on_a_terminal(put, tmp_path, answer, deletes):
    folder, (keyboard, terminal) = put(tmp_path / "models/tiny"), pty.openpty()
    os.write(keyboard, answer)
    command = [sys.executable, "-c", "from omlx.cli.main import main; main()", "rm", "tiny", "--model-dir", "models"]
    result = subprocess.run(command, stdin=terminal, capture_output=True, text=True)
    os.close(keyboard), os.close(terminal)
    assert str(folder) in result.stderr and folder.exists() != deletes and result.returncode == (not deletes)


@pytest.mark.parametrize("theirs", [".omlx/models", ".lmstudio/models"])
def test_rm_leaves_other_programs_folders_alone(put, user, tmp_path, theirs):
    folder = put(user / theirs / "acme/tiny")
    (tmp_path / "link").symlink_to(user / theirs)
    for options in ([], ["--model-dir", user / theirs], ["--model-dir", "link"]):
        assert "belongs to" in omlx("rm", "acme/tiny", "--yes", *options).stderr
    assert (folder / "model.safetensors").exists()


def test_rm_deletes_a_link_but_not_its_target_nor_a_model_dir_itself(put, tmp_path):
    folder = put(tmp_path / "tiny")
    (tmp_path / "models").mkdir()
    (tmp_path / "models/link").symlink_to(folder)
    assert omlx("rm", "link", "--yes", "--model-dir", "models").exit_code == 0
    assert "by hand" in omlx("rm", "tiny", "--yes", "--model-dir", folder).stderr
    assert (folder / "model.safetensors").exists() and not any((tmp_path / "models").iterdir())

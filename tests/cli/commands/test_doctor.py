import json
import platform
import socket
from pathlib import Path

import pytest

from omlx.cli import setup_checks
from omlx.core.config.settings import Settings
from support.server import OMLX


@pytest.fixture(autouse=True)
def quiet_machine(stand_in, monkeypatch):
    monkeypatch.setenv("OMLX_PORT", "0")
    stand_in("nvidia-smi", "exit 9")


def test_a_working_set_up_has_no_fault_and_is_not_changed(cli, home):
    lines = [line.split() for line in cli("doctor").stdout.splitlines()]
    assert {line[1] for line in lines if line[0] != "Fix:"} == {check.__name__ for check in setup_checks.CHECKS}
    assert not home.exists()


def test_everything_broken_at_once(cli, config, tmp_path, monkeypatch, stand_in):
    for file in ("file", "half/model.safetensors", "shadow/mlx/__init__.py", "shadow/mlx/core.py"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("import os; os._exit(134)" if file.endswith("core.py") else "")
    config.write_text(
        f'prot = 1\npaged_ssd_cache_dir = "{tmp_path}/file/c"\nmodel_dir = ["{tmp_path}/half", "/absent"]'
    )
    stand_in("omlx", "exec /Applications/oMLX.app/Contents/MacOS/omlx-cli")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "shadow"))
    monkeypatch.setenv("OMLX_MEMORY_GAURD", "safe")
    monkeypatch.setenv("OMLX_MEMORY_GUARD_GB", "99999")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("OMLX_PORT", str(taken.getsockname()[1]))
        findings = json.loads(cli("doctor", "--json", code=1).stdout)["findings"]
    for level, words in [
        ("fault", "Did you mean 'port'"),
        ("fault", "MLX does not work"),
        ("fault", "Cannot write the cache"),
        ("warning", "OMLX_MEMORY_GAURD"),
        ("warning", "/absent"),
        ("warning", "half cannot be used"),
        ("warning", "in use"),
        ("warning", "the oMLX app's `omlx`, and runs in place of"),
    ]:
        assert [found["level"] for found in findings if words in found["message"]] == [level], words
    assert all(found["fix"] for found in findings if found["level"] != "ok")


def test_a_check_that_fails_hides_no_other(cli, monkeypatch):
    def unlucky(settings):
        raise OSError("no luck")

    monkeypatch.setattr(setup_checks, "CHECKS", (unlucky, setup_checks.path))
    monkeypatch.setenv("PATH", str(Path(OMLX).parent))
    findings = json.loads(cli("doctor", "--json", code=1).stdout)["findings"]
    assert [(found["check"], found["level"]) for found in findings] == [("unlucky", "fault"), ("path", "ok")]


@pytest.mark.parametrize(
    ("system", "program", "packages", "level", "fix"),
    [
        ("Darwin", ("sysctl", "echo 1"), [], "fault", "arm64"),
        ("Linux", ("nvidia-smi", "echo GPU 0: H100"), ["mlx_cpu"], "warning", "mlx[cuda13]==1.2"),
        ("Linux", ("nvidia-smi", "echo GPU 0: H100"), ["mlx_cpu", "mlx_cuda_12"], "fault", "mlx-cuda-12==1.2"),
        ("Linux", ("nvidia-smi", "true"), ["mlx_cuda_13", "nvidia_cuda_runtime"], "fault", "nvidia-cuda-crt==1.*"),
    ],
)
def test_the_wrong_build(stand_in, tmp_path, monkeypatch, system, program, packages, level, fix):
    stand_in(*program)
    for name in ("mlx", *packages):
        (tmp_path / f"{name}-1.2.dist-info").mkdir()
        (tmp_path / f"{name}-1.2.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.2\n")
    with monkeypatch.context() as patch:
        patch.setattr(platform, "system", lambda: system)
        patch.setattr("sys.path", [str(tmp_path)])
        found = next(setup_checks.device(Settings()))
    assert found.level == level and fix in found.fix

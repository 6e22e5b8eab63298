"""`omlx service`, with fake launchctl and systemctl programs."""

import importlib
import json
import os
import platform
import plistlib
import re
import shutil
import socket
import subprocess

import pytest

from omlx.server.client import daemon
from support.server import eventually

AWKWARD = "^a b\"c'\\d $HOME ${X} 100%h ; é"
LAUNCHCTL = """
case "$1 $2" in
  bootstrap*) touch "$0.loaded" ;;
  bootout*) rm "$0.loaded" ;;
  print*.serve) test -e "$0.loaded" && printf '\\tstate = running\\n\\tpid = 77\\n' ;;
esac
"""


@pytest.fixture(autouse=True)
def calls(stand_in, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.chdir(tmp_path)
    systemctl = stand_in("systemctl", '[ "$2" != show ] || echo 0')
    return {"Linux": systemctl, "Darwin": stand_in("launchctl", LAUNCHCTL)}


@pytest.fixture
def linux(monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    return tmp_path / ".config/systemd/user/omlx.service"


def test_launchd_runs_a_server_that_stops_cleanly(cli, calls, tiny, home, tmp_path, monkeypatch):
    # huggingface_hub picks its certificate store by platform on import, so it is imported before the patch.
    importlib.import_module("huggingface_hub.hf_api")
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setenv("OMLX_MODEL_DIR", "models")
    cli("service", "install", os.path.relpath(tiny()), "--port", 0, "--api-key", "hunter2", "--volatile", AWKWARD)
    file, domain = tmp_path / "Library/LaunchAgents/omlx-cli.serve.plist", f"gui/{os.getuid()}"
    job = plistlib.loads(file.read_bytes())
    assert calls["Darwin"]()[-2:] == [f"enable {domain}/omlx-cli.serve", f"bootstrap {domain} {file}"]
    assert job["ProgramArguments"][-4:] == ["--port=0", f"--volatile={AWKWARD}", "--", str(tiny())]
    carried = {"OMLX_HOME": str(home), "OMLX_API_KEY": "hunter2", "OMLX_MODEL_DIR": str(tmp_path / "models")}
    assert carried.items() <= job["EnvironmentVariables"].items()
    assert "hunter2" not in str(job["ProgramArguments"]) and file.stat().st_mode & 0o777 == 0o600
    assert json.loads(cli("service", "status", "--json").stdout)["pid"] == 77

    with (home / "logs/omlx.log").open("ab") as log:
        server = subprocess.Popen(job["ProgramArguments"], env=job["EnvironmentVariables"], cwd="/", stderr=log)
    try:
        assert eventually(daemon.running)[1]["pid"] == server.pid
        cli("stop")
        # Exit code 0 keeps both service managers from restarting the server.
        assert (server.wait(), job["KeepAlive"]) == (0, {"SuccessfulExit": False})
    finally:
        server.kill()
    assert cli("logs").stdout.count("Loaded") == 1

    cli("service", "uninstall")
    assert not file.exists() and not (tmp_path / "bin/launchctl.loaded").exists()


def test_systemd(cli, calls, linux):
    cli("service", "install", "--port", 0, "--no-cache", "--api-key", "hunter2")
    assert calls["Linux"]()[-3:] == [
        "--user daemon-reload",
        "--user enable omlx.service",
        "--user restart omlx.service",
    ]
    lines = linux.read_text().splitlines()
    assert [line for line in lines if "hunter2" in line] == ['Environment="OMLX_API_KEY=hunter2"']
    assert "Restart=on-failure" in lines and linux.stat().st_mode & 0o777 == 0o600
    assert "stopped" in cli("service", "status").stdout
    cli("service", "uninstall")
    assert "--user disable --now omlx.service" in calls["Linux"]() and not linux.exists()
    assert "Not installed" in cli("service", "status").stdout


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_reads_the_unit_as_it_was_meant(cli, linux, monkeypatch):
    monkeypatch.setenv("OMLX_TOOL_PARSER", AWKWARD)
    cli("service", "install", "--port", 0, "--volatile", AWKWARD)
    verify = ["systemd-analyze", "verify", "--man=no", linux]
    done = subprocess.run(verify, capture_output=True, text=True, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"})
    assert done.returncode == 0
    assert f"Environment: OMLX_TOOL_PARSER={AWKWARD}\n" in done.stdout
    command = re.sub(r'\\([\\"$])', r"\1", re.search("Command Line: (.*)", done.stdout)[1])
    assert command.endswith(f'serve --as-service --port=0 "--volatile={AWKWARD}"')


def test_a_service_that_cannot_start_is_not_installed(cli, linux, stand_in):
    assert "needs a key" in cli("service", "install", "--host", "0.0.0.0", code=1).stderr
    assert "no model" in cli("service", "install", "./absent", "--port", 0, code=1).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in cli("service", "install", "--port", taken.getsockname()[1], code=1).stderr
    stand_in("systemctl", "echo 'Failed to connect to bus' >&2; exit 1")
    assert "connect to bus" in cli("service", "install", "--port", 0, code=1).stderr
    assert not linux.exists()

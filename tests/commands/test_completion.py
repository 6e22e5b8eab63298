import os
import shutil
import subprocess
from pathlib import Path

import pytest
from click.shell_completion import split_arg_string

from support.server import OMLX

SCRIPTS = Path(__file__).parents[2] / "completions"
FILES = {"bash": "omlx.bash", "zsh": "_omlx", "fish": "omlx.fish"}


@pytest.fixture(autouse=True)
def models(config, tmp_path, monkeypatch):
    for name in ("acme/zebra-4bit", "zed $(date)"):
        (tmp_path / "models" / name).mkdir(parents=True)
        (tmp_path / "models" / name / "model.safetensors").touch()
    config.write_text(f'model_dir = "{tmp_path}/models"\n[models.zebra]\nalias = "zoo:7b"\n')
    monkeypatch.setenv("PATH", f"{Path(OMLX).parent}{os.pathsep}{os.environ['PATH']}")


def ask(line, **variables):
    words = split_arg_string(line)
    protocol = {"_OMLX_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(len(words) - 1)}
    return subprocess.run([OMLX], env=os.environ | protocol | variables, capture_output=True, text=True, check=True)


@pytest.mark.parametrize("shell", FILES)
def test_the_scripts_are_current(cli, shell):
    written = (SCRIPTS / FILES[shell]).read_text()
    assert written == cli("completion", shell).stdout, f"Run: omlx completion {shell} > completions/{FILES[shell]}"


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("omlx doc", ["plain,doctor"]),
        ("omlx serve --memory-guard a", ["plain,aggressive"]),
        ("omlx serve --model-dir x", ["dir,x"]),
        ("omlx run qwen -f x", ["file,x"]),
        ("omlx pull smol", ["plain,smollm"]),
        ("omlx rm acme", ["plain,acme/zebra-4bit"]),
        ("omlx cache prune --model z", ["plain,zoo:7b", "plain,zed $(date)", "plain,zebra-4bit"]),
        ("omlx run qwen z", [""]),
        ("omlx run ./", ["dir,./"]),
        ("omlx config get keepa", ["plain,keepalive"]),
        ("omlx config set log_level d", ["plain,debug"]),
    ],
)
def test_what_is_offered(line, offered):
    assert ask(line).stdout.splitlines() == offered


def test_models_are_completed_without_mlx_and_despite_a_mistake(config):
    config.write_text(f"prot = 1\n{config.read_text()}")
    done = ask("omlx run acme", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert done.stdout == "plain,acme/zebra-4bit\n"
    assert "click" in imported and "mlx" not in imported


@pytest.mark.parametrize(
    ("line", "word", "reply"),
    [
        ("omlx run zed", "zed", r"zed\ \$\(date\)"),
        ("omlx run zoo:", "", "7b"),
        ("omlx serve --log-level=d", "d", "debug"),
    ],
)
def test_bash_without_what_came_after_3_2(line, word, reply):
    script = 'enable -n compopt mapfile; . "$0"; COMP_LINE=$1 COMP_POINT=${#1}; _omlx_completion omlx "$2"'
    command = ["bash", "-c", script + '; echo "${COMPREPLY[@]}"', SCRIPTS / "omlx.bash", line, word]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == f"{reply}\n"


@pytest.mark.skipif(not shutil.which("fish"), reason="fish is not installed")
def test_fish(tmp_path):
    command = ["fish", "--no-config", "-c", "source $argv[1]; complete -C 'omlx run acme'", SCRIPTS / "omlx.fish"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HOME": str(tmp_path)})
    assert done.stdout == "acme/zebra-4bit\n"

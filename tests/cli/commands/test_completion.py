import os
import shutil
import subprocess
from pathlib import Path

import click
import pytest
from click.shell_completion import split_arg_string

from omlx.cli.main import COMMANDS, main
from support.server import OMLX

SCRIPTS = Path(__file__).parents[3] / "completions"
FILES = {"bash": "omlx.bash", "zsh": "_omlx", "fish": "omlx.fish"}

# zsh completes only in its line editor, so this types at one, and notes what is added as a match.
ZSH_TAB = r"""
zmodload zsh/zpty
export SCRIPT=$0 SETUP='autoload compinit; compinit -u; source $SCRIPT; unsetopt autolist; bindkey -e; PS1=ready
compadd() { local -a found; builtin compadd -O found "$@"; print -l -- $found >> ~/offers; builtin compadd "$@" }'
: > ~/offers
zpty shell zsh -fi
zpty -w shell 'eval $SETUP'
zpty -r shell output '*ready*'
zpty -w shell "$1"$'\t\C-uexit'
zpty -r shell > /dev/null
grep . ~/offers
"""
BASH_TAB = '. "$0"; COMP_LINE=$1 COMP_POINT=${#1}; $(complete -p omlx | grep -o "_[a-z_]*") omlx "${1##* }"'
# Arguments that, given a script and a line, print what Tab offers.
TAB = {
    "bash": ("-c", BASH_TAB + '; printf "%s\\n" "${COMPREPLY[@]}"'),
    "zsh": ("-fc", ZSH_TAB),
    "fish": ("--no-config", "-c", "source $argv[1]; complete -C $argv[2]"),
}


@pytest.fixture(autouse=True)
def models(config, tmp_path, monkeypatch):
    for name in ("acme/zebra-4bit", "zed $(date)"):
        (tmp_path / "models" / name).mkdir(parents=True)
        (tmp_path / "models" / name / "model.safetensors").touch()
    config.write_text(f'model_dir = "{tmp_path}/models"\n[models.zebra]\nalias = "zoo:7b"\n')
    monkeypatch.setenv("PATH", f"{Path(OMLX).parent}{os.pathsep}{os.environ['PATH']}")


def completion_variables(line):
    return {"_OMLX_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(len(split_arg_string(line)) - 1)}


@pytest.fixture
def restored_types():
    """Completing changes the types of the commands' parameters, and other tests run the same commands."""
    commands = [main.get_command(click.Context(main), name) for name in COMMANDS]
    commands += [each for command in commands for each in getattr(command, "commands", {}).values()]
    types = [(parameter, parameter.type) for command in commands for parameter in command.params]
    yield
    for parameter, kind in types:
        parameter.type = kind


@pytest.mark.parametrize("shell", FILES)
def test_each_shell_offers_todays_commands_flags_and_models(cli, shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    assert cli("completion", shell).stdout == (SCRIPTS / FILES[shell]).read_text()

    def offered(line):
        command = [shell, *TAB[shell], SCRIPTS / FILES[shell], line]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"HOME": str(tmp_path), "TERM": "xterm"}
        )
        return {offer.split("\t")[0] for offer in done.stdout.splitlines()}

    flags = [name for each in main.get_command(click.Context(main), "run").params for name in each.opts]
    assert offered("omlx ") == set(COMMANDS)
    assert offered("omlx run --") >= {name for name in flags if name.startswith("--")}
    assert offered("omlx run acme") == {"acme/zebra-4bit"}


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
        ("omlx config set --model m temper", ["plain,temperature"]),
        ("omlx chats rm 20", ["plain,2026-a"]),
    ],
)
def test_completions(cli, home, restored_types, line, offered):
    (home / "chats").mkdir()
    (home / "chats/2026-a.json").touch()
    assert cli(env=completion_variables(line)).stdout.splitlines() == offered


def test_models_are_completed_without_mlx_and_despite_a_mistake(config):
    config.write_text(f"prot = 1\n{config.read_text()}")
    environment = os.environ | completion_variables("omlx run acme") | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([OMLX], env=environment, capture_output=True, text=True, check=True)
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
def test_the_bash_script_needs_no_builtin_newer_than_3_2(line, word, reply):
    script = 'enable -n compopt mapfile; . "$0"; COMP_LINE=$1 COMP_POINT=${#1}; _omlx_completion omlx "$2"'
    command = ["bash", "-c", script + '; echo "${COMPREPLY[@]}"', SCRIPTS / "omlx.bash", line, word]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == f"{reply}\n"

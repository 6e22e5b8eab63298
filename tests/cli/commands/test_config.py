import json
import shlex
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from omlx.core.config import model_settings, settings
from omlx.core.config.config_file import editing


def test_each_value_comes_with_its_source_and_a_key_is_masked(cli, config, monkeypatch):
    config.write_text('port = 1\nhost = "::1"\napi-key = "hunter2"\n[models."a/b"]\ntop_k = 5\n')
    monkeypatch.setenv("OMLX_PORT", "2")
    listed = json.loads(cli("config", "--json").stdout)
    assert listed["settings"]["port"] == {"value": 2, "source": "OMLX_PORT"}
    assert listed["settings"]["host"] == {"value": "::1", "source": "config.toml"}
    assert listed["settings"]["keepalive"] == {"value": "5m", "source": "default"}
    assert ["a/b", "top_k", "5"] in map(str.split, cli("config").stdout.splitlines())
    for command in ((), ("--json",), ("get", "api_key"), ("get", "api_key", "--json")):
        output = cli("config", *command).output
        assert "****" in output and "hunter2" not in output


def test_set_values_are_read_back(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for words in ("port 9000", "--no-cache on", "keepalive -1", "model-dir a b", 'volatile ^"\\d', "OMLX_HOST ::1"):
        cli("config", "set", *words.split())
    cli("config", "set", "api_key", input="hunter2\n")
    monkeypatch.chdir("/")
    assert settings.resolve(settings.raw_settings({})) == settings.Settings(
        port=9000,
        no_cache=True,
        keepalive=float("inf"),
        model_dir=(tmp_path / "a", tmp_path / "b"),
        volatile=('^"\\d',),
        host="::1",
        api_key="hunter2",
    )
    cli("config", "unset", "port")
    assert cli("config", "get", "port").stdout == "8000\n"


def test_a_models_settings(cli):
    for words in (("temperature", "0.5"), ("alias", "a", "7"), ("template_options", "{ enable_thinking = false }")):
        cli("config", "set", "--model", "org/m-1.5", *words)
    assert "both" in cli("config", "set", "--model", "other", "alias", "a", code=1).stderr
    assert cli("config", "get", "--model", "org/m-1.5", "temperature").stdout == "0.5\n"
    cli("config", "unset", "--model", "org/m-1.5", "temperature")
    expected = model_settings.ModelSettings(alias=("a", "7"), template_options={"enable_thinking": False})
    assert model_settings.read().by_name == {"org/m-1.5": expected}


def test_a_model_is_named_as_for_any_other_command(cli, tiny, monkeypatch):
    folder = tiny()
    monkeypatch.chdir(folder.parent)
    cli("alias", "coder", str(folder))
    for name, key in ((f"./{folder.name}", "top_k"), (folder.name, "context_limit"), ("coder", "top_p")):
        assert cli("config", "set", "--model", name, key, "1" if key == "top_p" else "64").stderr == ""
        assert cli("config", "get", "--model", name, key).stdout
    cli("config", "unset", "--model", "coder", "top_k")
    assert "no model yet" in cli("config", "set", "--model", "misspelt", "top_k", "1").stderr
    monkeypatch.chdir("/")
    in_force = json.loads(cli("show", str(folder), "--json").stdout)["settings"]
    assert in_force == {"alias": ["coder"], "context_limit": 64, "top_p": 1}


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("set port 70000", 1, "whole number"),
        ("set port 1 2", 2, "one value"),
        ("set prot 1", 1, "Did you mean 'port'"),
        ("get memory_gaurd", 1, "Did you mean 'memory_guard'"),
        ("unset prot", 1, "Did you mean 'port'"),
        ("set temperature 1", 1, "Add --model"),
        ("set --model m port 1", 1, "Leave out --model"),
        ("set --model m seed 1", 1, "The settings are alias, temperature"),
        ("set model_dir ~models", 1, "~/models"),
        ("set --model m temperature 9", 1, "from 0 to 2"),
    ],
)
def test_a_mistake_is_refused_and_nothing_is_written(cli, config, words, code, said):
    config.write_text("port = 1\n")
    assert said in cli("config", *words.split(), code=code).stderr
    assert config.read_text() == "port = 1\n"


@pytest.mark.parametrize(
    ("mistake", "repair"),
    [
        ("prot = 1", "unset prot"),
        ('port = "many"', "set port 1"),
        ("host = localhost", "set host localhost"),
        ("port = 1\nport = 2", "unset port"),
        ("models = 3", "unset models"),
        ('model_dir = "~models"', "unset model_dir"),
        ('mcp_config = "a\\u0000"', "unset mcp_config"),
        ("[models.m]\ntemprature = 1", "unset --model m temprature"),
        ('[models."./m"]\npin = true', "unset --model ./m pin"),
    ],
)
def test_a_faulty_file_is_shown_and_repaired(cli, config, mistake, repair):
    config.write_text(f'log_level = "debug"\n{mistake}\n')
    shown = cli("config", code=1)
    assert "memory_guard" in shown.stdout and str(config) in shown.stderr
    assert cli("config", "path").stdout == f"{config}\n"
    cli("config", "get", "port")
    cli("config", *repair.split())
    assert json.loads(cli("config", "--json").stdout)["settings"]["log_level"]["value"] == "debug"


@pytest.mark.parametrize("content", [b"version = 2\n", b"[broken\n", b"\x89PNG\r\n\x1a\n\0\0"])
def test_a_file_that_cannot_be_understood_is_left_alone(cli, config, content):
    config.write_bytes(content)
    assert str(config) in cli("config", "set", "port", "1", code=1).stderr
    assert config.read_bytes() == content


def test_an_edit_keeps_comments_and_a_link_and_is_private(cli, config, tmp_path):
    real = tmp_path / "dotfiles.toml"
    real.write_text("\ufeff# Mine\nlog-level = 'info'  # why\n\n# Fast\n[models.m]\npin = true\n")
    config.symlink_to(real)
    cli("config", "set", "log_level", "debug")
    cli("config", "set", "port", "1")
    assert config.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    expected = "version = 1\n# Mine\nlog-level = 'debug'  # why\nport = 1\n\n# Fast\n[models.m]\npin = true\n"
    assert real.read_text() == expected


def test_edits_at_once_lose_nothing(config):
    def add(number):
        with editing() as document:
            document[f"key{number}"] = number

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(16)))
    assert len(tomllib.loads(config.read_text())) == 17
    assert list(config.parent.iterdir()) == [config]


def test_a_relative_table_is_repaired_by_the_commands_that_its_error_names(cli, config):
    config.write_text('[models."./my model"]\nalias = "old"\ntop-k = 5\n')
    for _ in range(2):
        cli(*shlex.split(cli("alias", code=1).stderr.split("`")[1])[1:])
    assert json.loads(cli("alias", "--json").stdout) == {}


def test_a_model_with_no_setting_left_leaves_the_file(cli, config):
    config.write_text("version = 1\n[models.kept]\ntop_k = 5\n")
    cli("config", "set", "--model", "absent", "temperature", "0.6")
    cli("config", "unset", "--model", "absent", "temperature")
    assert tomllib.loads(config.read_text())["models"] == {"kept": {"top_k": 5}}

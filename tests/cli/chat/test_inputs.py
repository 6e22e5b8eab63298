import gzip
import json

import pytest
from click.testing import CliRunner

from omlx.cli.chat import conversations
from omlx.cli.main import main
from omlx.core.config import settings
from omlx.core.errors import OmlxError
from omlx.core.parsing.json_schema import unwrap_schema
from omlx.core.text import decode
from omlx.server.mcp.config import read_config
from support.engine import words
from support.server import omlx

TEXT = "Menu de Noël\nLe garçon a mangé une crème brûlée à côté de la fenêtre.\n"
POLISH = "Zażółć gęślą jaźń, proszę pana."
SCHEMA = {"type": "object", "properties": {"n": {"const": 12345}}, "required": ["n"], "additionalProperties": False}


def question():
    return conversations.last().messages[0]["content"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "latin-1", "mac_roman"])
def test_text_reads_the_same_however_it_was_saved(encoding, line_end):
    assert decode(TEXT.replace("\n", line_end).encode(encoding), "a") == TEXT


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        ("“Größe” – 5 €".encode("cp1252"), "“Größe” – 5 €"),
        ("青い空".encode("utf-16"), "青い空"),
        ("青い空".encode()[:-1], "青い\ufffd"),
        (TEXT.encode() * 2 + b"\0", TEXT * 2 + " "),
        (b"\x1b[32mok\x1b[0m", "\x1b[32mok\x1b[0m"),
        (b"~{ab~} +AGE-", "~{ab~} +AGE-"),
        pytest.param(b"x" * 300_000 + "é".encode(), "x" * 300_000 + "é", id="late"),
        (b"", ""),
    ],
)
def test_odd_text_is_still_text(raw, text):
    assert decode(raw, "a") == text


@pytest.mark.parametrize(
    "raw",
    [gzip.compress(words(3000).encode(), mtime=0), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"%PDF-1.7\n", bytes(64)],
    ids=len,
)
def test_a_binary_file_is_refused(raw):
    with pytest.raises(OmlxError, match="a is not text"):
        decode(raw, "a")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Почему небо голубое?", "cp1251"),
        ("空はなぜ青いのですか。簡単に説明してください。", "cp932"),
        (POLISH, "cp1250"),
    ],
)
def test_a_legacy_encoding_is_read_and_the_guess_is_named(text, encoding):
    told = []
    assert [decode(text.encode(each), "a", notify=told.append) for each in (encoding, "utf-8")] == [text, text]
    assert len(told) == 1
    assert "--encoding" in told[0]


def test_stdin_a_file_and_an_argument_reach_the_model_in_order(models, tmp_path):
    (tmp_path / "a.txt").write_bytes(POLISH.encode("cp1250") + b"\r\n")
    omlx("run", models / "greeter", "-f", tmp_path / "a.txt", "caf\udce9", stdin="Été\r\n".encode("utf-16"))
    assert question() == f"Été\n\n{POLISH}\n\ncafé"


def test_several_files_are_named_and_a_given_encoding_outranks_the_guess(models, tmp_path):
    for name, text in (("a.md", "Größe\n"), ("b.md", "Bäume")):
        (tmp_path / name).write_bytes(text.encode("cp850"))
    done = omlx("run", models / "greeter", "-f", "a.md", "-f", "b.md", "--encoding", "IBM850", "Why?", cwd=tmp_path)
    assert question() == '<file name="a.md">\nGröße\n</file>\n\n<file name="b.md">\nBäume\n</file>\n\nWhy?'
    assert not done.stderr
    assert "'base64' is not an encoding" in CliRunner().invoke(main, ["run", "m", "--encoding", "base64"]).stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1250"])
def test_config_files_are_read_in_any_encoding_and_rewritten_as_utf_8(home, tmp_path, encoding):
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_bytes(f'volatile = ["{POLISH}"]\r\n'.encode(encoding))
    assert settings.read_config() == {"volatile": [POLISH]}
    assert CliRunner().invoke(main, ["config", "set", "port", "1"]).exit_code == 0
    assert POLISH in (home / "config.toml").read_text(encoding="utf-8")
    config = json.dumps({"mcpServers": {"a": {"command": POLISH}}}, ensure_ascii=False)
    (tmp_path / "mcp.json").write_bytes(config.encode(encoding))
    assert read_config(tmp_path / "mcp.json")["a"].command == POLISH


def test_the_mcp_config_of_vs_code_is_read(tmp_path, monkeypatch):
    (file := tmp_path / ".vscode" / "mcp.json").parent.mkdir()
    (tmp_path / ".env").write_text("export A='one two' # a note\nB=overridden\n")
    file.write_text("""{
      // A comment, and commas that trail.
      "inputs": [{"type": "promptString", "id": "api-token"}],
      "servers": {
        "local": {"command": "${workspaceFolder}/run", "env": {"B": "${env:OURS}"}, "envFile": ".env",},
        /* Another. */ "far": {"type": "http", "url": "https://a.test//x", "headers": {"K": "${input:api-token}"}},
      },
    }""")
    monkeypatch.setenv("OURS", "b")
    with pytest.raises(OmlxError, match=r"servers\.far\.headers\.K in .* API_TOKEN is not set"):
        read_config(file)
    monkeypatch.setenv("API_TOKEN", "t")
    local, far = read_config(file).values()
    assert (local.command, local.env) == (f"{tmp_path}/run", {"A": "one two", "B": "b"})
    assert (far.url, far.headers) == ("https://a.test//x", {"K": "t"})


@pytest.mark.parametrize(
    "wrapped",
    [
        SCHEMA,
        {"name": "n", "strict": True, "schema": SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
        {"format": {"type": "json_schema", "schema": SCHEMA}},
        {"name": "f", "description": "d", "parameters": SCHEMA},
        [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        {"name": "f", "input_schema": SCHEMA},
    ],
)
def test_a_schema_is_found_in_its_wrapper(wrapped):
    assert unwrap_schema(wrapped) == SCHEMA


@pytest.mark.parametrize("content", ["{}", "true", '{"name": "Ann", "age": 3}', '{"title": "T", "schema": {"a": 1}}'])
def test_a_file_that_would_enforce_nothing_is_refused(tmp_path, content):
    (tmp_path / "s.json").write_text(content)
    result = CliRunner().invoke(main, ["run", "any", "hi", "--schema", str(tmp_path / "s.json")])
    assert (result.exit_code, "would enforce nothing" in result.stderr) == (1, True)


def test_a_wrapped_schema_is_enforced_and_json_that_is_cut_short_fails(tiny, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps({"name": "n", "strict": True, "schema": SCHEMA}), encoding="utf-16")
    whole, cut = (omlx("run", tiny(), "hi", "--schema", tmp_path / "s.json", "--max-tokens", n) for n in (400, 5))
    assert (whole.returncode, json.loads(whole.stdout)) == (0, {"n": 12345})
    assert (cut.returncode, "The JSON is incomplete" in cut.stderr) == (1, True)


def test_an_id_after_c_continues_that_conversation(models):
    for word in ("first", "second"):
        omlx("run", models / "greeter", word)
    second, first = conversations.files()
    assert omlx("run", "-c", first.stem, "more").returncode == 0
    assert omlx("run", models / "speller", "-c", first.stem, "again").stdout == "abcdefghijkl\n"
    assert [each["content"] for each in conversations.load(first).messages[::2]] == ["first", "more", "again"]
    assert len(conversations.load(second).messages) == 2
    assert "There is no conversation '20200101-000000-abc'" in omlx("run", "-c", "20200101-000000-abc", "x").stderr

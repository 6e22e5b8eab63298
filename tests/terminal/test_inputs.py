import gzip

import pytest

from omlx.cli import conversations
from omlx.cli.inputs import decode, from_argument
from omlx.core.errors import OmlxError
from support.server import omlx

TEXT = "Café notes\nThe naïve résumé costs £5, and it is über cheap.\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1"])
def test_text_reads_the_same_however_it_was_saved(encoding, line_end):
    assert decode(TEXT.replace("\n", line_end).encode(encoding), "a") == TEXT


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        ("“Größe” – 5 €".encode("cp1252"), "“Größe” – 5 €"),
        ("青い空".encode("utf-16"), "青い空"),
        ("青い空".encode()[:-1], "青い\ufffd"),
        (TEXT.encode() + b"\0", TEXT + " "),
        (b"\x1b[32mok\x1b[0m", "\x1b[32mok\x1b[0m"),
        (b"", ""),
    ],
)
def test_odd_text_is_still_text(raw, text):
    assert decode(raw, "a") == text


@pytest.mark.parametrize(
    "raw", [gzip.compress(TEXT.encode(), mtime=0), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"%PDF-1.7\n", bytes(64)]
)
def test_a_binary_file_is_refused(raw):
    with pytest.raises(OmlxError, match="a is not text"):
        decode(raw, "a")


@pytest.mark.parametrize(
    ("text", "encoding"), [("Почему небо голубое?", "cp1251"), ("空はなぜ青いのですか", "shift_jis")]
)
def test_a_legacy_encoding_is_refused_and_not_misread(text, encoding):
    with pytest.raises(OmlxError, match="iconv"):
        decode(text.encode(encoding), "a")


def test_an_argument_in_latin_1_is_read():
    assert from_argument("caf\udce9") == "café"


def test_stdin_and_files_reach_the_model_in_order(models, tmp_path):
    (tmp_path / "a.txt").write_bytes("Déjà\r\nvu\r\n".encode("latin-1"))
    omlx("run", models / "greeter", "-f", tmp_path / "a.txt", "Why?", stdin="Été\r\n".encode("utf-16"))
    assert conversations.last().messages[0]["content"] == "Été\n\nDéjà\nvu\n\nWhy?"

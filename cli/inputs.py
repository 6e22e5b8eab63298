"""Text from files, pipes and arguments, in whatever encoding it was saved."""

import codecs
import os
import re
import sys
from pathlib import Path

from omlx.core.errors import OmlxError

# UTF-32's marks begin with UTF-16's, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY_BYTES = bytes([*range(7), *range(14, 26), *range(28, 32)])


def read_file(path: Path) -> str:
    try:
        return decode(path.read_bytes(), str(path))
    except OSError as error:
        raise OmlxError(f"Cannot read {path}: {error.strerror}.") from None


def read_stdin() -> str:
    """What is piped in, if anything."""
    return "" if sys.stdin is None or sys.stdin.isatty() else decode(sys.stdin.buffer.read(), "The piped input")


def from_argument(text: str) -> str:
    """Python keeps an argument's undecodable bytes as surrogates, which JSON cannot carry."""
    raw = os.fsencode(text)
    return raw.decode(_encoding(raw) or "utf-8", "replace")


def decode(raw: bytes, name: str) -> str:
    if not (encoding := _encoding(raw)):
        raise OmlxError(f"{name} is not text, and omlx reads only text. Convert it first, as pdftotext does a PDF.")
    if encoding == "cp1252" and _is_another_script(raw):
        fix = "Convert it first, as `iconv -f SHIFT_JIS -t UTF-8` does Shift JIS."
        raise OmlxError(f"{name} is not UTF-8, UTF-16 or Latin-1, and does not say what it is. {fix}")
    # Fixed-width exports pad with zero bytes.
    return raw.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n").replace("\0", " ")


def _encoding(raw: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return encoding
    if b"\0" in raw and (utf16 := _unmarked_utf16(raw)):
        return utf16
    if raw.startswith(b"%PDF-") or len(raw.translate(None, _BINARY_BYTES)) < 0.97 * len(raw):
        return None
    text = raw.decode("utf-8", "replace")
    # A log that was cut inside a character is still UTF-8. Windows-1252 is Latin-1 as people have it.
    num_broken = text.count("\ufffd") - raw.count("\ufffd".encode())
    num_beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return "utf-8" if 2 * num_broken <= num_beyond_ascii else "cp1252"


def _is_another_script(raw: bytes) -> bool:
    """Latin text has its accents here and there. Legacy Cyrillic or CJK text has whole words beyond ASCII."""
    runs = re.findall(rb"[\x80-\xff]+", raw)
    return 2 * sum(len(run) for run in runs if len(run) >= 4) > sum(map(len, runs))


def _unmarked_utf16(raw: bytes) -> str | None:
    """Mostly Latin text in UTF-16 has a zero in every second byte, and hardly any in the others."""
    for encoding, high, low in (("utf-16-le", raw[1::2], raw[::2]), ("utf-16-be", raw[::2], raw[1::2])):
        if len(high) == len(low) and high.count(0) > len(high) / 2 and low.count(0) <= len(low) / 50:
            return encoding
    return None

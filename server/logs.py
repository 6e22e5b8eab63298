"""Writes and reads the server's log, which has a line for each request and never contains prompt text."""

import contextlib
import io
import logging
import os
import sys
import time
import traceback
from collections.abc import Iterator
from logging.handlers import RotatingFileHandler
from typing import Any, BinaryIO

from omlx.core import fs, paths
from omlx.core.units import MB

MAX_BYTES = 5 * MB
NUM_BACKUPS = 2

_POLL_SECONDS = 0.2
# These errors come from the device or the system. The message of any other exception may quote a prompt.
_SAFE_TO_LOG = (RuntimeError, MemoryError, OSError)


def configure(level: str, to_file: bool, to_terminal: bool) -> None:
    handlers: list[logging.Handler] = [_PrivateFileHandler()] if to_file else []
    if to_terminal and not (to_file and _is_log(2)):
        handlers.append(logging.StreamHandler(sys.stderr))
    line = "%(asctime)s %(levelname)s %(message)s" if to_file else "%(message)s"
    for handler in handlers:
        handler.setFormatter(_RedactingFormatter(line, "%Y-%m-%d %H:%M:%S"))
    # Libraries log only warnings, since their debug lines contain whole requests and replies.
    logging.basicConfig(level=logging.WARNING, handlers=handlers, force=True)
    logging.getLogger("omlx").setLevel("DEBUG" if level == "trace" else level.upper())
    # Otherwise transformers warns at each start that PyTorch is missing.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


class _PrivateFileHandler(RotatingFileHandler):
    """Writes a log that only its owner can read. If stdout or stderr goes to the log, it follows each rotation."""

    def __init__(self) -> None:
        fs.make_private(paths.log_file().parent)
        self._redirected = [descriptor for descriptor in (1, 2) if _is_log(descriptor)]
        super().__init__(
            paths.log_file(), maxBytes=MAX_BYTES, backupCount=NUM_BACKUPS, encoding="utf-8", errors="backslashreplace"
        )

    def _open(self) -> io.TextIOWrapper:
        stream = super()._open()
        os.fchmod(stream.fileno(), 0o600)
        for descriptor in self._redirected:
            os.dup2(stream.fileno(), descriptor)
        return stream


class _RedactingFormatter(logging.Formatter):
    """Leaves an exception's message out of its traceback, unless the message cannot contain a prompt."""

    def formatException(self, ei: Any) -> str:
        kind, error, frames = ei
        ending = f"{kind.__name__}: {error}" if isinstance(error, _SAFE_TO_LOG) else kind.__name__
        return "".join([*traceback.format_tb(frames), ending])


def _is_log(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), paths.log_file().stat())
    return False


def read(num_lines: int, follow: bool = False) -> Iterator[str]:
    """Yield the last lines of the log, including its rotated files. With `follow`, go on to yield every new line."""
    with contextlib.closing(_LogReader()) as reader:
        yield from reader.new_lines()[-num_lines or sys.maxsize :]
        while follow:
            time.sleep(_POLL_SECONDS)
            yield from reader.new_lines()


class _LogReader:
    """Reads new lines across rotations. It keeps the newest file open, to recognize that file after a rename."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self._partial_line = b""

    def new_lines(self) -> list[str]:
        newer = self._newer_files()
        if self._file and os.fstat(self._file.fileno()).st_size < self._file.tell():
            self._file.seek(0)
        data = self._partial_line + (self._file.read() if self._file else b"")
        for file in newer:
            self.close()
            self._file = file
            data += file.read()
        *lines, self._partial_line = data.split(b"\n")
        return [line.decode(errors="replace") for line in lines]

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _newer_files(self) -> list[BinaryIO]:
        """Open the log files that are newer than the current one, and return them oldest first.

        They are opened newest first, so a concurrent rotation can show a file twice but cannot hide one.
        """
        log = paths.log_file()
        found: dict[int, BinaryIO] = {}
        for name in (log.name, *(f"{log.name}.{number + 1}" for number in range(NUM_BACKUPS))):
            with contextlib.suppress(FileNotFoundError):
                file = log.with_name(name).open("rb")
                if self._file and os.path.sameopenfile(file.fileno(), self._file.fileno()):
                    file.close()
                    break
                if found.setdefault(os.fstat(file.fileno()).st_ino, file) is not file:
                    file.close()
        return list(reversed(found.values()))

"""The engine's Unix socket, and the locks that allow only one engine at a time."""

import os
import socket
import stat
import zlib
from pathlib import Path
from typing import BinaryIO

import omlx.core
from omlx.core import fs, paths
from omlx.core.errors import OmlxError

# macOS allows 104 bytes, including the terminating zero.
_MAX_SOCKET_PATH = 103


def socket_path(state_dir: Path | None = None) -> Path:
    """Return the socket's path: in the state folder, or under /tmp if that path would be too long."""
    path = (state_dir or paths.state_dir()) / "engine.sock"
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH:
        return path
    return _ensure_private(Path(f"/tmp/omlx-{os.getuid()}")) / f"{zlib.crc32(os.fsencode(path)):08x}.sock"


def listen(path: Path) -> socket.socket:
    """Bind a socket that only its owner can open; uvicorn's would be world-writable. Hold the engine lock first."""
    _ensure_private(path.parent)
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(0o600)
    listener.listen(socket.SOMAXCONN)
    return listener


def lock(name: str) -> BinaryIO:
    """Wait for a lock, and return the open file that holds it until every process that has the file closes it.

    An engine holds the lock `engine` for its lifetime. A command holds `start` while it starts or replaces an engine.
    """
    try:
        return os.fdopen(fs.lock(_ensure_private(paths.state_dir()) / f"{name}.lock"), "r+b")
    except OSError as error:
        raise OmlxError(f"Cannot write in {paths.state_dir()}: {error.strerror}. Set OMLX_HOME to a folder.") from None


def build_id() -> str:
    """Return an id of this install, which differs between two installs even if their versions are equal."""
    return f"{omlx.core.VERSION} {Path(omlx.core.__file__).stat().st_mtime_ns}"


def _ensure_private(folder: Path) -> Path:
    found = fs.make_private(folder).lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise OmlxError(f"{folder} is not a folder that you own, so the engine cannot use it. Remove it.")
    if found.st_mode & 0o077:
        folder.chmod(0o700)
    return folder

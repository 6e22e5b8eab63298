"""File operations that several packages share: private folders, locks, atomic writes, change stamps, free space."""

import contextlib
import fcntl
import math
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from stat import S_ISREG


def make_private(folder: Path) -> Path:
    """Create the folder, for its owner alone, unless it exists."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def lock(path: Path) -> int:
    """Lock a folder or a lock file, and return the descriptor that holds the lock until it is closed."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


@contextlib.contextmanager
def locked(folder: Path, name: str = "") -> Iterator[Path]:
    """Hold the lock of a private folder, or of the lock file `name` in it."""
    descriptor = lock(make_private(folder) / name)
    try:
        yield folder
    finally:
        os.close(descriptor)


def write_atomically(file: Path, content: bytes) -> None:
    """Replace a file in one step, with one that only its owner can read."""
    descriptor, name = tempfile.mkstemp(prefix=f".{file.name}.", dir=file.parent)
    try:
        with os.fdopen(descriptor, "wb") as temporary:
            temporary.write(content)
            temporary.flush()
            os.fsync(descriptor)
        Path(name).replace(file)
    finally:
        Path(name).unlink(missing_ok=True)


def stamp(files: Iterable[Path]) -> list[tuple[object, ...]]:
    """Return a value that changes when any of the files is changed, replaced or removed."""
    stamps: list[tuple[object, ...]] = []
    for file in files:
        with contextlib.suppress(OSError):
            if S_ISREG((stat := file.stat()).st_mode):
                stamps.append((file.name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return stamps


_ASK_FOUNDATION = """
ObjC.import("Foundation")
function run([folder]) {
    const key = $.NSURLVolumeAvailableCapacityForImportantUsageKey
    return $.NSURL.fileURLWithPath(folder).resourceValuesForKeysError($([key]), null).objectForKey(key).js
}
"""


def free_bytes(folder: Path, needed: float = math.inf) -> int:
    """Return the free space on the disk that holds `folder`.

    On a Mac this includes the purgeable files that the system deletes to make room, as in the Finder. Counting them
    starts a process, so they are left out when `needed` bytes are free already.
    """
    free = shutil.disk_usage(folder).free
    if free < needed and platform.system() == "Darwin":
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
            command = ["osascript", "-l", "JavaScript", "-e", _ASK_FOUNDATION, str(folder.absolute())]
            return max(free, int(subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=10)))
    return free

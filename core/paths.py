"""Where omlx keeps its files: under `OMLX_HOME` if that is set, else where the platform says."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from platformdirs import PlatformDirs

# Plain "omlx" would collide with the oMLX app's folders on a Mac.
_PLATFORM = PlatformDirs("omlx-cli", appauthor=False)


def config_file() -> Path:
    return (_home() or _PLATFORM.user_config_path) / "config.toml"


def cache_dir() -> Path:
    home = _home()
    return home / "cache" if home else _PLATFORM.user_cache_path


def state_dir() -> Path:
    """Holds the engine's socket and locks, and notes of what the user was already told."""
    return (_home() or _PLATFORM.user_state_path) / "state"


def chats_dir() -> Path:
    return (_home() or _PLATFORM.user_data_path) / "chats"


def log_file() -> Path:
    home = _home()
    return (home / "logs" if home else _PLATFORM.user_log_path) / "omlx.log"


def make_private(folder: Path) -> Path:
    """Create the folder if need be, for its owner alone."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Locks the folder itself, since its files are replaced and a lock file would be litter."""
    descriptor = os.open(make_private(folder), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield folder
    finally:
        os.close(descriptor)


def _home() -> Path | None:
    home = os.environ.get("OMLX_HOME")
    return Path(home).expanduser().absolute() if home else None

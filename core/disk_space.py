"""Measures the free space on a disk."""

import contextlib
import math
import platform
import shutil
import subprocess
from pathlib import Path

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

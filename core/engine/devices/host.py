"""What can be known of this machine without importing MLX."""

import platform
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import psutil

DeviceKind = Literal["metal", "cuda", "cpu"]

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def device_kind() -> DeviceKind:
    """The device that the installed build of MLX computes on."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return "metal"
    spec = find_spec("mlx")
    sites = [Path(folder).parent for folder in spec.submodule_search_locations or ()] if spec else []
    return "cuda" if any(any(site.glob("mlx_cuda*.dist-info")) for site in sites) else "cpu"


def total_memory() -> int:
    """RAM, or the container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for file in map(Path, _CGROUP_LIMITS):
        if file.exists() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)

"""Facts about this machine that can be read without importing MLX."""

import ctypes
import os
import platform
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import psutil

from omlx.core.devices import macos
from omlx.core.devices.ceiling import Reading, container_limit

DeviceKind = Literal["metal", "cuda", "cpu"]

_M_ARENA_MAX = -8  # From glibc's <malloc.h>.
# For each version of Linux's control groups: the folder, the limit, the usage, and its reclaimable parts.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", ("inactive_file", "active_file")),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_cache",)),
)


def device_kind() -> DeviceKind:
    """Return the kind of device that the installed build of MLX computes on."""
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return "metal"
    spec = find_spec("mlx")
    sites = [Path(folder).parent for folder in spec.submodule_search_locations or ()] if spec else []
    return "cuda" if any(any(site.glob("mlx_cuda*.dist-info")) for site in sites) else "cpu"


def total_memory() -> int:
    """Return the size of RAM, or the container's limit if that is lower."""
    container = _container()
    return min(_ram(), container[0]) if container else _ram()


def read_memory(last: Reading | None = None) -> Reading:
    """Read the state of memory. If that fails, return `last`, or else a reading in which all memory is free."""
    try:
        return macos.read_memory(_ram()) if platform.system() == "Darwin" else _read_linux()
    except (OSError, RuntimeError, psutil.Error):
        return last or Reading(_ram(), _ram(), 0, can_overcommit=platform.system() == "Darwin")


def limit_malloc_arenas() -> None:
    """Limit glibc to two heaps. By default each of a server's many threads gets its own, and fragments it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


def trim_heap() -> None:
    """Return malloc's free pages to the system, where psutil can do that for this C library."""
    if hasattr(psutil, "heap_trim"):
        psutil.heap_trim()


def _ram() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _read_linux() -> Reading:
    memory, ours = psutil.virtual_memory(), psutil.Process().memory_info().rss
    if (container := _container()) and container[0] < memory.total:
        limit, used = container
        return Reading(memory.total, memory.available, ours, limit=container_limit(limit), limit_free=limit - used)
    return Reading(memory.total, memory.available, ours)


def _container() -> tuple[int, int] | None:
    """Return the control group's memory limit and the part of its usage that cannot be reclaimed, if it has a limit."""
    for folder, limit_file, usage_file, reclaimable in _CGROUPS:
        try:
            limit, usage = (int(Path(folder, name).read_text()) for name in (limit_file, usage_file))
            stat = dict(line.split() for line in Path(folder, "memory.stat").read_text().splitlines())
        except (OSError, ValueError):
            continue
        return limit, usage - sum(int(stat.get(key, 0)) for key in reclaimable)
    return None

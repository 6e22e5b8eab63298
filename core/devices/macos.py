"""Reads the memory of a Mac."""

import ctypes
import mmap
import os

import psutil

from omlx.core.devices.ceiling import Reading

# The kernel's pressure level is 1 for normal, 2 for a warning and 4 for critical.
_NORMAL_PRESSURE = 1
_PAGES = ("free", "pageable_external", "pageable_internal")


def read_memory(total: int) -> Reading:
    ours = _phys_footprint()
    try:
        memory = psutil.virtual_memory()
        available, active = memory.available, memory.active
    except (OSError, RuntimeError):
        # psutil 7.2.2 raises on macOS 27. File pages can be dropped, and programs' pages can be compressed.
        free, file_backed, anonymous = (_sysctl(f"vm.page_{kind}_count") * mmap.PAGESIZE for kind in _PAGES)
        available, active = free + file_backed, anonymous
    return Reading(
        total,
        available,
        ours,
        others_active=min(active, max(0, total - available - ours)),
        has_normal_pressure=_sysctl("kern.memorystatus_vm_pressure_level") == _NORMAL_PRESSURE,
        can_overcommit=True,
    )


def _sysctl(name: str) -> int:
    """Return a kernel variable whose type is a C int."""
    value = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    failed = _system().sysctlbyname(name.encode(), ctypes.pointer(value), ctypes.pointer(size), None, ctypes.c_size_t())
    if failed:
        raise OSError(f"The kernel has no {name}.")
    return value.value


def _phys_footprint() -> int:
    """Return the memory that macOS charges to this process. Unlike RSS, it includes Metal's buffers."""
    # struct rusage_info_v0 of <sys/resource.h>: a 16-byte UUID, then ten counters, of which this is the eighth.
    usage = (ctypes.c_uint64 * 12)()
    failed = _system().proc_pid_rusage(os.getpid(), 0, usage)
    return int(psutil.Process().memory_info().rss if failed else usage[2 + 7])


def _system() -> ctypes.CDLL:
    """Return libSystem, which every process has already loaded."""
    return ctypes.CDLL(None)

"""The cores and the memory that this process may use, which can be far less than the machine has."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

from gpuprox._inputs.forking import no_fork

# For each version of Linux's control groups: the controller's name, where it is mounted, the files of the limit and
# of the use, and the entry for the part of that use which is only cached files.
_MEMORY_CGROUPS = [
    ("", "/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("memory", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


def _cores_by_affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _cores_by_quota() -> float:
    with no_fork:
        import loky

    cores = loky.cpu_count()
    return cores if cores < _cores_by_affinity() else math.inf  # loky counts the affinity too, which may change


def usable_cores() -> int:
    """By the process's affinity, its container's quota, and `OMP_NUM_THREADS`, which joblib sets in its workers."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    by_request = int(requested) if requested.isdecimal() and int(requested) else math.inf
    return int(min(_cores_by_affinity(), _cores_by_quota(), by_request))


def _words_of(path: Path) -> list[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []


def _room_in_cgroups() -> Iterator[int]:
    """The bytes left in the process's own control group, and in each above it, that has a limit."""
    groups = dict(line.split(":", 2)[1:] for line in _words_of(Path("/proc/self/cgroup")) if line.count(":") >= 2)
    for controller, mount, limit_file, use_file, cached_entry in _MEMORY_CGROUPS:
        own = PurePosixPath(groups.get(controller, "/").lstrip("/"))
        for folder in (Path(mount, group) for group in (own, *own.parents)):
            limit = _words_of(folder / limit_file)
            if limit and limit[0].isdecimal():
                use = _words_of(folder / use_file) or ["0"]
                entries = _words_of(folder / "memory.stat")
                cached = dict(zip(entries[::2], entries[1::2])).get(cached_entry, 0)
                yield int(limit[0]) - int(use[0]) + int(cached)


def free_host_bytes() -> float:
    with no_fork:
        import psutil

    rooms = [psutil.virtual_memory().available, *_room_in_cgroups()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if limit != psutil.RLIM_INFINITY:
            rooms.append(limit - process.memory_info().vms)
    return max(0, min(rooms))

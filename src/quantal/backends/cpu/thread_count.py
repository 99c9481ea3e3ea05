"""The default limit on threads, from the affinity mask, the container's CPU quota and the environment."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath


def get_default_thread_count() -> int:
    if hasattr(os, "process_cpu_count"):  # From Python 3.13, which also applies PYTHON_CPU_COUNT.
        core_count: int | None = os.process_cpu_count()
    else:
        affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        core_count = _read_count_variable("PYTHON_CPU_COUNT") or affinity_count
    return min(filter(None, (core_count or 1, read_cpu_quota(), _read_count_variable("OMP_NUM_THREADS"))))


def _read_count_variable(name: str) -> int | None:
    """The first number of a comma-separated list, as in OpenMP. None if the variable holds no number."""
    first = os.environ.get(name, "").partition(",")[0].strip()
    return int(first) if first.isdecimal() else None


def read_cpu_quota(root: Path = Path("/")) -> int | None:
    """The smallest CPU quota of the process's cgroup and its ancestors, rounded up to cores. None if there is none."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return None
    quotas = []
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 of cgroups lists no controllers, and has the quota and the period in one file.
        file_names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = PurePosixPath(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            directory = root / "sys/fs/cgroup" / controllers / ancestor
            with suppress(OSError, ValueError):  # An unlimited quota is "max" or -1.
                quota, period = map(int, " ".join((directory / file).read_text() for file in file_names).split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)

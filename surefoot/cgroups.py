"""Finds the Linux control groups whose limits apply to this process, and the cores that it may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def cgroup_folders(controller: str, root: Path = Path("/")) -> Iterator[tuple[Path, bool]]:
    """Yields the folder of this process's group and of each above it, and whether it is of cgroup v2.

    In a container the top of the mount is the container's own group, and the deeper folders may not exist.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        is_v2 = not controllers
        if not is_v2 and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("" if is_v2 else controller)
        own_group = Path(path.lstrip("/"))
        for group in (own_group, *own_group.parents):
            yield mount / group, is_v2


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The tightest CPU quota on this process's cgroup or one above it, rounded up to whole cores. None if none."""
    quotas = []
    for folder, is_v2 in cgroup_folders("cpu", root):
        names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        try:
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
        except (OSError, ValueError):  # no such group, or a quota of "max"
            continue
        if quota > 0 and period > 0:  # v1 writes no quota as -1
            quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def num_usable_cores() -> int:
    """The cores that this process may run on, or its CPU quota if that is lower."""
    num_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(num_cores, cpu_quota() or num_cores)

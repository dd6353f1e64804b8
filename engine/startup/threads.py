"""Sets the number of CPU threads."""

import math
import os
from pathlib import Path

import torch

from surefoot.engine.startup.cgroups import cgroup_folders

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")  # from which torch takes its default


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


def set_threads(num_threads: int | None) -> None:
    """Gives torch `num_threads`, or else lowers its default to the CPU quota.

    torch counts the host's cores. More threads than the quota spend it early in each period, and then all wait.
    """
    if num_threads:
        torch.set_num_threads(num_threads)
    elif not any(os.environ.get(name) for name in _THREAD_VARIABLES):
        quota = cpu_quota()
        if quota is not None and quota < torch.get_num_threads():
            torch.set_num_threads(quota)

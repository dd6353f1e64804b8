"""Sets the number of CPU threads."""

import os

import torch

from surefoot.cgroups import cpu_quota

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")  # from which torch takes its default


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

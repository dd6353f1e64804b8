"""How much more memory this process may use."""

from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

# For each version of cgroups: its mount, the limit, the usage, and the part of the usage that is only file cache.
_VERSION_2 = ("sys/fs/cgroup", "memory.max", "memory.current", ("inactive_file", "active_file"))
_VERSION_1 = (
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def cgroup_headrooms(root: Path = Path("/")) -> Iterator[int]:
    """Bytes left under each memory limit on this process's cgroup or one above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, cache_keys = _VERSION_1 if controllers else _VERSION_2
        # In a container the mount's top is the container's own group, and the deeper folders may not exist.
        own = Path(path.lstrip("/"))
        for group in (root / mount / part for part in (own, *own.parents)):
            try:
                limit, usage = (int((group / name).read_text()) for name in (limit_file, usage_file))
            except (OSError, ValueError):  # no such group, or a limit of "max"
                continue
            stat = group / "memory.stat"
            figures = dict(line.split() for line in stat.read_text().splitlines()) if stat.exists() else {}
            yield max(0, limit - usage + sum(int(figures.get(key, 0)) for key in cache_keys))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return min([int(psutil.virtual_memory().available), *cgroup_headrooms()])

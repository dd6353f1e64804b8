"""How much more memory this process may use."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from surefoot.cgroups import cgroup_folders


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str
    file_cache_keys: tuple[str, ...]  # of memory.stat: the part of the usage that the system can reclaim


_CGROUP_V2 = _CgroupFiles("memory.max", "memory.current", ("inactive_file", "active_file"))
_CGROUP_V1 = _CgroupFiles(
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def cgroup_headrooms(root: Path = Path("/")) -> Iterator[int]:
    """Yields the bytes left under each memory limit on this process's cgroup or one above it."""
    for folder, is_v2 in cgroup_folders("memory", root):
        files = _CGROUP_V2 if is_v2 else _CGROUP_V1
        try:
            limit = int((folder / files.limit).read_text())
            usage = int((folder / files.usage).read_text())
        except (OSError, ValueError):  # no such group, or a limit of "max"
            continue
        stat_file = folder / "memory.stat"
        stats = dict(line.split() for line in stat_file.read_text().splitlines()) if stat_file.exists() else {}
        file_cache = sum(int(stats.get(key, 0)) for key in files.file_cache_keys)
        yield max(0, limit - usage + file_cache)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return min([int(psutil.virtual_memory().available), *cgroup_headrooms()])

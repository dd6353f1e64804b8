"""Finds the Linux control groups whose limits apply to this process."""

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

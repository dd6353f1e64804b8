"""Tells a model's name on the hub from a path on this machine."""

import os
from pathlib import Path


def as_path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises for an unknown user)


def is_on_hub(name: str) -> bool:
    """Whether a model's name, with or without its tag, is no path on this machine."""
    return not any(os.path.exists(as_path(path)) for path in (name, name.rpartition(":")[0] or name))  # noqa: PTH110


def absolute_name(name: str | Path) -> str:
    """A model's name that means the same from any working directory. Links stay, as a shard is known by its name."""
    name = str(name)
    return name if not name or is_on_hub(name) else str(as_path(name).absolute())

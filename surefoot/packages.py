"""Finds the versions of packages."""

import importlib.metadata
import tomllib
from pathlib import Path


def package_version(name: str) -> str | None:
    """The version of an installed package, or None. Surefoot's own is also found in a source tree."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        project_file = Path(__file__).parents[1] / "pyproject.toml"
        if name != "surefoot" or not project_file.is_file():
            return None
        return str(tomllib.loads(project_file.read_text(encoding="utf-8"))["project"]["version"])

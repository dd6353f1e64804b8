"""Reads and writes the safetensors files of a training run."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from surefoot.errors import OptionError, one_line


class _SavedTensors(dict[str, Tensor]):
    """A file's tensors. Asking for one that it lacks gives an error that names both."""

    def __init__(self, path: Path) -> None:
        super().__init__(load_file(path))
        self._path = path

    def __missing__(self, name: str) -> Tensor:
        raise OptionError(f"{str(self._path)!r} lacks the tensor {name!r}; delete it, and resume")


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Writes the file atomically, so a run that is stopped leaves the old file or the new one."""
    partial = path.with_suffix(".partial")
    try:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, partial)
        partial.replace(path)
    except (SafetensorError, OSError) as error:
        raise OptionError(f"cannot write {str(path)!r} ({one_line(error)}); free some space, and resume") from None


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return _SavedTensors(path)
    except (SafetensorError, OSError) as error:
        raise OptionError(f"{str(path)!r} is damaged ({one_line(error)}); delete it, and resume") from None

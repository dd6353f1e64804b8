"""Reads safetensors weights, from one file or from shards."""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from surefoot.engine.models.weights.source import WeightSource
from surefoot.errors import ModelError, one_line


class SafetensorsSource(WeightSource):
    """Maps each tensor by itself and for only as long as the tensor lives, so a file is never resident as a whole."""

    def __init__(self, model_name: str, paths: Iterable[Path]) -> None:
        self._paths: dict[str, Path] = {}  # the file that holds each tensor
        for path in paths:
            with _open(path) as file:
                self._paths |= dict.fromkeys(file.keys(), path)
        super().__init__(model_name, self._paths)

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in set(self._paths.values()))

    def nbytes_of(self, names: Iterable[str]) -> int:
        """The size of some of the tensors. Their values are not read."""
        total = 0
        for path, in_file in groupby(sorted(names, key=self._paths.__getitem__), self._paths.__getitem__):
            with _open(path) as file:
                total += sum(file.get_tensor(name).nbytes for name in in_file)
        return total

    def load(self, name: str) -> Tensor:
        with _open(self._paths[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{str(path)!r} is damaged ({one_line(error)}); download it again") from None

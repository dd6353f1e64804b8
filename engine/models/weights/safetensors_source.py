"""Reads safetensors weights, from one file or from shards."""

from collections.abc import Iterable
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

    def load(self, name: str) -> Tensor:
        with _open(self._paths[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{str(path)!r} is damaged ({one_line(error)}); download it again") from None

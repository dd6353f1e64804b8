"""Reads safetensors weights, from one file or from shards."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from itertools import groupby
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from surefoot.engine.models.weights.source import WeightSource
from surefoot.engine.models.weights.text_part import NameSelector, all_names
from surefoot.errors import ModelError, one_line

_open_files: ContextVar[dict[Path, Any] | None] = ContextVar("open_files", default=None)


class SafetensorsSource(WeightSource):
    """Maps each tensor by itself and for only as long as the tensor lives, so a file is never resident as a whole."""

    def __init__(self, model_name: str, paths: Iterable[Path], select: NameSelector = all_names) -> None:
        """With `select`, a checkpoint looks like one that has only some part of it."""
        stored_paths: dict[str, Path] = {}
        for path in paths:
            with _open(path) as file:
                stored_paths |= dict.fromkeys(file.keys(), path)
        self._stored_names = select(stored_paths)
        self._paths = {name: stored_paths[stored_name] for name, stored_name in self._stored_names.items()}
        self._is_whole = len(self._paths) == len(stored_paths)
        super().__init__(model_name, self._paths)

    @property
    def nbytes(self) -> int:
        if not self._is_whole:
            return self.nbytes_of(self.names)
        return sum(path.stat().st_size for path in set(self._paths.values()))

    def nbytes_of(self, names: Iterable[str]) -> int:
        """The size of some of the tensors. Their values are not read."""
        total = 0
        for path, in_file in groupby(sorted(names, key=self._paths.__getitem__), self._paths.__getitem__):
            with _open(path) as file:
                total += sum(file.get_tensor(self._stored_names[name]).nbytes for name in in_file)
        return total

    def load(self, name: str) -> Tensor:
        with _open(self._paths[name]) as file:
            tensor: Tensor = file.get_tensor(self._stored_names[name])
        return tensor


@contextlib.contextmanager
def files_kept_open() -> Iterator[None]:
    """Within this, a thread opens each file once. Opening parses a header, which with many experts is megabytes long.

    What has been read stays resident until the end.
    """
    token = _open_files.set({})
    try:
        yield
    finally:
        _open_files.reset(token)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    kept = _open_files.get()
    try:
        if kept is None:
            with safe_open(path, framework="pt") as file:
                yield file
        else:
            if path not in kept:
                kept[path] = safe_open(path, framework="pt")
            yield kept[path]
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{str(path)!r} is damaged ({one_line(error)}); download it again") from None

"""Reads a pickled state dict, the only format that the original EAGLE heads were published in."""

from pathlib import Path
from typing import TypeGuard
from zipfile import is_zipfile

import torch
from torch import Tensor

from surefoot.engine.models.weights.source import WeightSource
from surefoot.errors import ModelError


def load_pickle(path: Path) -> object:
    """Loads with `weights_only`, which keeps the pickle from running code."""
    try:
        # mmap keeps the file from staying resident beside the kernels' copy. It needs torch's zip format.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    except Exception as error:  # unpickling raises many kinds
        # torch's own message is left out, because its advice is to turn `weights_only` off.
        raise _bad_pickle_error(path, type(error).__name__) from error


class PickleSource(WeightSource):
    def __init__(self, model_name: str, path: Path) -> None:
        state = load_pickle(path)
        if not _is_state_dict(state):
            raise _bad_pickle_error(path, "not a state dict")
        super().__init__(model_name, state)
        self._path = path
        self._tensors: dict[str, Tensor] = state

    @property
    def nbytes(self) -> int:
        return self._path.stat().st_size

    def load(self, name: str) -> Tensor:
        return self._tensors[name].detach()


def _is_state_dict(state: object) -> TypeGuard[dict[str, Tensor]]:
    if not isinstance(state, dict):
        return False
    return all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in state.items())


def _bad_pickle_error(path: Path, cause: str) -> ModelError:
    return ModelError(f"{str(path)!r} is damaged or holds more than tensors ({cause}); download it again")

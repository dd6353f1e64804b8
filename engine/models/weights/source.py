"""The interface of a weight format's reader: it yields tensors by name, dense or quantized."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from surefoot.errors import ModelError
from surefoot.kernels.weights import LinearWeight, Matrix, to_dense

WRONG_CONFIG_ADVICE = "use the config.json that was saved with these weights"


class WeightSource(ABC):
    """A checkpoint's tensors, under the names that transformers gives them.

    A format implements `nbytes` and `load`. The other methods check each tensor against what the model's config calls
    for, and record which tensors have been read.
    """

    mismatch_advice = WRONG_CONFIG_ADVICE
    """What to do about a tensor that does not fit the config."""

    def __init__(self, model_name: str, names: Collection[str]) -> None:
        self.model_name = model_name
        self.names = frozenset(names)
        self._read_names: set[str] = set()

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The size of all the tensors, as they are stored, but with the scales of packed ones as they are loaded."""

    @property
    def packed_nbytes(self) -> int:
        """The part of `nbytes` that loads as `QuantizedMatrix`, and so keeps its size whatever the dtype."""
        return 0

    @property
    def is_quantized(self) -> bool:
        return self.packed_nbytes > 0

    def expansion_warning(self, dtype: torch.dtype) -> str | None:
        """What to tell the user if some quantized tensors can only be run as `dtype`, in far more memory."""
        return None

    @abstractmethod
    def load(self, name: str) -> Matrix:
        """One of `names`: a tensor in its stored dtype, or a `QuantizedMatrix` that holds its stored values."""

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        """A matrix of floats, which stays quantized if it is stored so."""
        return self._read_floats(name, (outputs, inputs))

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A dense tensor of floats."""
        return to_dense(self._read_floats(name, shape))

    def linear(self, prefix: str, outputs: int, inputs: int) -> LinearWeight:
        """The matrix `prefix`.weight, with `prefix`.bias if there is one."""
        bias = self.tensor(f"{prefix}.bias", outputs) if f"{prefix}.bias" in self else None
        return LinearWeight(self.matrix(f"{prefix}.weight", outputs, inputs), bias)

    def unchecked_tensor(self, name: str) -> Tensor:
        """A dense tensor of any shape and dtype."""
        return to_dense(self._read(name))

    def require(self, name: str) -> None:
        if name not in self:
            raise ModelError(
                f"{self.model_name!r} lacks the tensor {name!r} that its config calls for; download it again"
            )

    def mark_read(self, names: Iterable[str]) -> None:
        self._read_names.update(names)

    def unread_names(self) -> list[str]:
        return sorted(self.names - self._read_names)

    def _read(self, name: str) -> Matrix:
        self.require(name)
        self._read_names.add(name)
        return self.load(name)

    def _read_floats(self, name: str, shape: tuple[int, ...]) -> Matrix:
        value = self._read(name)
        if value.shape != shape or not value.dtype.is_floating_point or value.dtype.itemsize < 2:
            raise ModelError(
                f"{name!r} in {self.model_name!r} is {value.dtype} {list(value.shape)}, but its config calls for "
                f"floats of shape {list(shape)}; {self.mismatch_advice}"
            )
        return value

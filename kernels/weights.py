"""The weights of a linear layer on their way from a checkpoint to a backend, dense or quantized."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from surefoot.kernels.quantization import QuantizedMatrix, QuantSpec, quantize

Matrix = Tensor | QuantizedMatrix


def to_dense(matrix: Matrix) -> Tensor:
    """A dense matrix as it is, and a quantized one as float32."""
    return matrix.dequantize() if isinstance(matrix, QuantizedMatrix) else matrix


@dataclass(frozen=True)
class LinearWeight:
    """What `Kernels.linear` takes. A backend keeps the matrix in the dtype or quantized format that it has here."""

    matrix: Matrix  # [outputs, inputs]
    bias: Tensor | None = None  # [outputs]

    @property
    def outputs(self) -> int:
        return self.matrix.shape[0]

    @property
    def inputs(self) -> int:
        return self.matrix.shape[1]

    @property
    def format(self) -> QuantSpec | torch.dtype:
        """Matrices can share a GEMM only if this is the same."""
        return self.matrix.spec if isinstance(self.matrix, QuantizedMatrix) else self.matrix.dtype

    def cast(self, dtype: torch.dtype) -> Self:
        """Sets the matrix's float type. A quantized matrix keeps its values."""
        if isinstance(self.matrix, QuantizedMatrix):
            return replace(self, matrix=replace(self.matrix, dtype=dtype))
        return replace(self, matrix=self.matrix.to(dtype))

    def quantized(self, spec: QuantSpec | None, device: torch.device) -> Self:
        """Rounds a dense matrix to `spec`, if there is one, on `device`. A quantized matrix stays as it is."""
        if spec is None or isinstance(self.matrix, QuantizedMatrix):
            return self
        return replace(self, matrix=quantize(self.matrix.to(device), spec))

    def select_outputs(self, indices: Tensor) -> Self:
        """The shard of a column-parallel layer."""
        bias = None if self.bias is None else self.bias[indices]
        return replace(self, matrix=self.matrix[indices], bias=bias)

    def slice_inputs(self, start: int, end: int) -> Self:
        """The shard of a row-parallel layer. The bias stays whole."""
        if isinstance(self.matrix, QuantizedMatrix):
            return replace(self, matrix=self.matrix.slice_inputs(start, end))
        return replace(self, matrix=self.matrix[:, start:end].contiguous())

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Fuses layers that read the same inputs, such as Q, K and V. Their matrices must have one format."""
        if any(part.format != parts[0].format for part in parts):
            raise ValueError("matrices of different formats cannot be concatenated")
        quantized = [part.matrix for part in parts if isinstance(part.matrix, QuantizedMatrix)]
        dense = [part.matrix for part in parts if isinstance(part.matrix, Tensor)]
        matrix = QuantizedMatrix.concat(quantized) if quantized else torch.cat(dense)
        return cls(matrix, concat_biases(parts))


def concat_biases(parts: Sequence[LinearWeight]) -> Tensor | None:
    """The parts' biases end to end in float32, with zeros for a part that has none. None if no part has one."""
    given = [part.bias for part in parts if part.bias is not None]
    if not given:
        return None
    biases = [given[0].new_zeros(part.outputs) if part.bias is None else part.bias for part in parts]
    return torch.cat([bias.float() for bias in biases])

"""Quantized weights: small integers, with one scale for each group of a row's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

_CPU_CHUNK_WEIGHTS = 1 << 18  # rounded at a time on a CPU, so that their float32 copies stay in cache
_GPU_CHUNKS = 8  # a GPU rounds a matrix in this many parts, which bounds the memory for the float32 copies
_MIN_SCALE = 1e-37  # keeps a group of zeros from dividing by zero


@dataclass(frozen=True)
class QuantSpec:
    """A format of quantized weights. Rounding is symmetric, so there is no zero point."""

    bits: int
    group_size: int  # consecutive inputs that share a scale
    scale_dtype: torch.dtype


INT8 = QuantSpec(bits=8, group_size=64, scale_dtype=torch.bfloat16)

QUANT_SPECS = {"int8": INT8}
"""By the value of the `quantization` option."""


@dataclass(frozen=True)
class QuantizedMatrix:
    """An [outputs, inputs] matrix in a quantized format. Nothing here rounds it a second time."""

    spec: QuantSpec
    integers: Tensor  # [outputs, groups, group_size] int8; the padding after the last input is 0
    scales: Tensor  # [outputs, groups]
    inputs: int
    dtype: torch.dtype  # the float type that the matrix stands for; a GPU's activations take this type

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.scales), self.inputs))

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, integers=self.integers[rows], scales=self.scales[rows])

    def slice_inputs(self, start: int, end: int) -> Self:
        """The columns from `start` up to `end`, which must not cut through a group."""
        size = self.spec.group_size
        if start % size or (end % size and end != self.inputs):
            raise ValueError(f"the inputs {start} to {end} cut through a group of {size} that share a scale")
        groups = slice(start // size, -(-end // size))
        return replace(
            self,
            integers=self.integers[:, groups].contiguous(),
            scales=self.scales[:, groups].contiguous(),
            inputs=end - start,
        )

    def to(self, device: torch.device, copy: bool = False) -> Self:
        return replace(self, integers=self.integers.to(device, copy=copy), scales=self.scales.to(device, copy=copy))

    def dequantize(self) -> Tensor:
        """The exact [outputs, inputs] float32 values. The result may not be contiguous."""
        return (self.integers * self.scales.float()[..., None]).flatten(1)[:, : self.inputs]

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Stacks the rows of matrices that have the same format and inputs."""
        integers = torch.cat([part.integers for part in parts])
        scales = torch.cat([part.scales for part in parts])
        return replace(parts[0], integers=integers, scales=scales)


def quantize(matrix: Tensor, spec: QuantSpec) -> QuantizedMatrix:
    """Rounds an [outputs, inputs] matrix to the nearest values that `spec` can hold, on the matrix's device.

    A group with a NaN or an infinity gets a scale that is not finite either, so the fault still shows in the output.
    """
    outputs, inputs = matrix.shape
    padding = -inputs % spec.group_size
    padded = pad(matrix, (0, padding)) if padding else matrix
    groups = padded.unflatten(1, (-1, spec.group_size))
    integers = groups.new_empty(groups.shape, dtype=torch.int8)
    scales = groups.new_empty(groups.shape[:2], dtype=spec.scale_dtype)

    max_integer = 2 ** (spec.bits - 1) - 1
    chunk_rows = max(1, _CPU_CHUNK_WEIGHTS // inputs if matrix.is_cpu else outputs // _GPU_CHUNKS)
    for start in range(0, outputs, chunk_rows):
        rows = slice(start, start + chunk_rows)
        values = groups[rows].to(torch.float32, copy=True)
        scales[rows] = values.abs().amax(2).div_(max_integer)
        divisors = scales[rows].to(torch.float32, copy=True).clamp_(min=_MIN_SCALE)
        integers[rows] = values.div_(divisors[..., None]).round_().clamp_(-max_integer, max_integer)
    return QuantizedMatrix(spec, integers, scales, inputs, matrix.dtype)

"""Quantized weights: small integers, with a scale and perhaps an offset for each group of a row's inputs.

Every file format is read into this one form, without rounding. A backend then packs it into its own layout.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import gcd
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP_SIZES = (16, 32, 64, 128)
"""A reader repeats the scales of a larger group, such as a whole row."""

FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""The values of 4-bit floats, doubled so that they are integers. The scale is halved to match."""

_BLOCK_SIZE = 256  # of a format with several groups to a block
_CPU_CHUNK_WEIGHTS = 1 << 18  # rounded at a time on a CPU, so that their float32 copies stay in cache
_GPU_CHUNKS = 8  # a GPU rounds a matrix in this many parts, which bounds the memory for the float32 copies
_MIN_SCALE = 1e-37  # keeps a group of zeros from dividing by zero


class Offset(Enum):
    """How a format shifts a group's weights."""

    NONE = auto()  # weight = scale * value
    FLOAT = auto()  # weight = scale * value - offset
    ZERO_POINT = auto()  # weight = scale * (value - zero point)


@dataclass(frozen=True)
class QuantSpec:
    """A format of quantized weights."""

    bits: int  # 2 to 6, or 8
    group_size: int  # consecutive inputs that share a scale; one of GROUP_SIZES
    scale_dtype: torch.dtype  # of scales and of float offsets: float16, bfloat16 or float32
    is_signed: bool = True  # the integers start at -2^(bits - 1), and not at 0; 8 bits are always signed
    offset: Offset = Offset.NONE
    # Above 1, as in GGUF's K-quants, a block of 256 inputs shares one float scale and one float offset. Each of its
    # groups multiplies those by small integers of its own.
    groups_per_block: int = 1
    levels: tuple[int, ...] | None = None  # the value that each unsigned 4-bit integer stands for, if not itself
    is_float8: bool = False  # each 8-bit integer holds the bits of a float8_e4m3fn value; such a format has no offset

    @property
    def block_size(self) -> int:
        return self.group_size * self.groups_per_block

    @property
    def min_integer(self) -> int:
        return -(1 << (self.bits - 1)) if self.is_signed else 0


INT8 = QuantSpec(bits=8, group_size=64, scale_dtype=torch.bfloat16)

QUANT_SPECS = {"int8": INT8}
"""By the value of the `quantization` option."""


@dataclass(frozen=True)
class QuantizedMatrix:
    """An [outputs, inputs] matrix in a quantized format. Nothing here rounds it a second time.

    Each integer takes a byte here, whatever its bits. The inputs are padded with zeros to whole blocks.
    """

    spec: QuantSpec
    integers: Tensor  # [outputs, groups, group_size] int8
    scales: Tensor  # [outputs, blocks]
    inputs: int
    dtype: torch.dtype  # the float type that the matrix stands for; a GPU's activations take this type
    offsets: Tensor | None = None  # [outputs, blocks] floats for Offset.FLOAT, and int8 for Offset.ZERO_POINT
    sub_scales: Tensor | None = None  # [outputs, groups] int8, if a block has several groups
    sub_offsets: Tensor | None = None  # the same, if there are also float offsets

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.scales), self.inputs))

    def check(self) -> None:
        """Raises unless the tensors are exactly those that the format calls for."""
        spec = self.spec
        outputs = len(self.scales)
        blocks = -(-self.inputs // spec.block_size)
        groups = blocks * spec.groups_per_block
        expected = {
            "integers": ((outputs, groups, spec.group_size), torch.int8),
            "scales": ((outputs, blocks), spec.scale_dtype),
        }
        if spec.offset is not Offset.NONE:
            expected["offsets"] = (outputs, blocks), spec.scale_dtype if spec.offset is Offset.FLOAT else torch.int8
        if spec.groups_per_block > 1:
            expected["sub_scales"] = (outputs, groups), torch.int8
            if spec.offset is Offset.FLOAT:
                expected["sub_offsets"] = expected["sub_scales"]
        actual = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in self._tensors().items()}
        has_known_sizes = spec.group_size in GROUP_SIZES and spec.block_size in (spec.group_size, _BLOCK_SIZE)
        if actual != expected or not has_known_sizes:
            raise TypeError(f"{spec} calls for the tensors {expected}, not {actual}")

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return self._map(lambda tensor: tensor[rows])

    def to(self, device: torch.device, copy: bool = False) -> Self:
        return self._map(lambda tensor: tensor.to(device, copy=copy))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Stacks the rows of matrices that have the same format and inputs."""
        tensors = [part._tensors() for part in parts]
        return parts[0]._with({name: torch.cat([of_part[name] for of_part in tensors]) for name in tensors[0]})

    def slice_inputs(self, start: int, end: int) -> Self:
        """The columns from `start` up to `end`. A cut inside a block or a group gives a format with smaller ones."""
        cuts = start, 0 if end == self.inputs else end
        block_size = self.spec.block_size
        if gcd(block_size, *cuts) < block_size:
            group_size = gcd(self.spec.group_size, *cuts)
            if group_size not in GROUP_SIZES:
                size = self.spec.group_size
                raise ValueError(f"the inputs {start} to {end} cut through a group of {size} that share a scale")
            return self._regroup(group_size).slice_inputs(start, end)
        blocks = slice(start // block_size, -(-end // block_size))
        num_blocks = self.scales.shape[1]
        sliced = self._map(lambda tensor: tensor.unflatten(1, (num_blocks, -1))[:, blocks].flatten(1, 2).contiguous())
        return replace(sliced, inputs=end - start)

    def dequantize(self) -> Tensor:
        """The exact [outputs, inputs] float32 values. The result may not be contiguous."""
        weights = self._values() * self._by_group(self.scales, self.sub_scales)[..., None]
        if self.offsets is not None and self.spec.offset is Offset.FLOAT:
            weights -= self._by_group(self.offsets, self.sub_offsets)[..., None]
        return weights.flatten(1)[:, : self.inputs]

    def _values(self) -> Tensor:
        """[outputs, groups, group_size] float32: what each scale multiplies."""
        if self.spec.is_float8:
            return self.integers.view(torch.float8_e4m3fn).float()
        if self.spec.levels is not None:
            levels = torch.tensor(self.spec.levels, dtype=torch.float32, device=self.integers.device)
            return levels[self.integers.int()]
        if self.offsets is not None and self.spec.offset is Offset.ZERO_POINT:
            return self.integers.float() - self.offsets[..., None]
        return self.integers.float()

    def _by_group(self, by_block: Tensor, factors: Tensor | None) -> Tensor:
        """[outputs, groups] float32: each group's scale or offset."""
        if factors is None:
            return by_block.float()
        return by_block.float().repeat_interleave(self.spec.groups_per_block, dim=1) * factors

    def _regroup(self, group_size: int) -> Self:
        """The same weights, in groups of a size that divides the present one, and with one group to a block."""
        scales = self.scales
        offsets = self.offsets
        if self.spec.groups_per_block > 1:
            scales = self._by_group(scales, self.sub_scales)
            offsets = None if offsets is None else self._by_group(offsets, self.sub_offsets)
        repeats = self.spec.group_size // group_size
        return replace(
            self,
            spec=replace(self.spec, group_size=group_size, groups_per_block=1, scale_dtype=scales.dtype),
            integers=self.integers.reshape(len(scales), -1, group_size),
            scales=scales.repeat_interleave(repeats, dim=1),
            offsets=None if offsets is None else offsets.repeat_interleave(repeats, dim=1),
            sub_scales=None,
            sub_offsets=None,
        )

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _with(self, tensors: dict[str, Tensor]) -> Self:
        return replace(self, **tensors)  # type: ignore[arg-type]

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self._with({name: function(tensor) for name, tensor in self._tensors().items()})


def quantize(matrix: Tensor, spec: QuantSpec) -> QuantizedMatrix:
    """Rounds an [outputs, inputs] matrix to the nearest values that one of `QUANT_SPECS` can hold, on its device.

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

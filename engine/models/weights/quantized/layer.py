"""One quantized layer's tensors, and the steps that every format's decoder shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.engine.models.weights.quantized.config import QuantConfig
from surefoot.kernels.quantization import GROUP_SIZES, Offset, QuantizedMatrix, QuantSpec
from surefoot.kernels.reordered import ReorderedMatrix

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_CHUNK_BYTES = 1 << 18  # unpacked at a time, so that the temporaries stay in cache


class BadLayerError(Exception):
    """A layer's tensors disagree with each other or with the config. The message says how."""


@dataclass(frozen=True)
class StoredLayer:
    """The tensors whose names share a layer's prefix, by the last part of their names."""

    tensors: Mapping[str, Tensor]
    config: QuantConfig

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def get(self, name: str, dtypes: Sequence[torch.dtype], shape: Sequence[int | None] | None = None) -> Tensor:
        """A tensor that must be there. None in `shape` stands for any size."""
        if name not in self:
            raise BadLayerError(f"it lacks the tensor {name}")
        tensor = self.tensors[name]
        if tensor.dtype not in dtypes:
            raise BadLayerError(f"its {name} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        if not tensor.numel() or (shape is not None and not _has_shape(tensor, shape)):
            raise self.misfit(name)
        return tensor

    def misfit(self, name: str) -> BadLayerError:
        shape = list(self.tensors[name].shape)
        return BadLayerError(f"its {name} has the shape {shape}, which does not fit its other tensors and the config")

    def bits(self, name: str, count: int, words: int) -> int:
        """The width at which `count` integers fill `words` 32-bit words of the tensor `name`."""
        fitting = [bits for bits in self.config.bits if ceil_div(count * bits, 32) == words]
        if len(fitting) != 1:
            raise self.misfit(name)
        return fitting[0]

    def block_shape(self, name: str, grid: Sequence[int], shape: Sequence[int]) -> tuple[int, int]:
        """The (outputs, inputs) that share each of a `grid` of scales. The last blocks may be partial."""
        outputs, inputs = shape
        if tuple(grid) in ((1, 1), (outputs, 1)):
            return outputs // grid[0], inputs
        fitting = [block for block in self.config.block_shapes if tuple(map(ceil_div, shape, block)) == tuple(grid)]
        if len(fitting) != 1:
            raise self.misfit(name)
        return fitting[0]

    def column_order(self, name: str, inputs: int, group_size: int) -> Tensor | None:
        """The inputs sorted by the group that the tensor `name` gives each. None if they are sorted already."""
        if group_size >= inputs or (name not in self and not self.config.needs_group_index):
            return None
        groups, order = self.get(name, [torch.int32, torch.int64], [inputs]).long().sort(stable=True)
        if (groups == -1).all():  # compressed-tensors' mark of an index that is not in use
            return None
        if not groups.equal(torch.arange(inputs) // group_size):
            raise BadLayerError(f"its {name} does not put {group_size} inputs in each group")
        return None if order.equal(torch.arange(inputs)) else order


def _has_shape(tensor: Tensor, shape: Sequence[int | None]) -> bool:
    if tensor.ndim != len(shape):
        return False
    return all(wanted in (None, size) for size, wanted in zip(tensor.shape, shape, strict=True))


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """[rows, words] -> a new [rows, fields] uint8 tensor. A word's first field is its lowest bits."""
    source = packed.contiguous().flatten().view(torch.uint8)
    if bits == 8:
        return source.clone().view(len(packed), -1)
    # Each byte is widened to an integer with a byte for each of its fields, which are then shifted into those.
    fields = source.new_empty(len(source), dtype={4: torch.int16, 2: torch.int32}[bits])
    mask = int.from_bytes(bytes([2**bits - 1]) * fields.itemsize)
    for chunk, wide in zip(source.split(_CHUNK_BYTES), fields.split(_CHUNK_BYTES), strict=True):
        wide.copy_(chunk)
        if bits == 2:
            wide |= wide << 12
        wide |= wide << (8 - bits)
        wide &= mask
    return fields.view(torch.uint8).view(len(packed), -1)


def to_signed(fields: Tensor, bits: int) -> Tensor:
    """Subtracts 2^(bits - 1) from uint8 fields in place, and returns them as int8."""
    return fields.sub_(1 << (bits - 1)).view(torch.int8)


def integer_matrix(
    fields: Tensor, zero_points: Tensor | None, bits: int, scales: Tensor, block: tuple[int, int], order: Tensor | None
) -> QuantizedMatrix:
    """The matrix scale * (field - zero point), from uint8 tensors that it may overwrite.

    The default zero point is 2^(bits - 1). A matrix that has no other is kept as signed integers, which run faster.
    """
    if order is not None:
        fields = torch.from_numpy(fields.numpy().take(order.numpy(), axis=1))  # several times as fast as torch
    if zero_points is None or (zero_points == 1 << (bits - 1)).all():
        matrix = build_matrix(to_signed(fields, bits), scales, block, bits=bits)
    elif bits == 8:
        matrix = build_matrix(to_signed(fields, bits), scales, block, to_signed(zero_points, bits), bits=bits)
    else:
        offsets = zero_points.view(torch.int8)
        matrix = build_matrix(fields.view(torch.int8), scales, block, offsets, bits=bits, is_signed=False)
    return matrix if order is None else ReorderedMatrix(**vars(matrix), order=order)


def build_matrix(
    integers: Tensor, scales: Tensor, block: tuple[int, int], zero_points: Tensor | None = None, **spec_fields: Any
) -> QuantizedMatrix:
    """`integers` is [outputs, inputs] int8. `scales` and `zero_points` are grids with an entry for each `block`."""
    if not scales.isfinite().all():
        raise BadLayerError("it has a scale that is not finite")
    outputs, inputs = integers.shape
    block_outputs, block_inputs = block
    group_size = max(GROUP_SIZES) if block_inputs >= inputs else gcd(block_inputs, max(GROUP_SIZES))
    block_of_row = torch.arange(outputs) // block_outputs
    block_of_group = torch.arange(0, inputs, group_size) // block_inputs

    def by_group(grid: Tensor) -> Tensor:
        return grid[:, block_of_group][block_of_row].contiguous()

    if padding := -inputs % group_size:
        integers = pad(integers, (0, padding))
    offset = Offset.NONE if zero_points is None else Offset.ZERO_POINT
    return QuantizedMatrix(
        QuantSpec(group_size=group_size, scale_dtype=scales.dtype, offset=offset, **spec_fields),
        integers.contiguous().view(outputs, -1, group_size),
        by_group(scales),
        inputs,
        dtype=torch.float16 if scales.dtype == torch.float16 else torch.bfloat16,
        offsets=None if zero_points is None else by_group(zero_points),
    )

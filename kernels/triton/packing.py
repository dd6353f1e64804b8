"""Packs a `QuantizedMatrix` at its true number of bits, in the order in which the GEMM reads it.

A row is cut into tiles of 128 inputs, and a tile into 8 slices of 16, which is the depth of a tensor core's product.
All that a row has for one tile makes a record of 32-bit words:

| Part | Words | Holds |
|---|---|---|
| low bits | 16 for 4 to 6 bits, 32 for 8 | Word i has input i of several slices, so one load serves them all. |
| 2-bit plane | 8 for 2, 3 and 6 bits | The integers' next two bits, in the inputs' order. |
| 1-bit plane | 4 for 3 and 5 bits | Their top bit. |
| factors | a few | Scales, offsets, sub-scales and sub-offsets, each in its own dtype. |

The records of 64 rows are interleaved word by word. Such a panel is one run of memory, which one program reads.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.kernels.quantization import Offset, QuantizedMatrix, QuantSpec
from surefoot.kernels.triton.launch import ceil_div

PANEL_ROWS = 64
TILE_INPUTS = 128
SLICE_INPUTS = 16
WORD_BYTES = 4

_CHUNK_WEIGHTS = 1 << 24  # packed at a time, which bounds the memory for their copies
_FLOAT8_NAN = 0x7F  # with either sign


@dataclass(frozen=True)
class RecordLayout:
    """A format as the kernels see it, which they take as a constexpr. A name that ends in `_at` is a byte offset."""

    bits: int
    low_bits: int  # 0, 4 or 8
    min_integer: int  # subtracted from each integer before it is packed, so that all are unsigned
    is_float8: bool
    has_levels: bool
    low_levels: int  # levels 0 to 7, as the bytes of an int64, each with 128 added
    high_levels: int  # levels 8 to 15
    group_size: int
    block_size: int
    scale_bytes: int
    scale_is_bfloat16: bool
    has_float_offsets: bool
    has_zero_points: bool
    has_sub_scales: bool
    two_bits_at: int
    one_bit_at: int
    scales_at: int
    offsets_at: int
    sub_scales_at: int
    sub_offsets_at: int
    words: int


def record_layout(spec: QuantSpec) -> RecordLayout:
    """Where each part of a record starts. `_records` writes them in this order."""
    has_sub_scales = spec.groups_per_block > 1
    has_float_offsets = spec.offset is Offset.FLOAT
    blocks = max(1, TILE_INPUTS // spec.block_size)  # a longer block's scale is repeated in each of its tiles
    sub_scale_bytes = TILE_INPUTS // spec.group_size if has_sub_scales else 0
    offset_bytes = {Offset.NONE: 0, Offset.FLOAT: spec.scale_dtype.itemsize, Offset.ZERO_POINT: 1}[spec.offset]
    low_bits = spec.bits & ~3
    plane_bytes = TILE_INPUTS // 8
    scales_at = spec.bits * plane_bytes
    offsets_at = scales_at + blocks * spec.scale_dtype.itemsize
    sub_scales_at = offsets_at + blocks * offset_bytes
    sub_offsets_at = sub_scales_at + sub_scale_bytes
    levels = bytes(level + 128 for level in spec.levels or ())
    return RecordLayout(
        bits=spec.bits,
        low_bits=low_bits,
        min_integer=0 if spec.is_float8 else spec.min_integer,
        is_float8=spec.is_float8,
        has_levels=spec.levels is not None,
        low_levels=int.from_bytes(levels[:8], "little", signed=True),
        high_levels=int.from_bytes(levels[8:], "little", signed=True),
        group_size=spec.group_size,
        block_size=spec.block_size,
        scale_bytes=spec.scale_dtype.itemsize,
        scale_is_bfloat16=spec.scale_dtype == torch.bfloat16,
        has_float_offsets=has_float_offsets,
        has_zero_points=spec.offset is Offset.ZERO_POINT,
        has_sub_scales=has_sub_scales,
        two_bits_at=low_bits * plane_bytes,
        one_bit_at=(spec.bits & ~1) * plane_bytes,
        scales_at=scales_at,
        offsets_at=offsets_at,
        sub_scales_at=sub_scales_at,
        sub_offsets_at=sub_offsets_at,
        words=ceil_div(sub_offsets_at + (sub_scale_bytes if has_float_offsets else 0), WORD_BYTES),
    )


@dataclass(frozen=True)
class PackedMatrix:
    """An [outputs, inputs] matrix on its device. The rows that fill its last panel are zeros."""

    layout: RecordLayout
    words: Tensor  # [panels, tiles, layout.words, PANEL_ROWS] int32
    position_table: Tensor  # [SLICE_INPUTS] int32: 0, 1, 2 and so on, for `dequantize_slice`
    inputs: int

    @property
    def padded_outputs(self) -> int:
        return len(self.words) * PANEL_ROWS


def pack(matrix: QuantizedMatrix, device: torch.device) -> PackedMatrix:
    """Packs a few panels at a time, on `device`."""
    outputs, inputs = matrix.shape
    layout = record_layout(matrix.spec)
    shape = ceil_div(outputs, PANEL_ROWS), ceil_div(inputs, TILE_INPUTS), layout.words, PANEL_ROWS
    words = torch.empty(shape, dtype=torch.int32, device=device)
    chunk_panels = ceil_div(_CHUNK_WEIGHTS, PANEL_ROWS * inputs)
    for first in range(0, len(words), chunk_panels):
        rows = slice(first * PANEL_ROWS, (first + chunk_panels) * PANEL_ROWS)
        records = _records(matrix[rows].to(device), layout)
        records = pad(records, (0, 0, 0, 0, 0, -len(records) % PANEL_ROWS))
        words[first : first + chunk_panels] = records.unflatten(0, (-1, PANEL_ROWS)).permute(0, 2, 3, 1)
    return PackedMatrix(layout, words, torch.arange(SLICE_INPUTS, dtype=torch.int32, device=device), inputs)


def _records(matrix: QuantizedMatrix, layout: RecordLayout) -> Tensor:
    """[rows, tiles, layout.words] int32."""
    tiles = ceil_div(matrix.inputs, TILE_INPUTS)

    def by_tile(values: Tensor, span: int) -> Tensor:
        """[rows, n] values, each of which covers `span` inputs -> [rows, tiles, bytes]."""
        per_tile = max(1, TILE_INPUTS // span)
        if span > TILE_INPUTS:
            values = values.repeat_interleave(span // TILE_INPUTS, dim=1)
        values = values[:, : tiles * per_tile]
        values = pad(values, (0, tiles * per_tile - values.shape[1]))
        return values.flatten().view(torch.uint8).view(len(values), tiles, -1)

    scales = matrix.scales
    if layout.is_float8:  # the kernels read a NaN's bits as a number, so its scale has to carry the fault
        is_nan = (matrix.integers & _FLOAT8_NAN) == _FLOAT8_NAN
        scales = scales.masked_fill(is_nan.reshape(*scales.shape, -1).any(2), torch.nan)

    unsigned = by_tile(matrix.integers.flatten(1), 1) + -layout.min_integer  # the sum wraps around
    parts = _integer_bytes(unsigned, layout)
    parts += [by_tile(values, layout.block_size) for values in (scales, matrix.offsets) if values is not None]
    sub_factors = matrix.sub_scales, matrix.sub_offsets
    parts += [by_tile(values, layout.group_size) for values in sub_factors if values is not None]
    records = torch.cat(parts, dim=2)
    return pad(records, (0, layout.words * WORD_BYTES - records.shape[2])).view(torch.int32)


def _integer_bytes(unsigned: Tensor, layout: RecordLayout) -> list[Tensor]:
    """[rows, tiles, TILE_INPUTS] uint8 -> the low bits and the planes of the format, each [rows, tiles, bytes]."""
    parts = []
    if layout.low_bits:
        slices_per_word = 32 // layout.low_bits
        by_word = unsigned.unflatten(2, (-1, slices_per_word, SLICE_INPUTS)).transpose(3, 4).flatten(2)
        parts.append(_pack_fields(by_word, layout.low_bits))
    if layout.bits & 2:
        parts.append(_pack_fields(unsigned >> layout.low_bits, 2))
    if layout.bits & 1:
        parts.append(_pack_fields(unsigned >> (layout.bits - 1), 1))
    return parts


def _pack_fields(values: Tensor, width: int) -> Tensor:
    """Packs the low `width` bits of each uint8 along the last dimension, the first value lowest."""
    fields = (values & ((1 << width) - 1)).unflatten(-1, (-1, 8 // width))
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=values.device)
    return torch.sum(fields << shifts, -1, dtype=torch.uint8)

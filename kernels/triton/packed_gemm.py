"""The GEMM and the row lookup for a `PackedMatrix` of any format.

Weights are dequantized in float32, rounded once to the activations' dtype, and multiplied on tensor cores.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import dot, downcast, program_id64
from surefoot.kernels.triton.launch import ceil_div, launch, no_spill_options, specializing, tile_size
from surefoot.kernels.triton.packing import PackedMatrix
from surefoot.kernels.triton.unpacking import PANEL_ROWS, SLICE_INPUTS, TILE_INPUTS, dequantize_slice


class _Schedule(NamedTuple):
    num_stages: int
    programs: int  # about as many as an H100 holds at once


_SCHEDULES = {16: _Schedule(4, 792), 32: _Schedule(4, 660), 64: _Schedule(3, 528)}  # by the rows of a tile
_INVARIANT_ROWS = 32
_FLOAT32_ROWS = 16
_MIN_SPLIT_TILES = 4  # a shorter loop would not fill its pipeline
_SUM_LANES = 512

# With fewer than 4 warps, Triton uses mma.sync on every GPU. It takes both operands from registers, where the weights
# are, and it is free of the hazard that Triton 3.6 has with Hopper's asynchronous products of registers.
_NUM_WARPS = 2


@triton.jit
def multiply_panel(
    x_rows: tl.tensor,  # [ROWS] pointers to rows of activations
    is_row: tl.tensor,  # [ROWS]
    words: tl.tensor,
    position_table: tl.tensor,
    panel: tl.tensor,  # int64
    inputs: tl.tensor,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """[PANEL_ROWS, ROWS] float32: a panel times the rows, over some of its tiles. The warps divide the panel's rows."""
    lane = tl.arange(0, PANEL_ROWS)
    tiles = tl.cdiv(inputs, TILE_INPUTS)
    positions = tl.load(position_table + tl.arange(0, SLICE_INPUTS))
    sums = tl.zeros([PANEL_ROWS, x_rows.shape[0]], tl.float32)
    for tile in range(first_tile, end_tile):
        records = words + (panel * tiles + tile) * (LAYOUT.words * PANEL_ROWS) + lane
        for first in tl.static_range(0, TILE_INPUTS, SLICE_INPUTS):
            cols = tile * TILE_INPUTS + first + tl.arange(0, SLICE_INPUTS)
            x_slice = tl.load(x_rows[None, :] + cols[:, None], is_row[None, :] & (cols < inputs)[:, None], 0.0)
            sums = dot(downcast(dequantize_slice(records, positions, first, LAYOUT), x_rows), x_slice, sums)
    return sums


def panel_options(row_tile: int) -> dict[str, int]:
    """The launch options of a kernel that calls `multiply_panel` on this many rows."""
    return {"num_stages": _SCHEDULES[row_tile].num_stages, **no_spill_options(_NUM_WARPS)}


@specializing("out", "x", "words", "inputs")
def packed_gemm_kernel(
    out: tl.tensor,  # [splits, rows, padded outputs] float32
    x: tl.tensor,  # [rows, inputs]
    words: tl.tensor,
    position_table: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    split_tiles: tl.tensor,
    ROWS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Multiplies one panel by ROWS rows of x, over one split of the inputs."""
    row = program_id64(0) * ROWS + tl.arange(0, ROWS)
    panel = program_id64(1)
    split = tl.program_id(2)
    first_tile = split * split_tiles
    end_tile = tl.minimum(first_tile + split_tiles, tl.cdiv(inputs, TILE_INPUTS))
    sums = multiply_panel(
        x + row * inputs, row < rows, words, position_table, panel, inputs, first_tile, end_tile, LAYOUT
    )
    lane = tl.arange(0, PANEL_ROWS)
    out_row = (split * rows + row) * tl.num_programs(1) * PANEL_ROWS
    tl.store(out + out_row[None, :] + (panel * PANEL_ROWS + lane)[:, None], sums, (row < rows)[None, :])


@specializing("out", "parts", "width")
def sum_splits_kernel(
    out: tl.tensor, parts: tl.tensor, splits: tl.tensor, width: tl.tensor, LANES: tl.constexpr
) -> None:
    """Adds [splits, rows, width] up to [rows, width], in the splits' order."""
    cols = tl.program_id(1) * LANES + tl.arange(0, LANES)
    row = program_id64(0)
    total = tl.zeros([LANES], tl.float32)
    for split in tl.range(splits, num_stages=4):
        total += tl.load(parts + (split * tl.num_programs(0) + row) * width + cols, cols < width, 0.0)
    tl.store(out + row * width + cols, total, cols < width)


@specializing("out", "words", "inputs")
def unpack_kernel(
    out: tl.tensor,  # [rows, inputs]
    words: tl.tensor,
    position_table: tl.tensor,
    ids: tl.tensor,  # [rows] the matrix's row for each of `out`; None for all, in order
    rows: tl.tensor,
    inputs: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """Dequantizes one tile of PANEL_ROWS rows."""
    row = program_id64(0) * PANEL_ROWS + tl.arange(0, PANEL_ROWS)
    tile = tl.program_id(1)
    source = row if ids is None else tl.load(ids + row, row < rows, 0)
    record = source // PANEL_ROWS * tl.num_programs(1) + tile
    records = words + record * (LAYOUT.words * PANEL_ROWS) + source % PANEL_ROWS
    positions = tl.load(position_table + tl.arange(0, SLICE_INPUTS))
    for first in tl.static_range(0, TILE_INPUTS, SLICE_INPUTS):
        cols = tile * TILE_INPUTS + first + tl.arange(0, SLICE_INPUTS)
        weights = downcast(dequantize_slice(records, positions, first, LAYOUT), out)
        tl.store(out + row[:, None] * inputs + cols[None, :], weights, (row < rows)[:, None] & (cols < inputs)[None, :])


def packed_gemm(x: Tensor, matrix: PackedMatrix, batch_invariant: bool) -> Tensor:
    """x @ matrix.T as [rows, padded outputs] float32.

    A layer with too few panels to fill the GPU is also split along its inputs. With `batch_invariant`, neither the
    splits nor the tile's shape depend on the number of rows.
    """
    rows, inputs = x.shape
    panels, tiles = matrix.words.shape[:2]
    if x.dtype == torch.float32:
        row_tile = _FLOAT32_ROWS
    elif batch_invariant:
        row_tile = _INVARIANT_ROWS
    else:
        row_tile = tile_size(rows, min(_SCHEDULES), max(_SCHEDULES))
    row_tiles = ceil_div(rows, row_tile)
    unsplit_programs = panels if batch_invariant else panels * max(1, row_tiles)
    most_splits = max(1, min(_SCHEDULES[row_tile].programs // unsplit_programs, tiles // _MIN_SPLIT_TILES))
    split_tiles = ceil_div(tiles, most_splits)
    splits = ceil_div(tiles, split_tiles)

    parts = x.new_empty((splits, rows, matrix.padded_outputs), dtype=torch.float32)
    launch(
        packed_gemm_kernel,
        (row_tiles, panels, splits),
        *(parts, x, matrix.words, matrix.position_table, rows, inputs, split_tiles),
        ROWS=row_tile,
        LAYOUT=matrix.layout,
        **panel_options(row_tile),
    )
    return parts[0] if splits == 1 else _sum_splits(parts)


def _sum_splits(parts: Tensor) -> Tensor:
    splits, rows, width = parts.shape
    out = parts.new_empty((rows, width))
    launch(sum_splits_kernel, (rows, ceil_div(width, _SUM_LANES)), out, parts, splits, width, LANES=_SUM_LANES)
    return out


def unpack(matrix: PackedMatrix, ids: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The rows `ids` as a dense matrix. Without `ids` it has every row, the padding included."""
    rows = matrix.padded_outputs if ids is None else len(ids)
    out = matrix.words.new_empty((rows, matrix.inputs), dtype=dtype)
    launch(
        unpack_kernel,
        (ceil_div(rows, PANEL_ROWS.value), matrix.words.shape[1]),
        *(out, matrix.words, matrix.position_table, ids, rows, matrix.inputs),
        LAYOUT=matrix.layout,
        **no_spill_options(4),
    )
    return out

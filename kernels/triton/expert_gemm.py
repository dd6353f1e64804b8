"""The grouped GEMM: each tile of pairs times its own expert's matrix, which is dense or packed in any format."""

from collections.abc import Hashable

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.experts import IrregularExpertsError
from surefoot.kernels.quantization import QuantizedMatrix
from surefoot.kernels.triton import packing
from surefoot.kernels.triton.arithmetic import dot, program_id64
from surefoot.kernels.triton.expert_tiles import ExpertTiles
from surefoot.kernels.triton.launch import ceil_div, launch, no_spill_options, specializing
from surefoot.kernels.triton.packed_gemm import multiply_panel, panel_options
from surefoot.kernels.triton.unpacking import PANEL_ROWS, TILE_INPUTS
from surefoot.kernels.weights import LinearWeight

_DENSE_TILE_BYTES = tl.constexpr(128)  # of each row of weights at a time, which is a cache line
_DENSE_STAGES = 4


@triton.jit
def _multiply_dense_panel(x_rows: tl.tensor, is_row: tl.tensor, weights: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """As `multiply_panel`, for [PANEL_ROWS, inputs] dense weights."""
    depth: tl.constexpr = _DENSE_TILE_BYTES * 8 // weights.dtype.element_ty.primitive_bitwidth
    weight_rows = weights + tl.arange(0, PANEL_ROWS) * inputs
    sums = tl.zeros([PANEL_ROWS, x_rows.shape[0]], tl.float32)
    for first in range(0, inputs, depth):
        cols = first + tl.arange(0, depth)
        weight_tile = tl.load(weight_rows[:, None] + cols[None, :], (cols < inputs)[None, :], 0.0)
        x_tile = tl.load(x_rows[None, :] + cols[:, None], is_row[None, :] & (cols < inputs)[:, None], 0.0)
        sums = dot(weight_tile, x_tile, sums)
    return sums


@specializing("out", "x", "weights", "biases", "inputs")
def expert_gemm_kernel(
    out: tl.tensor,  # [pairs, padded outputs] float32
    x: tl.tensor,  # [pairs / pairs_per_row, inputs]
    weights: tl.tensor,  # this and the next two are the fields of ExpertStack
    biases: tl.tensor,
    position_table: tl.tensor,
    tile_experts: tl.tensor,  # this and the next two are the fields of ExpertTiles
    tile_sizes: tl.tensor,
    tile_pairs: tl.tensor,
    pairs_per_row: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    LAYOUT: tl.constexpr,  # None for dense weights
) -> None:
    """Multiplies one panel of an expert by a tile of its pairs.

    There is no split-K, so for a given ROWS each output is summed in one order, whichever pairs share its tile.
    """
    tile = program_id64(0)
    size = tl.load(tile_sizes + tile)
    if size == 0:
        return
    is_pair = tl.arange(0, ROWS) < size
    pair = tl.load(tile_pairs + tile * ROWS + tl.arange(0, ROWS), is_pair, 0)
    x_rows = x + (pair // pairs_per_row).to(tl.int64) * inputs
    # Panels are numbered through the whole stack, which may have more than 2^31 weights.
    panel = tl.load(tile_experts + tile).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    if LAYOUT is None:
        sums = _multiply_dense_panel(x_rows, is_pair, weights + panel * PANEL_ROWS * inputs, inputs)
    else:
        tiles = tl.cdiv(inputs, TILE_INPUTS)
        sums = multiply_panel(x_rows, is_pair, weights, position_table, panel, inputs, 0, tiles, LAYOUT)
    lane = tl.arange(0, PANEL_ROWS)
    if biases is not None:
        sums += tl.load(biases + panel * PANEL_ROWS + lane)[:, None]
    out_rows = out + (pair.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * PANEL_ROWS
    tl.store(out_rows[None, :] + lane[:, None], sums, is_pair[None, :])


def _kind(weight: LinearWeight) -> Hashable:
    """What the matrices of a stack must have in common."""
    return weight.format, weight.matrix.dtype, weight.matrix.shape, weight.bias is None


class ExpertStack:
    """One matrix of each of `count` experts, in one buffer, which is filled an expert at a time.

    Each must have the shape and the format of `like`. The `int8` option's weights are packed as any other format is.
    """

    def __init__(self, like: LinearWeight, count: int, device: torch.device) -> None:
        self.inputs = like.inputs
        self.dtype = like.matrix.dtype
        self._kind = _kind(like)
        self._panels = ceil_div(like.outputs, packing.PANEL_ROWS)
        padded_outputs = self._panels * packing.PANEL_ROWS
        self._biases = None if like.bias is None else torch.zeros((count, padded_outputs), device=device)
        self._layout = None
        self._position_table = None
        if isinstance(like.matrix, QuantizedMatrix):
            packed = packing.pack(like.matrix, device)
            self._layout = packed.layout
            self._position_table = packed.position_table
            self._weights = packed.words.new_empty((count, *packed.words.shape))
        else:
            self._weights = torch.zeros((count, padded_outputs, like.inputs), dtype=self.dtype, device=device)

    def put(self, index: int, weight: LinearWeight) -> None:
        if _kind(weight) != self._kind:
            raise IrregularExpertsError
        if isinstance(weight.matrix, QuantizedMatrix):
            self._weights[index] = packing.pack(weight.matrix, self._weights.device).words
        else:
            self._weights[index, : weight.outputs].copy_(weight.matrix)
        if self._biases is not None and weight.bias is not None:
            self._biases[index, : weight.outputs].copy_(weight.bias)

    def multiply(self, x: Tensor, tiles: ExpertTiles, pairs_per_row: int) -> Tensor:
        """Returns [pairs, outputs and padding] float32, in which a pair that is in no tile may have anything.

        Pair p reads row p // pairs_per_row of `x`.
        """
        num_tiles, tile_rows = tiles.pairs.shape
        out = x.new_empty((tiles.num_pairs, self._panels * packing.PANEL_ROWS), dtype=torch.float32)
        dense_options = {"num_stages": _DENSE_STAGES, **no_spill_options(4)}
        launch(
            expert_gemm_kernel,
            (num_tiles, self._panels),
            *(out, x, self._weights, self._biases, self._position_table),
            *(tiles.experts, tiles.sizes, tiles.pairs, pairs_per_row, self.inputs),
            ROWS=tile_rows,
            LAYOUT=self._layout,
            **(dense_options if self._layout is None else panel_options(tile_rows)),
        )
        return out

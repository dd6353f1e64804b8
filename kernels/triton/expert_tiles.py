"""Groups a pass's rows by expert, on the device.

A pair is a row and one of its routed experts, and is numbered row * top_k + place. A tile is some pairs of one expert.
Only the experts in use get tiles, so only their weights are read.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.launch import WARP_SIZE, launch, specializing, tile_size

NOT_HELD = tl.constexpr(-1)
"""In place of an expert's index in the stack, marks one that is not there."""

_LANES = 512  # pairs at a time


class ExpertTiles(NamedTuple):
    """The lists are as long as their worst case. The tiles that are left over have the size 0."""

    experts: Tensor  # [most tiles] int32: each tile's expert, by its index in the stack
    sizes: Tensor  # [most tiles] int32
    pairs: Tensor  # [most tiles, tile rows] int32, filled up to each tile's size
    num_pairs: int


@triton.jit
def _stack_index(
    pair: tl.tensor,
    ids: tl.tensor,
    stack_indices: tl.tensor,
    num_pairs: tl.tensor,
    TOP_K: tl.constexpr,
    CHOSEN: tl.constexpr,
) -> tl.tensor:
    """The index in the stack of each pair's expert, or NOT_HELD."""
    expert = tl.load(ids + pair // TOP_K * CHOSEN + pair % TOP_K, pair < num_pairs, 0)
    return tl.load(stack_indices + expert, pair < num_pairs, NOT_HELD)


@specializing()
def expert_tiles_kernel(
    tile_experts: tl.tensor,  # this and the next two are outputs; see ExpertTiles
    tile_sizes: tl.tensor,
    tile_pairs: tl.tensor,
    ids: tl.tensor,  # [rows, CHOSEN], of which the first TOP_K are routed
    stack_indices: tl.tensor,  # [experts] int32
    num_pairs: tl.tensor,
    tile_rows: tl.tensor,
    TOP_K: tl.constexpr,
    CHOSEN: tl.constexpr,
    STACK_TILE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Fills one tile. Each program counts every expert's pairs to find which tile it is, so none waits for another."""
    tile = tl.program_id(0)
    lanes = tl.arange(0, LANES)
    counts = tl.zeros([STACK_TILE], tl.int32)
    for first in range(0, num_pairs, LANES):
        index = _stack_index(first + lanes, ids, stack_indices, num_pairs, TOP_K, CHOSEN)
        counts += tl.histogram(index, STACK_TILE, index != NOT_HELD)
    tiles = (counts + tile_rows - 1) // tile_rows
    is_earlier = tl.cumsum(tiles) <= tile  # whether all of an expert's tiles come before this one
    expert = tl.sum(is_earlier.to(tl.int32))
    skipped = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * tile_rows  # its pairs that are in earlier tiles
    count = tl.sum(tl.where(tl.arange(0, STACK_TILE) == expert, counts, 0))
    size = tl.minimum(tl.maximum(count - skipped, 0), tile_rows)
    tl.store(tile_experts + tile, expert)
    tl.store(tile_sizes + tile, size)

    next_place = -skipped
    for first in range(0, tl.where(size > 0, num_pairs, 0), LANES):
        is_own = _stack_index(first + lanes, ids, stack_indices, num_pairs, TOP_K, CHOSEN) == expert
        place = next_place + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(tile_pairs + tile * tile_rows + place, first + lanes, is_own & (place >= 0) & (place < size))
        next_place += tl.sum(is_own.to(tl.int32))


def list_tiles(ids: Tensor, top_k: int, stack_indices: Tensor, num_stacked: int, tile_rows: int) -> ExpertTiles:
    """Lists the tiles for the [rows, num_chosen] result of `route`. `stack_indices` has each expert's, by its id."""
    rows, num_chosen = ids.shape
    num_pairs = rows * top_k
    most_tiles = min(num_pairs, num_pairs // tile_rows + num_stacked)  # only an expert's last tile can be part empty
    tiles = ExpertTiles(
        experts=ids.new_empty(most_tiles, dtype=torch.int32),
        sizes=ids.new_empty(most_tiles, dtype=torch.int32),
        pairs=ids.new_empty((most_tiles, tile_rows), dtype=torch.int32),
        num_pairs=num_pairs,
    )
    launch(
        expert_tiles_kernel,
        (most_tiles,),
        *(tiles.experts, tiles.sizes, tiles.pairs, ids, stack_indices, num_pairs, tile_rows),
        TOP_K=top_k,
        CHOSEN=num_chosen,
        STACK_TILE=tile_size(num_stacked, WARP_SIZE),
        LANES=_LANES,
    )
    return tiles

"""What the delta rule's kernels share: the layer's sizes, and where each sequence of a pass is.

A step is one token that a state goes through: either a row of the pass, or an accepted draft token from the ring. Steps
have rows in a scratch buffer, laid out as the ring's are, with room for `max_unconfirmed` before each sequence's own.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from surefoot.kernels.paging import BLOCK_SIZE, NO_SNAPSHOT
from surefoot.kernels.recurrent import DeltaRuleSpec
from surefoot.kernels.triton.launch import tile_size

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_NO_SNAPSHOT = tl.constexpr(NO_SNAPSHOT)


@dataclass(frozen=True)
class DeltaShape:
    """The sizes of a `DeltaRuleSpec`, which the kernels take as a constexpr. A name that ends in `_at` is a column."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    key_tile: int  # key_dim, rounded up to a power of two
    value_tile: int
    taps: int
    tiles_key_heads: bool
    max_unconfirmed: int
    ring_length: int
    output_width: int
    ring_width: int
    keys_at: int  # in a row of the ring, which starts with the queries
    values_at: int
    conv_channels: int  # and so where b starts


def delta_shape(spec: DeltaRuleSpec) -> DeltaShape:
    key_width = spec.key_heads * spec.key_dim
    return DeltaShape(
        key_heads=spec.key_heads,
        value_heads=spec.value_heads,
        key_dim=spec.key_dim,
        value_dim=spec.value_dim,
        key_tile=tile_size(spec.key_dim),
        value_tile=tile_size(spec.value_dim),
        taps=spec.taps,
        tiles_key_heads=spec.tiles_key_heads,
        max_unconfirmed=spec.max_unconfirmed,
        ring_length=spec.ring_length,
        output_width=spec.output_width,
        ring_width=spec.ring_width,
        keys_at=key_width,
        values_at=2 * key_width,
        conv_channels=spec.conv_channels,
    )


@triton.jit
def locate(
    query_start: tl.tensor, positions: tl.tensor, slots: tl.tensor, num_states: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The slot and the first row of this program's sequence, and the positions at which its rows start and end.

    Both positions are 0 for padding.
    """
    first_row = tl.load(query_start + tl.program_id(0))
    rows = tl.load(query_start + tl.program_id(0) + 1) - first_row
    slot = tl.load(slots + first_row, rows > 0, num_states)
    start = tl.load(positions + first_row, slot < num_states, 0)
    return slot, first_row, start, tl.where(slot < num_states, start + rows, 0)


@triton.jit
def saved_span(
    slot: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    saved_positions: tl.tensor,
    confirmed_lengths: tl.tensor,
    has_confirmed_lengths: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The position of the sequence's saved state before the pass, and after it."""
    # The clamp changes nothing in a valid pass. In any other it keeps the steps within their scratch.
    saved = tl.load(saved_positions + slot, start > 0, 0)
    saved = tl.minimum(tl.maximum(saved, start - SHAPE.max_unconfirmed), start)
    confirmed = tl.load(confirmed_lengths + tl.program_id(0), has_confirmed_lengths != 0, end)
    return saved, tl.maximum(tl.minimum(confirmed, end), saved)


@triton.jit
def step_rows(
    steps: tl.tensor, position: tl.tensor, first_row: tl.tensor, start: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Pointers to the scratch's rows for these positions of this program's sequence."""
    return steps + ((tl.program_id(0) + 1) * SHAPE.max_unconfirmed + first_row + position - start) * SHAPE.ring_width


@triton.jit
def snapshot_after(
    position: tl.tensor, slot: tl.tensor, confirmed: tl.tensor, snapshot_table: tl.tensor, table_width: tl.tensor
) -> tl.tensor:
    """The snapshot to take after the token at each position, or a negative number. A width of 0 stands for no table."""
    ends_block = (position % _BLOCK_SIZE == _BLOCK_SIZE - 1) & (position < confirmed) & (table_width > 0)
    return tl.load(snapshot_table + slot * table_width + position // _BLOCK_SIZE, ends_block, _NO_SNAPSHOT)

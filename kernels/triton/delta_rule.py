"""The gated delta rule, in three launches: the steps' inputs, the recurrence, and the outputs.

The recurrence takes one token at a time, in prefill too. A chunked form would use tensor cores, but its sums would
depend on where the chunks begin. A state is [value_heads, value_dim, key_dim].
"""

import triton.language as tl
from torch import Tensor

from surefoot.kernels.recurrent import DeltaRule, DeltaRuleSpec
from surefoot.kernels.triton.delta_layout import delta_shape, locate, saved_span, snapshot_after, step_rows
from surefoot.kernels.triton.delta_tokens import delta_inputs_kernel, delta_outputs_kernel
from surefoot.kernels.triton.launch import ceil_div, launch, no_spill_options, specializing, tile_size
from surefoot.kernels.types import PagedBatch

_STRIP_FLOATS = 2048  # of a state, for each program: one sequence with 32 heads of 128 by 128 makes 256 programs
_TOKENS = 8  # in a tile of the other two kernels
_MAX_TOKEN_PROGRAMS = 16  # for one head of a sequence, as the host's bound on its tokens may be far too high
_RING_LANES = 128


@specializing("out", "steps", "states", "snapshot_states")
def delta_rule_kernel(
    out: tl.tensor,  # [tokens, output_width]
    steps: tl.tensor,  # from delta_inputs_kernel
    states: tl.tensor,
    snapshot_states: tl.tensor,
    snapshot_table: tl.tensor,
    table_width: tl.tensor,
    query_start: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    num_states: tl.tensor,
    saved_positions: tl.tensor,
    confirmed_lengths: tl.tensor,
    has_confirmed_lengths: tl.tensor,  # not a constexpr, so that the target and a drafter's prefill need no more builds
    SHAPE: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    """Takes STRIP value dimensions of one head's state through a sequence's steps, in registers.

    The value dimensions do not bear on each other. Every step runs the same code, whether it is from the ring or from
    the pass and whether it is saved or not, so it has the same bits in any pass.
    """
    slot, first_row, start, end = locate(query_start, positions, slots, num_states)
    if end == 0:
        return
    saved, confirmed = saved_span(slot, start, end, saved_positions, confirmed_lengths, has_confirmed_lengths, SHAPE)
    head = tl.program_id(1)
    key_head = head % SHAPE.key_heads if SHAPE.tiles_key_heads else head // (SHAPE.value_heads // SHAPE.key_heads)
    key_dims = tl.arange(0, SHAPE.key_tile)[None, :]
    value_dims = tl.program_id(2) * STRIP + tl.arange(0, STRIP)[:, None]
    is_key = key_dims < SHAPE.key_dim
    is_value = value_dims < SHAPE.value_dim
    is_state = is_key & is_value
    key_cols = key_head * SHAPE.key_dim + key_dims
    value_cols = head * SHAPE.value_dim + value_dims
    state_floats: tl.constexpr = SHAPE.output_width * SHAPE.key_dim
    offsets = value_cols * SHAPE.key_dim + key_dims

    state = tl.load(states + slot * state_floats + offsets, is_state & (saved > 0), 0.0)
    for index in tl.range(end - saved, num_stages=3):
        position = saved + index
        step = step_rows(steps, position, first_row, start, SHAPE)
        query = tl.load(step + key_cols, is_key, 0.0)
        key = tl.load(step + SHAPE.keys_at + key_cols, is_key, 0.0)
        value = tl.load(step + SHAPE.values_at + value_cols, is_value, 0.0)
        beta = tl.load(step + SHAPE.conv_channels + head)
        state *= tl.load(step + SHAPE.conv_channels + SHAPE.value_heads + head)
        state += (value - tl.sum(state * key, 1, keep_dims=True)) * beta * key
        output = tl.sum(state * query, 1, keep_dims=True)
        out_row = out + (first_row + position - start) * SHAPE.output_width
        tl.store(out_row + value_cols, output, is_value & (position >= start))

        if position + 1 == confirmed:
            tl.store(states + slot * state_floats + offsets, state, is_state)
        snapshot = snapshot_after(position, slot, confirmed, snapshot_table, table_width)
        if snapshot >= 0:
            tl.store(snapshot_states + snapshot * state_floats + offsets, state, is_state)


class TritonDeltaRule(DeltaRule):
    """Gives zeros for padding."""

    def __init__(self, spec: DeltaRuleSpec, state_floats: int, num_states: int, num_snapshots: int) -> None:
        super().__init__(spec, state_floats, num_states, num_snapshots)
        self._shape = shape = delta_shape(spec)
        self._strip = tile_size(_STRIP_FLOATS // shape.key_tile, largest=shape.value_tile)

    def __call__(self, x: Tensor, batch: PagedBatch) -> Tensor:
        spec = self.spec
        x = x.contiguous()
        num_seqs = len(batch.query_bounds)
        query_bound = max(batch.query_bounds, default=0)
        steps = x.new_empty((len(x) + num_seqs * spec.max_unconfirmed, spec.ring_width))
        out = x.new_zeros((len(x), spec.output_width))

        # A tensor that the batch lacks is replaced by one of the same type, which is not read.
        table = batch.snapshot_table
        snapshots = (batch.slots, 0) if table is None else (table, table.shape[1])
        lengths = batch.confirmed_lengths
        confirmed = (batch.slots, 0) if lengths is None else (lengths.contiguous(), 1)
        sequences = batch.query_start, batch.positions, batch.slots, self.num_states, self.saved_positions, *confirmed

        def token_grid(most_tokens: int) -> tuple[int, int, int]:
            return num_seqs, spec.value_heads, min(ceil_div(most_tokens, _TOKENS), _MAX_TOKEN_PROGRAMS)

        launch(
            delta_inputs_kernel,
            token_grid(query_bound),
            *(steps, x, self.ring, self.snapshot_inputs, spec.conv, spec.decay_rates, spec.decay_biases),
            *(*snapshots, *sequences),
            SHAPE=self._shape,
            TOKENS=_TOKENS,
            **no_spill_options(4),
        )
        launch(
            delta_rule_kernel,
            (num_seqs, spec.value_heads, ceil_div(spec.value_dim, self._strip)),
            *(out, steps, self.states, self.snapshot_states, *snapshots, *sequences),
            SHAPE=self._shape,
            STRIP=self._strip,
            **no_spill_options(4),
        )
        launch(
            delta_outputs_kernel,
            token_grid(query_bound),
            *(out, x, self.ring, *spec.norm, *sequences),
            SHAPE=self._shape,
            TOKENS=_TOKENS,
            LANES=_RING_LANES,
            **no_spill_options(4),
        )
        return out

"""The parts of the delta rule that take all tokens at once: what comes before the recurrence, and what follows it.

In both kernels a program has one sequence, one value head, and every so many tiles of TOKENS tokens. In the first, it
also has the key head of the same number, if there is one.
"""

import triton
import triton.language as tl

from surefoot.kernels.recurrent import L2_NORM_EPS
from surefoot.kernels.triton.delta_layout import locate, saved_span, snapshot_after, step_rows
from surefoot.kernels.triton.launch import specializing

_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)
_SOFTPLUS_IS_LINEAR = tl.constexpr(20.0)  # from here on, in float32


@triton.jit
def _input_rows(x: tl.tensor, ring: tl.tensor, position: tl.tensor, start: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Pointers to the inputs at these positions, without z. `x` and `ring` start at the sequence's own rows."""
    new = x + (position - start) * (SHAPE.output_width + SHAPE.ring_width) + SHAPE.output_width
    return tl.where(position >= start, new, ring + position % SHAPE.ring_length * SHAPE.ring_width)


@triton.jit
def _convolve(
    x: tl.tensor,
    ring: tl.tensor,
    conv: tl.tensor,
    snapshot_inputs: tl.tensor,
    position: tl.tensor,  # [TOKENS, 1]
    snapshot: tl.tensor,  # [TOKENS, 1]
    start: tl.tensor,
    end: tl.tensor,
    channel: tl.tensor,  # [1, tile]
    is_channel: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """The convolution and SiLU. The inputs that it reads are also those that a snapshot needs, so it saves them."""
    sums = tl.zeros([position.shape[0], channel.shape[1]], tl.float32)
    for tap in range(SHAPE.taps):
        earlier = position - (SHAPE.taps - 1 - tap)
        is_input = (earlier >= 0) & (position < end) & is_channel
        inputs = tl.load(_input_rows(x, ring, earlier, start, SHAPE) + channel, is_input, 0.0)
        sums += inputs * tl.load(conv + tap * SHAPE.conv_channels + channel, is_channel, 0.0)
        kept = snapshot_inputs + (snapshot * (SHAPE.taps - 1) + tap - 1) * SHAPE.conv_channels
        tl.store(kept + channel, inputs, (snapshot >= 0) & (tap > 0) & is_channel)
    return sums * tl.sigmoid(sums)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + exp(x)). The last factor undoes the rounding of the sum, which would swamp a slow decay."""
    power = tl.exp(x)
    total = 1 + power
    return tl.where(x > _SOFTPLUS_IS_LINEAR, x, tl.where(total == 1, power, tl.log(total) * (power / (total - 1))))


@specializing("steps", "x", "ring", "snapshot_inputs", "conv")
def delta_inputs_kernel(
    steps: tl.tensor,  # out: each step's q, k and v, then its beta and its decay for each value head
    x: tl.tensor,
    ring: tl.tensor,
    snapshot_inputs: tl.tensor,
    conv: tl.tensor,
    decay_rates: tl.tensor,
    decay_biases: tl.tensor,
    snapshot_table: tl.tensor,
    table_width: tl.tensor,
    query_start: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    num_states: tl.tensor,
    saved_positions: tl.tensor,
    confirmed_lengths: tl.tensor,
    has_confirmed_lengths: tl.tensor,
    SHAPE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Prepares each step from the saved state to the end of the pass, and gives each new snapshot its last inputs."""
    slot, first_row, start, end = locate(query_start, positions, slots, num_states)
    saved, confirmed = saved_span(slot, start, end, saved_positions, confirmed_lengths, has_confirmed_lengths, SHAPE)
    head = tl.program_id(1)
    x += first_row * (SHAPE.output_width + SHAPE.ring_width)
    ring += slot * (SHAPE.ring_length * SHAPE.ring_width)
    key_dims = tl.arange(0, SHAPE.key_tile)[None, :]
    value_dims = tl.arange(0, SHAPE.value_tile)[None, :]
    for first in range(saved + tl.program_id(2) * TOKENS, end, tl.num_programs(2) * TOKENS):
        position = first + tl.arange(0, TOKENS)[:, None].to(tl.int64)
        is_step = position < end
        snapshot = snapshot_after(position, slot, confirmed, snapshot_table, table_width)
        out = step_rows(steps, position, first_row, start, SHAPE)
        for part in range(tl.where(head < SHAPE.key_heads, 2, 0)):  # the query, and then the key
            key_cols = part * SHAPE.keys_at + head * SHAPE.key_dim + key_dims
            is_key = key_dims < SHAPE.key_dim
            key = _convolve(x, ring, conv, snapshot_inputs, position, snapshot, start, end, key_cols, is_key, SHAPE)
            key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + _L2_NORM_EPS)
            tl.store(out + key_cols, key * tl.where(part == 0, SHAPE.key_dim**-0.5, 1.0), is_step & is_key)
        cols = SHAPE.values_at + head * SHAPE.value_dim + value_dims
        is_value = value_dims < SHAPE.value_dim
        value = _convolve(x, ring, conv, snapshot_inputs, position, snapshot, start, end, cols, is_value, SHAPE)
        tl.store(out + cols, value, is_step & is_value)

        b_at = SHAPE.conv_channels + head
        a_at = b_at + SHAPE.value_heads
        inputs = _input_rows(x, ring, position, start, SHAPE)
        tl.store(out + b_at, tl.sigmoid(tl.load(inputs + b_at, is_step, 0.0)), is_step)
        a = tl.load(inputs + a_at, is_step, 0.0) + tl.load(decay_biases + head)
        tl.store(out + a_at, tl.exp(tl.load(decay_rates + head) * _softplus(a)), is_step)


@specializing("out", "x", "ring", "norm")
def delta_outputs_kernel(
    out: tl.tensor,  # [tokens, output_width]: q @ S, which is replaced by the layer's output
    x: tl.tensor,
    ring: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    query_start: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    num_states: tl.tensor,
    saved_positions: tl.tensor,
    confirmed_lengths: tl.tensor,
    has_confirmed_lengths: tl.tensor,
    SHAPE: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Norms and gates the outputs. No kernel of this pass reads the ring or the saved position any more, so it moves
    them on too."""
    slot, first_row, start, end = locate(query_start, positions, slots, num_states)
    head = tl.program_id(1)
    if (head == 0) & (tl.program_id(2) == 0):
        _, confirmed = saved_span(slot, start, end, saved_positions, confirmed_lengths, has_confirmed_lengths, SHAPE)
        tl.store(saved_positions + slot, confirmed, end > 0)
    dims = tl.arange(0, SHAPE.value_tile)[None, :]
    cols = head * SHAPE.value_dim + dims
    for first in range(start + tl.program_id(2) * TOKENS, end, tl.num_programs(2) * TOKENS):
        position = first + tl.arange(0, TOKENS)[:, None].to(tl.int64)
        row = first_row + position - start
        inputs = x + row * (SHAPE.output_width + SHAPE.ring_width)
        is_output = (position < end) & (dims < SHAPE.value_dim)
        output = tl.load(out + row * SHAPE.output_width + cols, is_output, 0.0)
        output *= tl.rsqrt(tl.sum(output * output, 1, keep_dims=True) / SHAPE.value_dim + eps)
        output *= tl.load(norm + dims, dims < SHAPE.value_dim, 0.0)
        z = tl.load(inputs + cols, is_output, 0.0)
        tl.store(out + row * SHAPE.output_width + cols, output * (z * tl.sigmoid(z)), is_output)

        # The heads' programs take turns at the ring's columns. Only the last tokens fit, each in a row of its own.
        is_kept = (position < end) & (position >= end - SHAPE.ring_length)
        kept = ring + (slot * SHAPE.ring_length + position % SHAPE.ring_length) * SHAPE.ring_width
        for first_col in range(head * LANES, SHAPE.ring_width, SHAPE.value_heads * LANES):
            ring_cols = first_col + tl.arange(0, LANES)[None, :]
            is_copied = is_kept & (ring_cols < SHAPE.ring_width)
            tl.store(kept + ring_cols, tl.load(inputs + SHAPE.output_width + ring_cols, is_copied), is_copied)

"""LFM2's gated short convolution, fused with the write to its cache."""

import triton.language as tl
from torch import Tensor

from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.recurrent import ShortConv
from surefoot.kernels.triton.arithmetic import program_id64
from surefoot.kernels.triton.launch import ceil_div, launch, specializing
from surefoot.kernels.types import PagedBatch

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_TOKENS = 4
_LANES = 128


@specializing("out", "x", "cache", "weight", "bias", "channels")
def short_conv_kernel(
    out: tl.tensor,  # [tokens, channels]
    x: tl.tensor,  # [tokens, 3 channels]
    cache: tl.tensor,  # [blocks, BLOCK_SIZE, channels]
    weight: tl.tensor,  # [TAPS, channels]
    bias: tl.tensor,  # [channels], or None
    positions: tl.tensor,
    slots: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Convolves some channels of TOKENS tokens, and caches their inputs.

    An earlier token of this pass is read from `x`, as the program that caches it may not have run yet.
    """
    token = program_id64(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    cols = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    is_output = (token < tokens) & (cols < channels)
    own_position = tl.load(positions + token, token < tokens, -1)
    slot = tl.load(slots + token, token < tokens, 0)
    sums = tl.zeros([TOKENS, LANES], tl.float32)
    for tap in tl.static_range(TAPS):
        position = own_position - (TAPS - 1 - tap)
        row = token - (TAPS - 1 - tap)
        is_new = tl.load(slots + row, (position >= 0) & (row >= 0), -1) == slot
        block = tl.load(block_table + slot * table_width + position // _BLOCK_SIZE, position >= 0, 0)
        cached = cache + (block * _BLOCK_SIZE + position % _BLOCK_SIZE) * channels + cols
        gates = tl.load(x + row * 3 * channels + cols, is_output & is_new, 0.0)
        inputs = gates * tl.load(x + (row * 3 + 2) * channels + cols, is_output & is_new, 0.0)
        if tap == TAPS - 1:
            tl.store(cached, inputs, is_output)
        else:
            inputs = tl.where(is_new, inputs, tl.load(cached, is_output & ~is_new & (position >= 0), 0.0))
        sums += inputs * tl.load(weight + tap * channels + cols, cols < channels, 0.0)
    if bias is not None:
        sums += tl.load(bias + cols, cols < channels, 0.0)
    output_gates = tl.load(x + (token * 3 + 1) * channels + cols, is_output, 0.0)
    tl.store(out + token * channels + cols, output_gates * sums, is_output)


class TritonShortConv(ShortConv):
    def __call__(self, x: Tensor, batch: PagedBatch) -> Tensor:
        spec = self.spec
        tokens = len(x)
        table = batch.table(spec.uses_window_table)
        out = x.new_empty((tokens, self.channels))
        launch(
            short_conv_kernel,
            (ceil_div(tokens, _TOKENS), ceil_div(self.channels, _LANES)),
            *(out, x.contiguous(), self.inputs, spec.weight, spec.bias),
            *(batch.positions, batch.slots, table, table.shape[1], tokens, self.channels),
            TAPS=self.taps,
            TOKENS=_TOKENS,
            LANES=_LANES,
        )
        return out

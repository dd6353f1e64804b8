"""Sends sequences through a mixer that caches by position, a few tokens at a time, as an engine would."""

import math
import random
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.kernels.base import Kernels
from surefoot.kernels.op_types import Mixer
from surefoot.kernels.paging import BLOCK_SIZE, blocks_for
from surefoot.kernels.runtime.launcher import Launcher
from surefoot.kernels.runtime.timeline import Timeline
from surefoot.kernels.types import PagedBatch

_PADDING_ROWS = 2
_PADDING_SEQS = 2
_VERIFY_BOUND = 17  # a graph's query bound for drafts of up to 16 tokens

Passes = Sequence[Sequence[int]]
"""For each forward pass, the number of tokens that each sequence has in it."""


def random_rows(passes: Passes, width: int) -> list[Tensor]:
    """For each sequence, the input rows of all its tokens."""
    return [torch.randn(sum(sizes), width) for sizes in zip(*passes, strict=True)]


def in_one_pass(passes: Passes) -> Passes:
    return [[sum(sizes) for sizes in zip(*passes, strict=True)]]


def _graph_bounds(lengths: Sequence[int], num_rows: int) -> list[int]:
    """A CUDA graph's query bounds: one for all sequences, which is that of decoding, of verification or of prefill."""
    longest = max(lengths)
    return [next(bound for bound in (1, _VERIFY_BOUND, num_rows) if longest <= bound)] * len(lengths)


def _with_stale_entries(table: Tensor, num_computed: Sequence[int], window: int) -> Tensor:
    """Points each entry that is wholly behind its sequence's window at a block of the next slot."""
    table = table.clone()
    for slot, start in enumerate(num_computed):
        table[slot, : max(0, start - window + 1) // BLOCK_SIZE] = table[slot + 1, -1]
    return table


def run_passes(
    kernels: Kernels,
    make_mixer: Callable[[int], Mixer],
    passes: Passes,
    inputs: Sequence[Tensor],
    first_block: int = 0,
    as_graph: bool = False,
    freed_behind: int | None = None,
) -> Tensor:
    """Returns the outputs of each sequence's `inputs`, one sequence after another. `make_mixer` takes `num_blocks`.

    The blocks are scattered. A backend that supports padding also gets loose bounds, and padding rows full of NaN.
    With `as_graph` it gets a CUDA graph's bounds, and padding sequences that have no rows. If blocks are
    `freed_behind` a window, only the window table lists them.
    """
    place = Launcher(Timeline(kernels.device)).to_device
    context_length = max(map(len, inputs))
    pad_slot = len(inputs)
    num_blocks = (pad_slot + 1) * blocks_for(context_length)
    table = first_block + torch.tensor(random.Random(0).sample(range(num_blocks), num_blocks)).view(pad_slot + 1, -1)
    mixer = make_mixer(first_block + num_blocks)
    num_pad = _PADDING_ROWS if kernels.supports_padding else 0

    num_computed = [0] * len(inputs)
    outputs: dict[tuple[int, int], Tensor] = {}  # by slot and position
    for sizes in passes:
        rows = [(slot, num_computed[slot] + offset) for slot, size in enumerate(sizes) for offset in range(size)]
        padded_rows = rows + [(pad_slot, 0)] * num_pad if rows else []
        lengths = [size for size in sizes if size]
        bounds = [length + num_pad for length in lengths]
        if as_graph and kernels.supports_padding and rows:
            lengths += [0] * _PADDING_SEQS
            bounds = _graph_bounds(lengths, len(padded_rows))
        batch = PagedBatch(
            positions=place([position for _, position in padded_rows]),
            slots=place([slot for slot, _ in padded_rows]),
            query_start=place([0, *accumulate(lengths)]),
            block_table=place(table if freed_behind is None else torch.zeros_like(table)),
            query_bounds=bounds,
            context_bound=context_length,
            window_table=None
            if freed_behind is None
            else place(_with_stale_entries(table, num_computed, freed_behind)),
        )
        chunks = [x[start : start + size] for x, start, size in zip(inputs, num_computed, sizes, strict=True)]
        padded_x = pad(torch.cat(chunks), (0, 0, 0, len(padded_rows) - len(rows)), value=math.nan)
        out = mixer(place(padded_x), batch)
        outputs.update(zip(rows, out.cpu().float(), strict=False))
        num_computed = [start + size for start, size in zip(num_computed, sizes, strict=True)]
    return torch.stack([outputs[row] for row in sorted(outputs)])

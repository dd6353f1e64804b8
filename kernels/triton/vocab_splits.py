"""Divides a row of logits between programs.

The splits depend on the vocabulary size alone, so the order of a sum never depends on the batch.
"""

import triton
import triton.language as tl

from surefoot.kernels.triton.launch import WARP_SIZE, ceil_div, no_spill_options, tile_size

_MAX_LANES = 4096
_LANES_PER_THREAD = 16


class VocabSplits:
    """A row is `count` splits of `lanes` consecutive tokens. Kernels take the grid (rows, count)."""

    def __init__(self, vocab: int) -> None:
        self.vocab = vocab
        self.lanes = tile_size(vocab, WARP_SIZE, _MAX_LANES)
        self.count = ceil_div(vocab, self.lanes)
        self.count_tile = tile_size(self.count)

    def options(self, num_warps: int | None = None) -> dict[str, int]:
        """The constexprs that every kernel on logits takes, and its launch options. By default, warps suit a split."""
        sizes = {"VOCAB": self.vocab, "LANES": self.lanes, "SPLITS": self.count, "SPLITS_TILE": self.count_tile}
        if num_warps is not None:
            return sizes | no_spill_options(num_warps)
        # With two programs on a multiprocessor, one computes while the other waits for its logits.
        return sizes | no_spill_options(max(1, self.lanes // (WARP_SIZE * _LANES_PER_THREAD)), resident=2)


@triton.jit
def split_ids(LANES: tl.constexpr) -> tl.tensor:
    """[LANES] the token ids of this program's split. Those of the last split may run past the vocabulary."""
    return tl.program_id(1) * LANES + tl.arange(0, LANES)

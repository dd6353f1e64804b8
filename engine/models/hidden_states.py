"""The target's inner states, kept by block like its KV cache, for whatever reads them later."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.types import PagedBatch


class HiddenStateSink(Protocol):
    taps: Sequence[int]
    """Boundaries of the target: k is the residual stream entering layer k, and its depth is what leaves the last."""

    def write(self, tapped: Sequence[Tensor], batch: PagedBatch) -> None:
        """Takes one [tokens, hidden] for each tap, in every pass of the target."""


class PagedHiddenStates:
    """One vector for each position. A block that the prefix cache lends brings its vectors with it, and those of a
    rejected draft are overwritten."""

    def __init__(self, num_blocks: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.blocks = lazy_zeros((num_blocks, BLOCK_SIZE, width), dtype, device)

    def write(self, features: Tensor, batch: PagedBatch) -> None:
        self.blocks[_places(batch)] = features.to(self.blocks.dtype)

    def read(self, batch: PagedBatch) -> Tensor:
        return self.blocks[_places(batch)].float()


def _places(batch: PagedBatch) -> tuple[Tensor, Tensor]:
    return batch.block_table[batch.slots, batch.positions // BLOCK_SIZE], batch.positions % BLOCK_SIZE

"""Paged storage for what an EAGLE head makes of the target's aux hidden states."""

import torch
from torch import Tensor

from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.types import PagedBatch


class PagedHiddenStates:
    """Stores one vector for each position, under the same block ids as the KV cache.

    So a hit in the prefix cache brings its vectors with it, and those of a rejected draft are simply overwritten.
    """

    def __init__(self, num_blocks: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.blocks = lazy_zeros((num_blocks, BLOCK_SIZE, width), dtype, device)

    def write(self, hidden_states: Tensor, batch: PagedBatch) -> None:
        self.blocks[_blocks_and_offsets(batch)] = hidden_states.to(self.blocks.dtype)

    def read(self, batch: PagedBatch) -> Tensor:
        return self.blocks[_blocks_and_offsets(batch)].float()


def _blocks_and_offsets(batch: PagedBatch) -> tuple[Tensor, Tensor]:
    return batch.block_table[batch.slots, batch.positions // BLOCK_SIZE], batch.positions % BLOCK_SIZE

"""Aux hidden states: the target's residual stream at chosen layers, which an EAGLE head drafts and trains from."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.types import PagedBatch


class HiddenStateSink(Protocol):
    """Receives aux hidden states in every forward pass of the target."""

    @property
    def aux_hidden_state_layers(self) -> Sequence[int]:
        """Id k is the residual stream that enters layer k. The number of layers is the id of what leaves the last."""

    def write(self, aux_hidden_states: Sequence[Tensor], batch: PagedBatch, /) -> None:
        """Takes one [tokens, hidden] tensor for each of `aux_hidden_state_layers`."""


def aux_layers_of(sink: Any) -> Sequence[int]:  # TEMPORARY ALIAS: sink.taps -> sink.aux_hidden_state_layers
    layers: Sequence[int] = sink.taps if hasattr(sink, "taps") else sink.aux_hidden_state_layers
    return layers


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

"""Drafts with a network that predicts a block of tokens in one pass: DFlash, DSpark or DFlash2.

The pass leaves logits for every offset on the device. Tokens are then drawn from left to right, each under the
grammar's mask and the penalties for the draft so far. A lookup token can take any offset, at no cost to the drafter.

The network fills its KV cache within the target's passes, so it never has a prompt to catch up on.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.kernels.paging import BLOCK_SIZE, CacheCost, CacheSize, blocks_for
from surefoot.kernels.runtime.inputs import PAD_INDEX, PaddedBatch
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.types import Masks, PagedBatch
from surefoot.sampling.batch import StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.sampling.pipeline import LogitRows
from surefoot.spec_decode.drafters.base import DraftSession, Offsets
from surefoot.spec_decode.drafters.sampling import SamplingDrafter, SamplingSession
from surefoot.spec_decode.types import BlockShape, DraftLogits, HiddenStateSink, PassSize


class BlockNetwork(HiddenStateSink, Protocol):
    block: BlockShape
    width: int
    draft_vocab_size: int

    @property
    def cache_cost(self) -> CacheCost: ...

    def allocate_cache(self, size: CacheSize) -> None: ...

    def forward(self, anchors: Tensor, batch: PagedBatch) -> Tensor:
        """Runs a block from each sequence's last confirmed token. [seqs] -> [seqs, block.num_tokens, width]"""

    def base_logits(self, hidden: Tensor) -> Tensor:
        """[rows, width] -> [rows, draft_vocab_size]: the part of the logits that no draft token bears on."""

    def logits(self, hidden: Tensor, base_logits: Tensor, previous_tokens: Tensor, masks: Masks | None) -> DraftLogits:
        """Finishes one row for each sequence, given the token before it."""


class BlockDrafter(SamplingDrafter):
    """Runs each sequence's block once in a step, and keeps the output for its draws.

    That output is large, so its buffers have fewer entries than there are slots. A sequence's entry is its place.
    """

    block: BlockShape

    def __init__(self, network: BlockNetwork, device_state: DeviceState, step_budget: int) -> None:
        """It has places for as many whole drafts as a step of `step_budget` tokens could verify."""
        super().__init__(device_state)
        self.network = network
        self.hidden_state_sink = network
        num_offsets = min(network.block.num_tokens, device_state.max_draft_len)
        self.block = network.block._replace(num_tokens=num_offsets)
        self.num_places = min(device_state.num_slots, -(-step_budget // num_offsets))
        device = device_state.device
        shape = self.num_places + 1, num_offsets  # the last place is for padding
        self._hidden = lazy_zeros((*shape, network.width), torch.float32, device)
        self._base_logits = lazy_zeros((*shape, network.draft_vocab_size), torch.float32, device)
        self._place_of_slot = torch.full((device_state.num_slots + 1,), self.num_places, device=device)
        # A draft block may reach past the KV blocks that its sequence has. That part goes to scratch KV blocks.
        self._scratch_per_seq = blocks_for(self.block.num_rows - 1)
        self._scratch_blocks = torch.arange(self.num_places * self._scratch_per_seq, device=device)
        self._first_scratch_block = 0

    def begin(self, batch: StepBatch) -> DraftSession:
        return _BlockSession(self, batch)

    @property
    def cache_cost(self) -> CacheCost:
        return self.network.cache_cost

    def allocate_cache(self, size: CacheSize) -> None:
        self._first_scratch_block = size.num_blocks
        self.network.allocate_cache(replace(size, num_blocks=size.num_blocks + len(self._scratch_blocks)))

    def profile_run(self) -> None:
        state = self.device_state
        slots = torch.full((self.num_places,), state.slot_state.pad_slot, device=state.device)
        self.block_stage(state.context_length, slots, torch.full_like(slots, self.num_places))

    def warm_up(self, batch: StepBatch, query_lens: Sequence[int]) -> None:
        if max(query_lens) == 1 and len(query_lens) <= self.num_places:
            self.launch(batch.pad([PAD_INDEX] * len(query_lens)), [])

    def launch(self, padded: PaddedBatch, places: Sequence[int]) -> None:
        places = padded.pad(places, self.num_places)
        context_bound = padded.shape.context_bound
        self.device_state.launcher.run(self.block_stage, context_bound, padded.slots, places, eager=padded.eager)

    def block_stage(self, context_bound: int, slots: Tensor, places: Tensor) -> None:
        """Runs each sequence's block, and keeps the hidden states and base logits in its place."""
        state = self.device_state.slot_state
        anchor_positions = state.lengths[slots] - 1
        batch = self._block_batch(slots, anchor_positions, context_bound)
        hidden = self.network.forward(state.tokens[slots, anchor_positions], batch)[:, : self.block.num_tokens]
        base_logits = self.network.base_logits(hidden.flatten(0, 1).contiguous())
        self._hidden[places] = hidden
        self._base_logits[places] = base_logits.unflatten(0, hidden.shape[:2])
        self._place_of_slot[slots] = places

    def logits(self, rows: LogitRows) -> DraftLogits:
        state = self.device_state.slot_state
        previous_tokens = state.tokens[rows.slots, state.lengths[rows.slots] + rows.offsets - 1]
        index = self._place_of_slot[rows.slots], rows.offsets
        return self.network.logits(self._hidden[index], self._base_logits[index], previous_tokens, rows.masks)

    def _block_batch(self, slots: Tensor, anchor_positions: Tensor, context_bound: int) -> PagedBatch:
        """Describes the pass. It has a table of KV blocks of its own, with scratch ones after each anchor's."""
        num_seqs = len(slots)
        num_rows = self.block.num_rows
        device = slots.device
        table = self.device_state.block_table[slots, : blocks_for(context_bound)]
        table = functional.pad(table, (0, self._scratch_per_seq))
        columns = anchor_positions[:, None] // BLOCK_SIZE + 1 + torch.arange(self._scratch_per_seq, device=device)
        table.scatter_(1, columns, self._first_scratch_block + self._scratch_blocks[: columns.numel()].view_as(columns))
        return PagedBatch(
            positions=(anchor_positions[:, None] + torch.arange(num_rows, device=device)).flatten(),
            slots=torch.arange(num_seqs * num_rows, device=device) // num_rows,
            query_start=torch.arange(num_seqs + 1, device=device) * num_rows,
            block_table=table,
            query_bounds=(num_rows,) * num_seqs,
            context_bound=context_bound + num_rows - 1,
        )


class _BlockSession(SamplingSession):
    drafter: BlockDrafter

    def __init__(self, drafter: BlockDrafter, batch: StepBatch) -> None:
        super().__init__(drafter, batch)
        self._has_run: set[int] = set()  # by seq_idx

    def can_draw(self, seq_idx: int, offset: int) -> bool:
        return offset < self.drafter.block.num_tokens

    def needs_run(self, seq_idx: int, offset: int) -> bool:
        return seq_idx not in self._has_run

    def reserve_or_prefill(self, seq_indices: Sequence[int]) -> Sequence[int]:
        return seq_indices[: self.drafter.num_places - len(self._has_run)]

    def run(self, offsets: Offsets) -> PassSize:
        seq_indices = list(offsets)
        padded = self._batch.pad(seq_indices)
        if len(padded.slots) > self.drafter.num_places:  # there are scratch blocks for no more
            padded = self._batch.pad(seq_indices, eager=True)
        first_place = len(self._has_run)
        self.drafter.launch(padded, range(first_place, first_place + len(seq_indices)))
        self._has_run.update(seq_indices)
        return PassSize(self.drafter.block.num_rows * len(seq_indices), len(seq_indices))

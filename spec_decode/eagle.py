"""Drafts with an EAGLE head (Li et al., arXiv 2401.15077 and 2503.01840).

Row i pairs the target's features at position i with token i + 1. A draft has no features of the target's yet, so it
takes the head's own last output. Such rows are never counted as cached: accepted or not, they are made again.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from surefoot.kernels.interface import PagedBatch
from surefoot.kernels.memory import upload
from surefoot.sampling.pipeline import LogitsPipeline
from surefoot.spec_decode.drafter import Drafting
from surefoot.spec_decode.network_drafter import NetworkDrafter, NetworkDrafting
from surefoot.spec_decode.proposer import Round, Seat


class HeadNetwork(Protocol):
    """It keeps the target's features of every position, so that its own cache can be filled at any later time."""

    context_length: int

    def features(self, batch: PagedBatch) -> Tensor: ...

    def forward(self, tokens: Tensor, features: Tensor, batch: PagedBatch) -> Tensor: ...

    def feedback(self, hidden: Tensor) -> Tensor: ...

    def logits(self, hidden: Tensor) -> Tensor: ...


class EagleDrafter(NetworkDrafter):
    lookahead = 1

    def __init__(self, head: HeadNetwork, pipeline: LogitsPipeline, block_table: Tensor, row_budget: int) -> None:
        super().__init__(pipeline, block_table, head.context_length, row_budget)
        self._head = head

    def begin(self, round_: Round) -> Drafting:
        return _EagleDrafting(self, round_, self._head)

    def read(self, batch: PagedBatch) -> Tensor:
        return self._head.forward(
            self.state.tokens[batch.slots, batch.positions + 1], self._head.features(batch), batch
        )

    def readable(self, seat: Seat) -> int:
        return min(seat.reply.computed, len(seat.reply.tokens) - 2)


class _EagleDrafting(NetworkDrafting):
    def __init__(self, drafter: NetworkDrafter, round_: Round, head: HeadNetwork) -> None:
        super().__init__(drafter, round_)
        self._head = head
        self._hidden: dict[int, Tensor] = {}  # by owner, its last row's

    def _logits(self, owners: Sequence[int], offsets: Sequence[int], slots: Tensor) -> Tensor:
        """Each row feeds the next, so drafts from other sources take a pass each, though not the output layer."""
        if first := [owner for owner in owners if owner not in self._fed]:
            self._hidden.update(zip(first, self._read_up_to(first, [0] * len(first), self._slots(first)), strict=True))
        while behind := [owner for owner, offset in zip(owners, offsets, strict=True) if self._fed[owner] < offset]:
            self._step(behind)
        return self._head.logits(torch.stack([self._hidden[owner] for owner in owners]))

    def _slots(self, owners: Sequence[int]) -> Tensor:
        return upload([self._round.seats[owner].slot for owner in owners], self._state.device)

    def _step(self, owners: Sequence[int]) -> None:
        state, slots = self._state, self._slots(owners)
        drafted_at = state.lengths[slots] + upload([self._fed[owner] for owner in owners], state.device)
        batch = self._drafter.batch(slots, drafted_at - 1, [1] * len(owners), self._round.length_bound)
        features = self._head.feedback(torch.stack([self._hidden[owner] for owner in owners]))
        for owner, row in zip(
            owners, self._head.forward(state.tokens[slots, drafted_at], features, batch), strict=True
        ):
            self._hidden[owner] = row
            self._fed[owner] += 1

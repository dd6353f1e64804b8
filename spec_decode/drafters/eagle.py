"""Drafts with an EAGLE head (Li et al., arXiv 2401.15077 and 2503.01840).

Row i pairs the target's features at position i with token i + 1. A draft has no features of the target's yet, so it
takes the head's own last output. Such rows are never counted as cached: accepted or not, they are made again.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from surefoot.kernels.runtime.launcher import BatchShape
from surefoot.kernels.types import PagedBatch
from surefoot.spec_decode.drafters.autoregressive import Network, NetworkDrafter, NetworkDrafting
from surefoot.spec_decode.drafters.base import Drafting
from surefoot.spec_decode.proposer import BatchEntry, Round


class HeadNetwork(Network, Protocol):
    """It keeps the target's features of every position, so that its own cache can be filled at any later time."""

    def features(self, batch: PagedBatch) -> Tensor: ...

    def forward(self, tokens: Tensor, features: Tensor, batch: PagedBatch) -> Tensor: ...

    def feedback(self, hidden: Tensor) -> Tensor: ...


class EagleDrafter(NetworkDrafter):
    network: HeadNetwork
    lookahead = 1

    def begin(self, round_: Round) -> Drafting:
        return _EagleDrafting(self, round_)

    def read(self, tokens: Tensor, batch: PagedBatch) -> Tensor:
        return self.network.forward(tokens, self.network.features(batch), batch)

    def readable(self, seat: BatchEntry) -> int:
        return min(seat.reply.num_computed_tokens, len(seat.reply.tokens) - 2)

    def read_draft(self, frame: BatchShape, slots: Tensor, offsets: Tensor, query_start: Tensor) -> None:
        """A stage."""
        starts = self.device_state.state.lengths[slots] + offsets - 1
        tokens, batch = self.device_state.input_builder(frame, slots, starts, query_start, self.lookahead)
        self.hidden[slots] = self.network.forward(tokens, self.network.feedback(self.hidden[slots]), batch)


class _EagleDrafting(NetworkDrafting):
    _drafter: EagleDrafter

    def _feed(self, owners: Sequence[int], offsets: Sequence[int]) -> None:
        """Each row feeds the next, so drafts from other sources take a pass each, though not the output layer."""
        if first := [owner for owner in owners if owner not in self._fed]:
            self._read_up_to(first, [0] * len(first))
        while behind := [owner for owner, offset in zip(owners, offsets, strict=True) if self._fed[owner] < offset]:
            self._step(behind)

    def _step(self, owners: Sequence[int]) -> None:
        launcher, padded = self._device_state.launcher, self._device_state.padded(self._round, owners)
        frame, slots = (
            launcher.frame([1] * len(padded), self._round.length_bound),
            self._device_state.slots(self._round, padded),
        )
        offsets = [self._fed.get(owner, 0) for owner in padded]
        launcher.run(self._drafter.read_draft, frame, slots, offsets, list(range(len(padded) + 1)))
        for owner in owners:
            self._fed[owner] += 1

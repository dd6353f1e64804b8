"""Drafts with a smaller model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from surefoot.kernels.types import PagedBatch
from surefoot.spec_decode.drafters.autoregressive import Network, NetworkDrafter, NetworkDrafting
from surefoot.spec_decode.drafters.base import Drafting
from surefoot.spec_decode.proposer import BatchEntry, Result, Round


class DraftNetwork(Network, Protocol):
    """A model with a paged cache of its own, under the target's block ids."""

    def forward(self, tokens: Tensor, batch: PagedBatch) -> Tensor: ...


class ModelDrafter(NetworkDrafter):
    network: DraftNetwork
    lookahead = 0

    def begin(self, round_: Round) -> Drafting:
        return _ModelDrafting(self, round_)

    def read(self, tokens: Tensor, batch: PagedBatch) -> Tensor:
        return self.network.forward(tokens, batch)

    def readable(self, seat: BatchEntry) -> int:
        return min(seat.end_bound, len(seat.reply.tokens) - 1)


class _ModelDrafting(NetworkDrafting):
    def _feed(self, owners: Sequence[int], offsets: Sequence[int]) -> None:
        """Drafts from other sources are read in the same pass as the token before them."""
        self._read_up_to(owners, offsets)

    def settle(self, owner: int, result: Result) -> None:
        if owner in self._fed:
            reply = self._round.seats[owner].reply
            reply.num_draft_computed_tokens = len(reply.tokens) + min(result.accepted, self._fed[owner])

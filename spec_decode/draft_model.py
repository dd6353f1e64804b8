"""Drafts with a smaller model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from surefoot.kernels.interface import PagedBatch
from surefoot.sampling.pipeline import LogitsPipeline
from surefoot.spec_decode.drafter import Drafting
from surefoot.spec_decode.network_drafter import NetworkDrafter, NetworkDrafting
from surefoot.spec_decode.proposer import Result, Round, Seat


class DraftNetwork(Protocol):
    """A model with a paged cache of its own, under the target's block ids."""

    context_length: int

    def forward(self, tokens: Tensor, batch: PagedBatch) -> Tensor: ...

    def logits(self, hidden: Tensor) -> Tensor: ...


class ModelDrafter(NetworkDrafter):
    lookahead = 0

    def __init__(self, network: DraftNetwork, pipeline: LogitsPipeline, block_table: Tensor, row_budget: int) -> None:
        super().__init__(pipeline, block_table, network.context_length, row_budget)
        self._network = network

    def begin(self, round_: Round) -> Drafting:
        return _ModelDrafting(self, round_, self._network)

    def read(self, batch: PagedBatch) -> Tensor:
        return self._network.forward(self.state.tokens[batch.slots, batch.positions], batch)

    def readable(self, seat: Seat) -> int:
        return min(seat.end_bound, len(seat.reply.tokens) - 1)


class _ModelDrafting(NetworkDrafting):
    def __init__(self, drafter: NetworkDrafter, round_: Round, network: DraftNetwork) -> None:
        super().__init__(drafter, round_)
        self._network = network

    def _logits(self, owners: Sequence[int], offsets: Sequence[int], slots: Tensor) -> Tensor:
        """Drafts from other sources are read in the same pass as the token before them."""
        return self._network.logits(self._read_up_to(owners, offsets, slots))

    def settle(self, owner: int, result: Result) -> None:
        if owner in self._fed:
            reply = self._round.seats[owner].reply
            reply.draft_computed = len(reply.tokens) + min(result.accepted, self._fed[owner])

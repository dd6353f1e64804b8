"""What draft models and EAGLE heads share: a paged cache under the target's block ids, which is filled only when a
draft is wanted, and the target's own masks and logits pipeline."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from surefoot.kernels.interface import Fault, PagedBatch
from surefoot.kernels.memory import upload
from surefoot.sampling import noise
from surefoot.sampling.pipeline import LogitsPipeline
from surefoot.sampling.state import Rows
from surefoot.spec_decode.drafter import Drafter, Drafting, Offer
from surefoot.spec_decode.proposer import Round, Seat


class NetworkDrafter(Drafter):
    source, prior = "model", 0.7
    lookahead: int
    """Row i of its cache takes token i + lookahead."""

    def __init__(self, pipeline: LogitsPipeline, block_table: Tensor, context_length: int, row_budget: int) -> None:
        """`row_budget` bounds the backlog that is read in one step, so that a long one holds nobody up."""
        self.pipeline, self.state = pipeline, pipeline.state
        self.context_length, self.row_budget = context_length, row_budget
        self._block_table = block_table

    @abstractmethod
    def read(self, batch: PagedBatch) -> Tensor:
        """Runs rows whose inputs are in the device's tables, and returns their hidden states."""

    @abstractmethod
    def readable(self, seat: Seat) -> int:
        """The rows of a reply that are sure to have their inputs."""

    def batch(self, slots: Tensor, starts: Tensor, sizes: Sequence[int], length_bound: int) -> PagedBatch:
        return PagedBatch.of(self._block_table, slots, starts, sizes, length_bound)

    def keep_pace(self, prefills: Sequence[Seat], length_bound: int) -> int:
        return self.read_backlog(prefills, self.row_budget, length_bound)

    def read_backlog(self, seats: Sequence[Seat], budget: int, length_bound: int) -> int:
        slots, starts, sizes = [], [], list[int]()
        for seat in (seat for seat in seats if len(seat.reply.tokens) < self.context_length):
            if (size := min(self.readable(seat) - seat.reply.draft_computed, budget - sum(sizes))) > 0:
                slots.append(seat.slot)
                starts.append(seat.reply.draft_computed)
                sizes.append(size)
                seat.reply.draft_computed += size
        if sizes:
            self.read(
                self.batch(upload(slots, self.state.device), upload(starts, self.state.device), sizes, length_bound)
            )
        return sum(sizes)


class NetworkDrafting(Drafting):
    def __init__(self, drafter: NetworkDrafter, round_: Round) -> None:
        self._drafter, self._round, self._state = drafter, round_, drafter.state
        self._budget = drafter.row_budget
        self._fed: dict[int, int] = {}  # by owner, the drafts that it has read, once it has read the rest

    @abstractmethod
    def _logits(self, owners: Sequence[int], offsets: Sequence[int], slots: Tensor) -> Tensor:
        """Reads what it has not yet, up to each owner's offset."""

    def backlog(self, owner: int) -> int:
        seat = self._round.seats[owner]
        return 0 if owner in self._fed else seat.end_bound - self._drafter.lookahead - seat.reply.draft_computed

    def can_serve(self, owner: int, offset: int) -> bool:
        return self._round.seats[owner].end_bound + offset <= self._drafter.context_length

    def prepare(self, owners: Sequence[int]) -> list[int]:
        ready, behind = [], []
        for owner in sorted(owners, key=self.backlog):
            if self.backlog(owner) <= self._budget:
                self._budget -= self.backlog(owner)
                ready.append(owner)
            else:
                behind.append(self._round.seats[owner])
        self._budget -= self._drafter.read_backlog(behind, self._budget, self._round.length_bound)
        return sorted(ready)

    def _read_up_to(self, owners: Sequence[int], offsets: Sequence[int], slots: Tensor) -> Tensor:
        """Returns the hidden state of the row that takes each owner's last token. Where the host has only a bound on
        the length, rows past the true end run too; nothing reads them."""
        drafter, device, replies = self._drafter, self._state.device, [self._round.seats[i].reply for i in owners]
        is_first = upload([owner not in self._fed for owner in owners], device, torch.bool)
        marks = [self._fed.get(owner, reply.draft_computed) for owner, reply in zip(owners, replies, strict=True)]
        sizes = [self.backlog(i) + offset - self._fed.get(i, 0) for i, offset in zip(owners, offsets, strict=True)]
        ends = self._state.lengths[slots] - drafter.lookahead
        starts = upload(marks, device) + ends * ~is_first
        hidden = drafter.read(drafter.batch(slots, starts, sizes, self._round.length_bound))
        for owner, reply, offset in zip(owners, replies, offsets, strict=True):
            self._fed[owner], reply.draft_computed = offset, len(reply.tokens) - drafter.lookahead
        last = [first + offset - 1 for first, offset in zip(accumulate(sizes, initial=0), offsets, strict=False)]
        return hidden[upload(last, device) + ends - starts]

    def offer(self, owners: Sequence[int], offsets: Sequence[int]) -> Offer:
        state, masks, seats = self._state, self._round.masks, [self._round.seats[owner] for owner in owners]
        slots = upload([seat.slot for seat in seats], state.device)
        logits = self._logits(owners, offsets, slots)
        rows = Rows(slots, upload(offsets, state.device), [seat.reply.recipe for seat in seats], max(offsets))
        places = list(zip(owners, offsets, strict=True))
        scores = self._drafter.pipeline(logits, rows, masks.at(places), masks.roles(places, rows.depth))
        # Coupled sequences draw with the noise that the target will use; the others must not.
        lengths = state.lengths[slots]
        shared = noise.by_position(lengths + rows.offsets)
        separate = noise.by_round(noise.Stream.PROPOSAL, lengths, rows.offsets)
        counters = torch.where(state.coupled[slots], shared, separate)
        tokens, faults = self._drafter.pipeline.kernels.draw(scores, state.seeds[slots], counters, state.greedy[slots])
        return Offer(tokens, faults == Fault.NONE, scores)

"""What draft models and EAGLE heads share: a paged cache under the target's block ids, which is filled only when a
draft is wanted, and the target's own masks and logits pipeline."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate, zip_longest
from typing import Protocol

import torch
from torch import Tensor

from surefoot.kernels.runtime.launcher import BatchShape, Deferred
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.types import Fault, Masks, PagedBatch
from surefoot.sampling import noise
from surefoot.sampling.pipeline import LogitRows, PipelineFlags
from surefoot.spec_decode.device_state import DeviceState
from surefoot.spec_decode.drafters.base import Drafter, Drafting, Offer
from surefoot.spec_decode.proposer import BatchEntry, Round

_LONGEST_IN_A_GRAPH = 2 * 17  # rows of a sequence: two rounds' worth at the longest tuned length


class Network(Protocol):
    context_length: int
    width: int

    def logits(self, hidden: Tensor, wanted: Masks | None) -> Tensor: ...


class NetworkDrafter(Drafter):
    source, prior = "model", 0.7
    lookahead: int
    """Row i of its cache takes token i + lookahead."""

    def __init__(self, network: Network, device_state: DeviceState, row_budget: int) -> None:
        """`row_budget` bounds the backlog that is read in one step, so that a long one holds nobody up."""
        self.network, self.device_state, self.row_budget = network, device_state, row_budget
        self.hidden = lazy_zeros(
            (device_state.state.pad_slot + 1, network.width), torch.float32, device_state.state.device
        )
        """By slot, the state of the row that took its last token."""

    @abstractmethod
    def read(self, tokens: Tensor, batch: PagedBatch) -> Tensor:
        """Runs rows whose other inputs are in the device's tables, and returns their hidden states."""

    @abstractmethod
    def readable(self, seat: BatchEntry) -> int:
        """The rows of a reply that are sure to have their inputs."""

    def prefill(self, prefills: Sequence[BatchEntry], length_bound: int) -> int:
        return self.read_backlog(prefills, self.row_budget, length_bound)

    def read_backlog(self, seats: Sequence[BatchEntry], budget: int, length_bound: int) -> int:
        slots, starts, sizes = [], [], list[int]()
        for seat in (seat for seat in seats if len(seat.reply.tokens) < self.network.context_length):
            if (size := min(self.readable(seat) - seat.reply.num_draft_computed_tokens, budget - sum(sizes))) > 0:
                slots.append(seat.slot)
                starts.append(seat.reply.num_draft_computed_tokens)
                sizes.append(size)
                seat.reply.num_draft_computed_tokens += size
        if sizes:
            launcher = self.device_state.launcher
            frame = launcher.frame(sizes, length_bound, eager=True)
            launcher.run(self._read_from, frame, slots, starts, [0, *accumulate(sizes)], eager=True)
        return sum(sizes)

    def _read_from(self, frame: BatchShape, slots: Tensor, starts: Tensor, query_start: Tensor) -> Tensor:
        return self.read(*self.device_state.input_builder(frame, slots, starts, query_start, self.lookahead))

    def catch_up(self, frame: BatchShape, sequences: Tensor, query_start: Tensor) -> None:
        """A stage. A mark is where a sequence's rows start: from its beginning, or from its confirmed end if it has
        been fed. Where the host has only a bound on the length, rows past the true end run too; nothing reads them."""
        slots, marks, is_fed, offsets = sequences.unbind(1)
        ends = self.device_state.state.lengths[slots] - self.lookahead
        starts = marks + ends * is_fed
        hidden = self._read_from(frame, slots.clone(memory_format=torch.contiguous_format), starts, query_start)
        self.hidden[slots] = hidden[query_start[:-1] + ends + offsets - 1 - starts]

    def draw(self, needs: PipelineFlags, rows: LogitRows) -> Offer:
        """A stage."""
        state, slots = self.device_state.state, rows.slots
        scores = self.device_state.pipeline(self.network.logits(self.hidden[slots], rows.masks), rows, needs)
        # Coupled sequences draw with the noise that the target will use; the others must not.
        lengths = state.lengths[slots]
        shared = noise.by_position(lengths + rows.offsets)
        separate = noise.by_round(noise.Stream.PROPOSAL, lengths, rows.offsets)
        counters = torch.where(state.coupled[slots], shared, separate)
        tokens, faults = self.device_state.kernels.draw(scores, state.seeds[slots], counters, state.greedy[slots])
        return Offer(tokens, faults == Fault.NONE, scores)


class NetworkDrafting(Drafting):
    def __init__(self, drafter: NetworkDrafter, round_: Round) -> None:
        self._drafter, self._round, self._device_state = drafter, round_, drafter.device_state
        self._budget = drafter.row_budget
        self._fed: dict[int, int] = {}  # by owner, the drafts that it has read, once it has read the rest

    @abstractmethod
    def _feed(self, owners: Sequence[int], offsets: Sequence[int]) -> None:
        """Reads what it has not yet, up to each owner's offset."""

    def backlog(self, owner: int) -> int:
        seat = self._round.seats[owner]
        return (
            0 if owner in self._fed else seat.end_bound - self._drafter.lookahead - seat.reply.num_draft_computed_tokens
        )

    def can_serve(self, owner: int, offset: int) -> bool:
        return self._round.seats[owner].end_bound + offset <= self._drafter.network.context_length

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

    def _read_up_to(self, owners: Sequence[int], offsets: Sequence[int]) -> None:
        drafter, launcher = self._drafter, self._device_state.launcher
        dummies = launcher.padding(len(owners), len(self._round.seats))
        sequences, sizes = [], []
        for owner, offset in zip(owners, offsets, strict=True):
            reply, slot, *_ = self._round.seats[owner]
            sequences.append((slot, self._fed.get(owner, reply.num_draft_computed_tokens), owner in self._fed, offset))
            sizes.append(self.backlog(owner) + offset - self._fed.get(owner, 0))
            self._fed[owner], reply.num_draft_computed_tokens = offset, len(reply.tokens) - drafter.lookahead
        sequences += [(self._device_state.state.pad_slot, 0, False, 0)] * dummies
        sizes += [1] * dummies
        eager = max(sizes) > _LONGEST_IN_A_GRAPH
        frame = launcher.frame(sizes, self._round.length_bound, eager)
        launcher.run(drafter.catch_up, frame, sequences, [0, *accumulate(sizes)], eager=eager)

    def offer(self, owners: Sequence[int], offsets: Sequence[int]) -> Deferred[Offer]:
        self._feed(owners, offsets)
        places = list(zip_longest(self._device_state.padded(self._round, owners), offsets, fillvalue=0))
        rows, needs = self._device_state.rows(self._round, places, max(offsets))
        return self._device_state.launcher.run(self._drafter.draw, needs, rows, eager=bool(needs.samplings))

"""Drafts by copying, on the device: find the text's last few tokens earlier in it, and guess that the same follows."""

from collections.abc import Sequence

from torch import Tensor

from surefoot.kernels.memory import upload
from surefoot.kernels.reference import Kernels
from surefoot.sampling.state import SlotState
from surefoot.spec_decode.drafter import Drafter, Drafting, Offer
from surefoot.spec_decode.proposer import Round


class NgramDrafter(Drafter):
    source, prior = "ngram", 0.5

    def __init__(
        self, kernels: Kernels, state: SlotState, shortest: int | None, longest: int | None, is_stand_in: bool
    ) -> None:
        """A stand-in serves only sequences whose last tokens the host lacks, so that it cannot search them itself."""
        self.state, self.is_stand_in = state, is_stand_in
        self._kernels = kernels
        self._longest = longest or max(5, shortest or 0)
        self._shortest = shortest or min(2, self._longest)

    def begin(self, round_: Round) -> Drafting:
        return _Copying(self, round_)

    def find(self, slots: Tensor, ends: Tensor, length_bound: int) -> Tensor:
        return self._kernels.find_ngram(self.state.tokens, slots, ends, length_bound, self._shortest, self._longest)


class _Copying(Drafting):
    def __init__(self, drafter: NgramDrafter, round_: Round) -> None:
        self._drafter, self._round = drafter, round_

    def can_serve(self, owner: int, offset: int) -> bool:
        return not (self._drafter.is_stand_in and self._round.seats[owner].is_up_to_date)

    def offer(self, owners: Sequence[int], offsets: Sequence[int]) -> Offer:
        state = self._drafter.state
        slots = upload([self._round.seats[owner].slot for owner in owners], state.device)
        ends = state.lengths[slots] + upload(offsets, state.device)
        starts = self._drafter.find(slots, ends, self._round.length_bound)
        return Offer(state.tokens[slots, starts], starts > 0)

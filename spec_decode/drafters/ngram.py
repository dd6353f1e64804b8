"""Drafts by copying, on the device: find the text's last few tokens earlier in it, and guess that the same follows."""

from collections.abc import Sequence

from torch import Tensor

from surefoot.kernels.runtime.launcher import Deferred
from surefoot.spec_decode.device_state import DeviceState
from surefoot.spec_decode.drafters.base import Drafter, Drafting, Offer
from surefoot.spec_decode.proposer import Round


class NgramDrafter(Drafter):
    source, prior = "ngram", 0.5

    def __init__(self, device_state: DeviceState, shortest: int | None, longest: int | None, is_stand_in: bool) -> None:
        """A stand-in serves only sequences whose last tokens the host lacks, so that it cannot search them itself."""
        self.device_state, self.is_stand_in = device_state, is_stand_in
        self._longest = longest or max(5, shortest or 0)
        self._shortest = shortest or min(2, self._longest)

    def begin(self, round_: Round) -> Drafting:
        return _Copying(self, round_)

    def copy(self, length_bound: int, slots: Tensor, offsets: Tensor) -> Offer:
        """A stage."""
        tokens, ends = self.device_state.state.tokens, self.device_state.state.lengths[slots] + offsets
        starts = self.device_state.kernels.find_ngram(tokens, slots, ends, length_bound, self._shortest, self._longest)
        return Offer(tokens[slots, starts], starts > 0)


class _Copying(Drafting):
    def __init__(self, drafter: NgramDrafter, round_: Round) -> None:
        self._drafter, self._round = drafter, round_

    def can_serve(self, owner: int, offset: int) -> bool:
        return not (self._drafter.is_stand_in and self._round.seats[owner].is_up_to_date)

    def offer(self, owners: Sequence[int], offsets: Sequence[int]) -> Deferred[Offer]:
        device_state, round_ = self._drafter.device_state, self._round
        slots = device_state.slots(round_, device_state.padded(round_, owners))
        length_bound = device_state.launcher.frame([1], round_.length_bound).context_bound
        return device_state.launcher.run(
            self._drafter.copy, length_bound, slots, [*offsets, *[0] * (len(slots) - len(owners))]
        )

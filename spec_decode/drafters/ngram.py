"""Prompt lookup on the device: finds the text's last few tokens earlier in the text, and copies what followed."""

from collections.abc import Sequence

from torch import Tensor

from surefoot.kernels.runtime.inputs import PaddedBatch
from surefoot.sampling.batch import StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.spec_decode.drafters.base import Drafter, DraftSession, Offsets
from surefoot.spec_decode.types import DraftTokens, DrawCall, PassSize

_DEFAULT_MIN_N = 2
_DEFAULT_MAX_N = 5


class NgramDrafter(Drafter):
    source = "ngram"
    prior_acceptance = 0.5

    def __init__(self, device_state: DeviceState, min_n: int | None, max_n: int | None, is_fallback: bool) -> None:
        self.device_state = device_state
        self.is_fallback = is_fallback
        self._max_n = max_n or max(_DEFAULT_MAX_N, min_n or 0)
        self._min_n = min_n or min(_DEFAULT_MIN_N, self._max_n)

    def begin(self, batch: StepBatch) -> DraftSession:
        return _NgramSession(self)

    def search_stage(self, context_bound: int, slots: Tensor, offsets: Tensor) -> DraftTokens:
        state = self.device_state.slot_state
        lengths = state.lengths[slots] + offsets
        found = self.device_state.kernels.find_ngram(
            state.tokens, slots, lengths, context_bound, self._min_n, self._max_n
        )
        return DraftTokens(state.tokens[slots, found], is_valid=found > 0)


class _NgramSession(DraftSession):
    drafter: NgramDrafter

    def run(self, offsets: Offsets) -> PassSize:
        """Launches nothing, as there is no network. The tuner charges the search in `draw` to this pass."""
        return PassSize(len(offsets), len(offsets))

    def draw(self, padded: PaddedBatch, offsets: Sequence[int], masked: bool) -> DrawCall:
        return DrawCall(self.drafter.search_stage, padded.shape.context_bound, (padded.slots, offsets))

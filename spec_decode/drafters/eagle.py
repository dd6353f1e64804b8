"""Drafts with an EAGLE head (Li et al., arXiv 2401.15077 and 2503.01840), or an MTP head, which works alike.

Row i pairs the target's aux hidden states at position i with token i + 1. The target has no hidden states for a draft
token yet, so that row takes the head's own last output instead. Such rows never count as cached: accepted or not, they
are run again with the target's hidden states.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from surefoot.kernels.runtime.inputs import PAD_INDEX, BatchShape
from surefoot.kernels.types import PagedBatch
from surefoot.sampling.batch import BatchEntry, StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.spec_decode.drafters.autoregressive import AutoregressiveDrafter, AutoregressiveSession, DraftNetwork
from surefoot.spec_decode.drafters.base import DraftSession, Offsets
from surefoot.spec_decode.types import HiddenStateSink


class EagleNetwork(DraftNetwork, HiddenStateSink, Protocol):
    """An EAGLE head. It stores the target's hidden states of every position, so it can fill its KV cache any time."""

    def features(self, batch: PagedBatch) -> Tensor:
        """The target's stored hidden states at the batch's positions."""

    def feedback(self, hidden: Tensor) -> Tensor:
        """Turns the head's own output into a stand-in for the target's hidden states."""

    def forward(self, tokens: Tensor, features: Tensor, batch: PagedBatch) -> Tensor: ...


class EagleDrafter(AutoregressiveDrafter):
    network: EagleNetwork
    lookahead = 1

    def __init__(self, network: EagleNetwork, device_state: DeviceState, max_catch_up_tokens: int) -> None:
        super().__init__(network, device_state, max_catch_up_tokens)
        self.hidden_state_sink = network

    def begin(self, batch: StepBatch) -> DraftSession:
        return _EagleSession(self, batch)

    def forward(self, tokens: Tensor, batch: PagedBatch) -> Tensor:
        return self.network.forward(tokens, self.network.features(batch), batch)

    def prefill_end(self, entry: BatchEntry) -> int:
        # Only positions that the target has run have hidden states. The last row is left for the first draft.
        return min(entry.seq.num_computed_tokens, len(entry.seq.tokens) - 2)

    def warm_up(self, batch: StepBatch, query_lens: Sequence[int]) -> None:
        super().warm_up(batch, query_lens)
        if max(query_lens) == 1:
            padded = batch.pad([PAD_INDEX] * len(query_lens))
            self.device_state.launcher.run_forward(self.draft_token_stage, padded, padded.pad([], 0))

    def draft_token_stage(self, shape: BatchShape, slots: Tensor, query_start: Tensor, offsets: Tensor) -> None:
        """Runs the draft token at each sequence's offset, paired with the head's last output."""
        starts = self.device_state.slot_state.lengths[slots] + offsets - 1
        tokens, batch = self.device_state.input_builder(shape, slots, query_start, starts, self.lookahead)
        self.last_hidden[slots] = self.network.forward(tokens, self.network.feedback(self.last_hidden[slots]), batch)


class _EagleSession(AutoregressiveSession):
    drafter: EagleDrafter

    def _run_to(self, offsets: Offsets) -> None:
        not_started = [seq_idx for seq_idx in offsets if seq_idx not in self._num_draft_tokens_run]
        if not_started:
            self._catch_up(dict.fromkeys(not_started, 0))
        # Each row needs the output of the one before, so a lookup token takes a pass too, though without the lm_head.
        while behind := [
            seq_idx for seq_idx, offset in offsets.items() if self._num_draft_tokens_run[seq_idx] < offset
        ]:
            padded = self._batch.pad(behind)
            next_offsets = [self._num_draft_tokens_run[seq_idx] for seq_idx in behind]
            self._launcher.run_forward(self.drafter.draft_token_stage, padded, padded.pad(next_offsets, 0))
            for seq_idx in behind:
                self._num_draft_tokens_run[seq_idx] += 1

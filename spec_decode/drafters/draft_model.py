"""Drafts with a smaller language model."""

from typing import Protocol

from torch import Tensor

from surefoot.kernels.types import PagedBatch
from surefoot.sampling.batch import BatchEntry, StepBatch
from surefoot.spec_decode.drafters.autoregressive import AutoregressiveDrafter, AutoregressiveSession, DraftNetwork
from surefoot.spec_decode.drafters.base import DraftSession, Offsets
from surefoot.spec_decode.types import DraftResult


class DraftModel(DraftNetwork, Protocol):
    def forward(self, tokens: Tensor, batch: PagedBatch) -> Tensor: ...


class ModelDrafter(AutoregressiveDrafter):
    network: DraftModel

    def begin(self, batch: StepBatch) -> DraftSession:
        return _ModelSession(self, batch)

    def forward(self, tokens: Tensor, batch: PagedBatch) -> Tensor:
        return self.network.forward(tokens, batch)

    def prefill_end(self, entry: BatchEntry) -> int:
        # The last token is left for the first draft, which needs its hidden state.
        return min(entry.end_bound, len(entry.seq.tokens) - 1)


class _ModelSession(AutoregressiveSession):
    def _run_to(self, offsets: Offsets) -> None:
        self._catch_up(offsets)

    def on_verified(self, seq_idx: int, result: DraftResult) -> None:
        """Counts the accepted draft tokens that it has run as cached."""
        if seq_idx in self._num_draft_tokens_run:
            seq = self._batch.entries[seq_idx].seq
            seq.num_draft_computed_tokens = len(seq.tokens) + min(
                result.num_accepted, self._num_draft_tokens_run[seq_idx]
            )

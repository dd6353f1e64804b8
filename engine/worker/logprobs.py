"""Computes one step's logprobs, for the requests that asked for them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from surefoot.engine.core.scheduler import ScheduledSequence
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.models.base import LanguageModel
from surefoot.kernels.base import Kernels
from surefoot.kernels.runtime.inputs import PaddedBatch
from surefoot.kernels.runtime.transfer import upload
from surefoot.sampling.batch import StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.sampling.logprobs import ROWS_AT_ONCE, RankedLogprobs, RankedToken
from surefoot.sampling.params import LogprobsMode, SamplingParams


class SampleLogprobs:
    """The logprobs of a step's new tokens. It keeps the rows of logits that are wanted until the tokens are known."""

    def __init__(self, batch: StepBatch, padded: PaddedBatch) -> None:
        self._padded = padded
        self._params: dict[int, SamplingParams] = {}  # by seq_idx, of those that want logprobs
        for seq_idx in batch.sampled_indices:
            params = batch.entries[seq_idx].seq.sampling.params
            if params.logprobs is not None:
                self._params[seq_idx] = params
        self.is_needed = bool(self._params)
        self._kept: list[Tensor] = []
        self._kept_rows: dict[tuple[int, int], int] = {}  # (seq_idx, offset) -> row among those kept
        self._ranked: RankedLogprobs | None = None

    def keep(self, logits: Tensor, mode: LogprobsMode) -> None:
        """Copies the rows of the sequences that want this mode: before the logits pipeline, or after it."""
        wanted = []
        for row, (seq_idx, offset) in enumerate(self._padded.rows()):
            if seq_idx in self._params and self._params[seq_idx].logprobs_mode == mode:
                wanted.append(row)
                self._kept_rows[seq_idx, offset] = len(self._kept_rows)
        if wanted:
            self._kept.append(logits.index_select(0, upload(wanted, logits.device)))

    def rank(self, kernels: Kernels, tokens: Tensor) -> None:
        """Ranks the new tokens, [seqs, draft length + 1], in the kept rows."""
        if not self._kept:
            return
        token_row = {seq_idx: row for row, seq_idx in enumerate(self._padded.seq_indices)}
        indices = upload([(token_row[seq_idx], offset) for seq_idx, offset in self._kept_rows], tokens.device)
        num_top = max(params.logprobs or 0 for params in self._params.values())
        self._ranked = RankedLogprobs(kernels, torch.cat(self._kept), tokens[indices.unbind(1)], num_top)
        self._kept = []

    def rows(self, seq_idx: int, num_tokens: int) -> list[Iterable[RankedToken]]:
        """Returns the logprobs of a sequence's new tokens, or nothing if it did not ask for them."""
        if self._ranked is None or seq_idx not in self._params:
            return []
        num_top = self._params[seq_idx].logprobs or 0
        return [self._ranked.row(self._kept_rows[seq_idx, offset], num_top) for offset in range(num_tokens)]


class PromptLogprobs:
    """The logprobs of the prompt tokens that one prefill chunk predicts."""

    def __init__(
        self, model: LanguageModel, device_state: DeviceState, entry: ScheduledSequence[SequenceState], hidden: Tensor
    ) -> None:
        """`hidden` is [chunk, width]."""
        seq = entry.seq
        chunk_start = entry.start_bound
        # After a preemption the chunk may repeat rows that were scored before.
        start = max(chunk_start, seq.prompt_logprobs_start or 0)
        end = min(entry.end_bound, seq.sampling.prompt_length - 1)
        self._num_top = seq.sampling.params.prompt_logprobs or 0
        self._parts = []
        for part_start in range(start, end, ROWS_AT_ONCE):
            part_end = min(part_start + ROWS_AT_ONCE, end)
            logits = model.logits(hidden[part_start - chunk_start : part_end - chunk_start])
            next_tokens = device_state.slot_state.tokens[entry.slot, part_start + 1 : part_end + 1]
            self._parts.append(RankedLogprobs(device_state.kernels, logits, next_tokens, self._num_top))

    def rows(self) -> list[Iterable[RankedToken]]:
        return [part.row(row, self._num_top) for part in self._parts for row in range(len(part))]

"""Gathers the model's raw probabilities for one step's tokens, for the requests that asked for fields."""

import math

import torch
from torch import Tensor

from surefoot.engine.fields.evidence import TokenEvidence
from surefoot.kernels.base import Kernels
from surefoot.kernels.runtime.inputs import PaddedBatch
from surefoot.kernels.runtime.transfer import Download, upload
from surefoot.kernels.types import Masks
from surefoot.sampling.batch import StepBatch

NUM_RIVALS = 8


class SampleEvidence:
    """The evidence for a step's new tokens. It keeps the raw logprobs that are wanted until the tokens are known."""

    def __init__(self, batch: StepBatch, padded: PaddedBatch) -> None:
        self._padded = padded
        self._seq_indices = {index for index in batch.sampled_indices if batch.entries[index].seq.fields is not None}
        self.is_needed = bool(self._seq_indices)
        self._kept_rows: dict[tuple[int, int], int] = {}  # (seq_idx, offset) -> row among those kept
        self._logprobs: Tensor | None = None

    def keep(self, kernels: Kernels, raw_logits: Tensor, masks: Masks | None) -> None:
        """Takes the wanted rows' logprobs, and notes whether each row's mask allows its likeliest token."""
        if not self.is_needed:
            return
        wanted = []
        for row, (seq_idx, offset) in enumerate(self._padded.rows()):
            if seq_idx in self._seq_indices:
                wanted.append(row)
                self._kept_rows[seq_idx, offset] = len(self._kept_rows)
        rows = upload(wanted, raw_logits.device)
        self._logprobs = kernels.log_softmax(raw_logits.index_select(0, rows))
        likeliest = self._logprobs.max(1).indices
        self._forbidden = torch.full_like(likeliest, -1)
        if masks is not None:
            is_allowed = masks.words[masks.rows[rows], likeliest >> 5] >> (likeliest & 31) & 1
            self._forbidden = torch.where(is_allowed.bool(), self._forbidden, likeliest)

    def gather(self, tokens: Tensor) -> None:
        """Starts copying the evidence for the new tokens, [seqs, draft length + 1], to the host."""
        logprobs = self._logprobs
        if logprobs is None:
            return
        self._logprobs = None
        token_row = {seq_idx: row for row, seq_idx in enumerate(self._padded.seq_indices)}
        indices = upload([(token_row[seq_idx], offset) for seq_idx, offset in self._kept_rows], tokens.device)
        top = logprobs.topk(min(NUM_RIVALS + 1, logprobs.shape[1])).indices
        token_ids = torch.cat([tokens[indices.unbind(1)][:, None], top], dim=1)
        self._top_logprobs = Download(logprobs.gather(1, token_ids))
        self._token_ids = Download(torch.cat([self._forbidden[:, None], token_ids], dim=1))

    def rows(self, seq_idx: int, num_tokens: int) -> list[TokenEvidence]:
        """Returns the evidence for a sequence's new tokens, or nothing if it did not ask. Waits for the device."""
        if seq_idx not in self._seq_indices:
            return []
        return [self._row(self._kept_rows[seq_idx, offset]) for offset in range(num_tokens)]

    def _row(self, row: int) -> TokenEvidence:
        forbidden, chosen, *top = self._token_ids.result()[row].tolist()
        chosen_logprob, *top_logprobs = self._top_logprobs.result()[row].tolist()
        # topk breaks ties as it likes, so those that tie with the last are dropped, and the rest are sorted anew.
        rivals = [
            (token, math.exp(logprob))
            for token, logprob in zip(top, top_logprobs, strict=True)
            if token != chosen and logprob > top_logprobs[-1]
        ]
        rivals.sort(key=lambda rival: (-rival[1], rival[0]))
        probability = 0.0 if math.isnan(chosen_logprob) else math.exp(chosen_logprob)
        return TokenEvidence(chosen, probability, rivals, None if forbidden < 0 else forbidden)

"""The masks of one step: one for each draft position of each constrained sequence."""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from surefoot.kernels.types import Masks, Roles
from surefoot.structured.backends.interface import MaskJob
from surefoot.structured.draft_masks import DraftMasks, MaskTimeBudget
from surefoot.structured.matcher import Matcher, TokenMask
from surefoot.structured.matching.roles import Role
from surefoot.structured.tokens.bitmask import empty_mask, full_mask, mask_words

SeqOffsets = Sequence[tuple[int, int]]
"""Rows of logits, each as `(seq_idx, offset)`, where `offset` is the number of draft tokens before the row.

A `seq_idx` that the step does not have, such as padding's, is unconstrained.
"""

# Handing less work than this to other threads costs more than doing it.
_MIN_SEQS_FOR_A_BATCH = 4
_MIN_SECONDS_FOR_A_THREAD = 200e-6

# The first two masks of every batch, which rows without a mask of their own share.
_ALLOW_ALL = 0
_ALLOW_NONE = 1


@functools.cache
def _thread_pool(num_threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(num_threads, "surefoot-masks")


@functools.cache
def _shared_masks(num_words: int) -> np.ndarray:
    return np.stack([full_mask(num_words), empty_mask(num_words)])


def _as_int32_tensor(words: np.ndarray) -> Tensor:
    return torch.from_numpy(words.view(np.int32))


class StepMasks:
    """Computes each mask of a step when it is first asked for, so the target gets the masks that the drafter had.

    Most are first asked for by the sampler, after the forward pass has been launched, and are filled in one call.
    `rollback` must end the step.
    """

    def __init__(self, matchers: Sequence[Matcher | None], vocab_size: int) -> None:
        time_budget = MaskTimeBudget()
        self.seqs = {
            seq_idx: DraftMasks(matcher, time_budget) for seq_idx, matcher in enumerate(matchers) if matcher is not None
        }
        """By seq_idx, the sequences that have a matcher."""
        self._num_words = mask_words(vocab_size)
        self._unread_tokens: Callable[[], Iterable[tuple[int, int]]] | None = None

    def rollback(self) -> None:
        """Takes every matcher back to its sequence's confirmed tokens."""
        for seq in self.seqs.values():
            seq.rollback()

    def drop(self, seq_idx: int) -> None:
        """Leaves a sequence unconstrained, as it has ended and the step's tokens for it will be thrown away."""
        self.seqs.pop(seq_idx, None)

    def append_later(self, read_tokens: Callable[[], Iterable[tuple[int, int]]]) -> None:
        """Appends draft tokens that are still on the device. `read_tokens` waits, and gives each (seq_idx, token)."""
        self._unread_tokens = read_tokens

    def batch_masks(self, rows: SeqOffsets, without_closing: bool = False) -> Masks | None:
        """Computes the masks of the rows, as host tensors for the kernels. None if no row is constrained.

        A sequence's rows must come in the order of their offsets. A row past the end of its draft allows no token.
        """
        seqs = self.seqs
        last_offsets = {seqs[seq_idx]: offset for seq_idx, offset in rows if seq_idx in seqs} if seqs else {}
        if not last_offsets:
            return None
        self._read_tokens()
        self._compute_masks(last_offsets)
        masks = list(_shared_masks(self._num_words))
        mask_indices = []
        for seq_idx, offset in rows:
            seq = seqs.get(seq_idx)
            if seq is None or offset >= len(seq.masks):
                mask_indices.append(_ALLOW_ALL if seq is None else _ALLOW_NONE)
                continue
            token_mask = seq.masks[offset]
            mask_indices.append(len(masks))
            if without_closing and token_mask.without_closing is not None:
                masks.append(token_mask.without_closing)
            else:
                masks.append(token_mask.mask)
        words = np.concatenate(masks).reshape(len(masks), -1)
        return Masks(_as_int32_tensor(words), torch.from_numpy(np.array(mask_indices)))  # [masks, words], [rows]

    def batch_roles(self, rows: SeqOffsets, max_offset: int) -> Roles | None:
        """For each row, its sequence's penalty roles at offsets 0 to `max_offset`, as host tensors for the kernels.

        The rows' masks must have been computed. None if no sequence's penalties exempt structure.
        """
        exempting = {seq_idx: seq for seq_idx, seq in self.seqs.items() if seq.matcher.options.exempts_structure}
        if not exempting:
            return None
        paths = np.full((len(rows), max_offset + 1), Role.FREE_TEXT, np.int64)
        for row, (seq_idx, _) in enumerate(rows):
            if seq_idx in exempting:
                known = exempting[seq_idx].roles[: max_offset + 1]
                paths[row, : len(known)] = known
        role_masks = next(iter(exempting.values())).matcher.vocabulary.role_masks
        return Roles(_as_int32_tensor(role_masks), torch.from_numpy(paths))  # [roles, words], [rows, width]

    def no_masks(self, num_rows: int) -> Masks:
        """Masks that allow every token, for a graph that always takes some."""
        return Masks(_as_int32_tensor(_shared_masks(self._num_words)), torch.full((num_rows,), _ALLOW_ALL))

    def no_roles(self, num_rows: int, max_offset: int) -> Roles:
        """Roles under which penalties apply to every token, for a graph that always takes some."""
        paths = torch.full((num_rows, max_offset + 1), Role.FREE_TEXT)  # whose mask is the first, as _ALLOW_ALL is
        return Roles(_as_int32_tensor(_shared_masks(self._num_words)), paths)

    def closing_masks(self) -> dict[tuple[int, int], TokenMask]:
        """By (seq_idx, offset), the computed masks that a token budget has narrowed."""
        return {
            (seq_idx, offset): token_mask
            for seq_idx, seq in self.seqs.items()
            if seq.matcher.options.close_within is not None
            for offset, token_mask in enumerate(seq.masks)
            if token_mask.without_closing is not None
        }

    def _read_tokens(self) -> None:
        if self._unread_tokens is not None:
            for seq_idx, token in self._unread_tokens():
                if seq_idx in self.seqs:
                    self.seqs[seq_idx].draft.append(token)
            self._unread_tokens = None

    def _compute_masks(self, last_offsets: dict[DraftMasks, int]) -> None:
        """Computes each sequence's masks up to its offset: in one parallel call where it can, and the rest singly."""
        if len(last_offsets) >= _MIN_SEQS_FOR_A_BATCH:
            self._compute_in_one_call(last_offsets)
        missing = [(seq, offset) for seq, offset in last_offsets.items() if seq.lacks(offset)]
        slow = [each for each in missing if each[0].matcher.mask_timer.last_seconds > _MIN_SECONDS_FOR_A_THREAD]
        if len(slow) > 1 and torch.get_num_threads() > 1:  # the libraries release the GIL
            pool = _thread_pool(torch.get_num_threads())
            for future in [pool.submit(seq.mask_at, offset) for seq, offset in slow]:
                future.result()
        for seq, offset in missing:
            seq.mask_at(offset)

    def _compute_in_one_call(self, last_offsets: dict[DraftMasks, int]) -> None:
        jobs: dict[DraftMasks, MaskJob] = {}
        for seq, offset in last_offsets.items():
            if (job := seq.batch_job(offset)) is not None:
                jobs[seq] = job
        if not jobs:
            return
        started = time.perf_counter()
        recognizer_type = type(next(iter(jobs.values())).recognizer)
        results = recognizer_type.compute_masks(list(jobs.values()), torch.get_num_threads())
        seconds_per_mask = (time.perf_counter() - started) / max(1, sum(map(len, results)))
        for seq, masks in zip(jobs, results, strict=True):
            seq.take_batch_result(masks[:, : self._num_words], seconds_per_mask)

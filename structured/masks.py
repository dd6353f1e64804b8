"""The masks of one step: one for each draft position of each constrained sequence."""

import functools
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np
import torch
from torch import Tensor

from surefoot.kernels.runtime.transfer import Download
from surefoot.kernels.types import Masks, Roles
from surefoot.structured.matcher import Matcher, TokenMask
from surefoot.structured.matching.roles import Role
from surefoot.structured.tokens.bitmask import allows, empty_mask, full_mask, mask_words

SeqOffsets = Sequence[tuple[int, int]]
"""Rows of logits, each as `(seq_idx, offset)`, where `offset` is the number of draft tokens before the row.

A `seq_idx` that the step does not have, such as padding's, is unconstrained.
"""

_MIN_SECONDS_FOR_A_THREAD = 200e-6  # handing a quicker mask to a thread costs more than computing it

# The first two masks of every batch, which rows without a mask of their own share.
_ALLOW_ALL = 0
_ALLOW_NONE = 1


@functools.cache
def _thread_pool(num_threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(num_threads, "surefoot-masks")


def _as_int32_tensor(words: np.ndarray) -> Tensor:
    return torch.from_numpy(words.view(np.int32))


class _SequenceMasks:
    """The masks along one sequence's draft. Computing them advances the matcher through the draft."""

    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher
        self.draft: list[int] = []  # the draft tokens that have reached the host
        self.masks: list[TokenMask] = []  # by offset: masks[j] is for the token after j draft tokens
        self.roles: list[Role] = []  # by offset
        self.has_ended = False  # at a stop token or a forbidden token; nothing after that can be accepted

    def compute_up_to(self, offset: int) -> None:
        """Computes the missing masks up to and including that at `offset`, unless the draft ends first."""
        matcher = self.matcher
        while len(self.masks) <= offset and not self.has_ended:
            if self.masks:
                self._consume(self.draft[len(self.masks) - 1])
            if not self.has_ended:
                self.masks.append(matcher.mask_timer.measure(matcher.compute_mask))
                self.roles.append(matcher.role)

    def _consume(self, token: int) -> None:
        if token in self.matcher.options.stop_ids or not allows(self.masks[-1].mask, token):
            self.has_ended = True
        else:
            self.has_ended = not self.matcher.consume_token(token)

    def rollback(self) -> None:
        """Takes the matcher back to the start of the draft."""
        self.matcher.rollback(max(0, len(self.masks) - 1))


class StepMasks:
    """Computes each mask of a step on demand, once, so the target gets the same masks that the drafter had.

    Masks trail the device by one token. A draft token starts its copy to the host when it is drawn, and is waited for
    only when the mask after it is needed, by which time the next forward pass has been launched. A batch with no
    constraint copies nothing.

    Use it as a context manager: on exit, every matcher is rolled back to its sequence's confirmed tokens.
    """

    def __init__(self, matchers: Sequence[Matcher | None], vocab_size: int) -> None:
        self._seqs = {
            seq_idx: _SequenceMasks(matcher) for seq_idx, matcher in enumerate(matchers) if matcher is not None
        }
        self._num_words = mask_words(vocab_size)
        self._downloads: deque[tuple[Download, Sequence[int]]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for seq in self._seqs.values():
            seq.rollback()

    def has_matcher(self, seq_idx: int) -> bool:
        return seq_idx in self._seqs

    def has_ended(self, seq_idx: int) -> bool:
        """Whether the sequence's draft is known to have reached a stop token or a forbidden token."""
        return seq_idx in self._seqs and self._seqs[seq_idx].has_ended

    def append_device_tokens(self, tokens: Tensor, seq_indices: Sequence[int]) -> None:
        """Appends one draft token to each of the sequences, and starts copying the tokens to the host.

        `tokens` is [len(seq_indices)]. A sequence whose draft has ended may have any token.
        """
        self._downloads.append((Download(tokens), seq_indices))

    def append_host_token(self, seq_idx: int, token: int) -> None:
        """Appends a draft token that the host has. None of the sequence's earlier ones may have been device tokens."""
        if seq_idx in self._seqs:
            self._seqs[seq_idx].draft.append(token)

    def compute_mask(self, seq_idx: int, offset: int) -> TokenMask | None:
        """Computes one mask of a constrained sequence whose first `offset` draft tokens are on the host.

        Returns None if the draft has ended before `offset`.
        """
        self._seqs[seq_idx].compute_up_to(offset)
        return self.cached_mask(seq_idx, offset)

    def cached_mask(self, seq_idx: int, offset: int) -> TokenMask | None:
        """A mask that has been computed. None if the sequence is unconstrained, or its draft ended before `offset`."""
        seq = self._seqs.get(seq_idx)
        return seq.masks[offset] if seq is not None and offset < len(seq.masks) else None

    def batch_masks(self, rows: SeqOffsets, without_closing: bool = False) -> Masks | None:
        """Computes the masks of the rows, as host tensors for the kernels. None if no row is constrained.

        A row past the end of its draft allows no token.
        """
        last_offsets = {seq_idx: offset for seq_idx, offset in sorted(rows) if seq_idx in self._seqs}
        if not last_offsets:
            return None
        self._wait_for_tokens(last_offsets)
        self._compute_masks(last_offsets)
        masks = [full_mask(self._num_words), empty_mask(self._num_words)]
        mask_indices = []
        for seq_idx, offset in rows:
            token_mask = self.cached_mask(seq_idx, offset)
            if token_mask is None:
                mask_indices.append(_ALLOW_NONE if seq_idx in self._seqs else _ALLOW_ALL)
                continue
            mask_indices.append(len(masks))
            if without_closing and token_mask.without_closing is not None:
                masks.append(token_mask.without_closing)
            else:
                masks.append(token_mask.mask)
        return Masks(_as_int32_tensor(np.stack(masks)), torch.tensor(mask_indices))  # [masks, words], [rows]

    def batch_roles(self, rows: SeqOffsets, max_offset: int) -> Roles | None:
        """For each row, its sequence's penalty roles at offsets 0 to `max_offset`, as host tensors for the kernels.

        The rows' masks must have been computed. None if no row's penalties exempt structure.
        """
        matchers = (self._seqs[seq_idx].matcher for seq_idx, _ in rows if seq_idx in self._seqs)
        exempting = next((matcher for matcher in matchers if matcher.options.exempts_structure), None)
        if exempting is None:
            return None
        width = max_offset + 1
        roles = []
        for seq_idx, _ in rows:
            known = self._seqs[seq_idx].roles[:width] if seq_idx in self._seqs else []
            roles.append(known + [Role.FREE_TEXT] * (width - len(known)))
        role_masks = _as_int32_tensor(exempting.vocabulary.role_masks)
        return Roles(role_masks, torch.tensor(roles, dtype=torch.int64))  # [roles, words], [rows, width]

    def _wait_for_tokens(self, last_offsets: dict[int, int]) -> None:
        """Finishes downloads, oldest first, until the host has each sequence's draft tokens before its offset."""
        while self._downloads and any(len(self._seqs[idx].draft) < offset for idx, offset in last_offsets.items()):
            download, seq_indices = self._downloads.popleft()
            for seq_idx, token in zip(seq_indices, download.result().tolist(), strict=True):
                self.append_host_token(seq_idx, token)

    def _compute_masks(self, last_offsets: dict[int, int]) -> None:
        """Computes each sequence's masks up to its offset. The libraries release the GIL, so slow ones use threads."""
        work = [(self._seqs[seq_idx], offset) for seq_idx, offset in last_offsets.items()]
        slow = [
            (seq, offset)
            for seq, offset in work
            if seq.matcher.mask_timer.last_seconds > _MIN_SECONDS_FOR_A_THREAD and len(seq.masks) <= offset
        ]
        if len(slow) > 1 and torch.get_num_threads() > 1:
            pool = _thread_pool(torch.get_num_threads())
            futures = [pool.submit(seq.compute_up_to, offset) for seq, offset in slow]
            for future in futures:
                future.result()
        for seq, offset in work:
            seq.compute_up_to(offset)

"""The one place where drafts are kept between the proposer, which writes them, and the verifier, which takes them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.kernels.runtime.inputs import PaddedBatch
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.runtime.transfer import upload
from surefoot.sampling.device_state import DeviceState
from surefoot.spec_decode.config import MAX_DRAFT_LEN
from surefoot.spec_decode.types import DraftTokens, DrawCall, HostDraftToken

NO_PROBS = 0
"""The `prob_row` of a token that was not sampled, whose draft probability is 1. Unwanted probabilities land there."""


class _StoreArgs(NamedTuple):
    """The static arguments of `_draw_and_store`. In a graph all the flags are set."""

    draw_stage: Callable[..., DraftTokens]
    draw_args: Hashable
    write_tokens: bool
    keep_probs: bool
    find_confidence: bool


class DraftBuffer:
    """Owns a step's draft tokens, their draft probabilities and their lengths, on the device.

    Tokens lie just past each slot's confirmed tokens, where forward passes and penalties find them.
    """

    def __init__(self, device_state: DeviceState, max_sampled_tokens: int) -> None:
        """`max_sampled_tokens` is the most draft tokens of one step whose probabilities are kept."""
        self._launcher = device_state.launcher
        self._timeline = device_state.timeline
        self._slot_state = device_state.slot_state
        self._device = device_state.device
        self.probs = lazy_zeros((1 + max_sampled_tokens, self._slot_state.vocab_size), torch.float32, self._device)
        # By slot: where a draft ends because a token that the host did not read was not valid.
        self._valid_lens = torch.full((device_state.num_slots + 1,), MAX_DRAFT_LEN, device=self._device)
        self.reset()

    def reset(self) -> None:
        """Forgets the last step's drafts."""
        self._pending: list[int] = []  # the slot, offset and id of each token that only the host has so far
        self._prob_rows: dict[tuple[int, int], int] = {}  # (slot, offset) -> row of `probs`, unless it is NO_PROBS
        self._last_prob_row = NO_PROBS

    def write_from_host(self, slot: int, offset: int, token: int, prob_row: int) -> None:
        """Adds a token that the host knows. It reaches the device at the next `flush`."""
        self._pending += (slot, offset, token)
        if prob_row != NO_PROBS:
            self._prob_rows[slot, offset] = prob_row

    def flush(self) -> None:
        """Copies the tokens from `write_from_host` to the device. Call it before a pass that reads them."""
        if self._pending:
            slots, offsets, tokens = upload(self._pending, self._device).view(-1, 3).unbind(1)
            self._slot_state.write_drafts(slots, offsets, tokens)
            self._pending.clear()

    def draw_and_write(self, call: DrawCall, padded: PaddedBatch, offset: int, keep_probs: Sequence[bool]) -> Tensor:
        """Draws each sequence's draft token at `offset`, and adds it without waiting.

        `keep_probs` says, for each real sequence, whether the verifier will need its draft probabilities. The result is
        on the device, and has the tokens in its first column.
        """
        prob_rows = self._take_prob_rows(keep_probs)
        for slot, prob_row in zip(padded.slots, prob_rows, strict=False):
            if prob_row != NO_PROBS:
                self._prob_rows[slot, offset] = prob_row
        args = _StoreArgs(call.stage, call.static_args, True, any(keep_probs), False)
        return self._launch(args, call, padded, padded.slots, offset, prob_rows)

    def draw_and_read(self, call: DrawCall, padded: PaddedBatch, keep_probs: Sequence[bool]) -> list[HostDraftToken]:
        """Draws a token for each sequence, and waits for them. The host may then add each by `write_from_host`."""
        prob_rows = self._take_prob_rows(keep_probs)
        args = _StoreArgs(call.stage, call.static_args, False, any(keep_probs), True)
        drawn = self._launch(args, call, padded, [self._slot_state.pad_slot] * len(padded.slots), 0, prob_rows)
        rows = self._timeline.read(self._timeline.download(drawn)).tolist()
        return [_host_token(row, prob_row) for row, prob_row in zip(rows, prob_rows, strict=False)]

    def prob_rows(self, slots: Sequence[int], width: int) -> Tensor:
        """Returns [seqs, width] on the host: each draft token's row of `probs`."""
        rows = np.full((len(slots), width), NO_PROBS, np.int64)
        if width and self._prob_rows:
            index_of = {slot: index for index, slot in enumerate(slots)}
            for (slot, offset), prob_row in self._prob_rows.items():
                rows[index_of[slot], offset] = prob_row
        return torch.from_numpy(rows)

    def take(self, slots: Tensor, max_lens: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Returns the draft tokens, [seqs, width], and the drafts' true lengths, [seqs]. It runs inside a stage."""
        lens = max_lens
        if width:
            lens = max_lens.minimum(self._valid_lens[slots])
            self._valid_lens.index_fill_(0, slots, MAX_DRAFT_LEN)
        return self._slot_state.read_drafts(slots, width), lens

    def _take_prob_rows(self, keep_probs: Sequence[bool]) -> list[int]:
        rows = []
        for is_kept in keep_probs:
            self._last_prob_row += is_kept
            rows.append(self._last_prob_row if is_kept else NO_PROBS)
        return rows

    def _launch(
        self,
        args: _StoreArgs,
        call: DrawCall,
        padded: PaddedBatch,
        slots: Sequence[int],
        offset: int,
        prob_rows: Sequence[int],
    ) -> Tensor:
        if not padded.eager:
            args = args._replace(write_tokens=True, keep_probs=True, find_confidence=True)
        table = [slots, [offset] * len(slots), padded.pad(prob_rows, NO_PROBS)]
        return self._launcher.run(self._draw_and_store, args, table, *call.inputs, eager=padded.eager)

    def _draw_and_store(self, args: _StoreArgs, table: Tensor, *draw_inputs: Any) -> Tensor:
        """The stage that draws tokens and stores them. `table` is [3, seqs]: slots, offsets, rows of `probs`.

        Returns [seqs, 5]: token, is_valid, confidence, top token, acceptance. A copied token has only the first two,
        and only some drafters give the last.
        """
        drawn = args.draw_stage(args.draw_args, *draw_inputs)
        slots, offsets, prob_rows = table.unbind()
        if args.write_tokens:
            self._slot_state.write_drafts(slots, offsets, drawn.tokens)
            lens = self._valid_lens[slots]
            self._valid_lens[slots] = torch.where(drawn.is_valid, lens, torch.minimum(lens, offsets))
        columns = [drawn.tokens, drawn.is_valid]
        if drawn.scores is not None and (args.keep_probs or args.find_confidence):
            probs = drawn.scores.softmax(1)
            if args.keep_probs:
                self.probs.index_copy_(0, prob_rows, probs)
            if args.find_confidence:
                columns += probs.max(1)
                columns += [] if drawn.acceptance is None else [drawn.acceptance]
        return torch.stack([column.double() for column in columns], 1)


def _host_token(row: Sequence[float], prob_row: int) -> HostDraftToken:
    token, is_valid, *distribution = row
    if not distribution:
        return HostDraftToken(int(token), bool(is_valid), None, int(token), prob_row)
    confidence, top_token, *acceptance = distribution
    return HostDraftToken(int(token), bool(is_valid), confidence, int(top_token), prob_row, *acceptance)

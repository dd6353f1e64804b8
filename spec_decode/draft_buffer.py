"""The one place where drafts are kept between the proposer, which writes them, and the verifier, which takes them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.kernels.runtime.inputs import PAD_INDEX
from surefoot.kernels.runtime.launcher import Deferred
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.runtime.transfer import Download, upload
from surefoot.sampling.batch import StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.spec_decode.config import MAX_DRAFT_LEN
from surefoot.spec_decode.types import DraftTokens, HostDraftToken

NO_PROBS = 0
"""The `prob_row` of a token that was not sampled, whose draft probability is 1. Unwanted probabilities land there."""


class DraftWrite(NamedTuple):
    """What to do with one row of `DraftTokens`."""

    seq_idx: int
    offset: int
    keep_probs: bool  # whether the verifier will need the draft probabilities
    read_back: bool = False  # if so, the token is not written: the host decides, and may call `write_from_host`


class _StoreFlags(NamedTuple):
    """What some row needs: the static arguments of `_store`."""

    write_tokens: bool
    keep_probs: bool
    read_back: bool


class _Stored(NamedTuple):
    tokens: Tensor  # [seqs]
    readback: Tensor | None  # [seqs, 4] token, is_valid, confidence, top token; only the first two for copied tokens


class DraftBuffer:
    """Owns a step's draft tokens, their draft probabilities and their lengths, on the device.

    Tokens lie just past each slot's confirmed tokens, where forward passes and penalties find them. Each token that is
    written also goes to the batch's masks, so that the grammar follows the draft.
    """

    def __init__(self, device_state: DeviceState, max_sampled_tokens: int) -> None:
        """`max_sampled_tokens` is the most draft tokens of one step whose probabilities are kept."""
        self._launcher = device_state.launcher
        self._slot_state = device_state.slot_state
        self._device = device_state.device
        self.probs = lazy_zeros((1 + max_sampled_tokens, self._slot_state.vocab_size), torch.float32, self._device)
        # By slot: where a draft ends because a token that the host did not read was not valid.
        self._valid_lens = torch.full((device_state.num_slots + 1,), MAX_DRAFT_LEN, device=self._device)
        self.reset()

    def reset(self) -> None:
        """Forgets the last step's drafts."""
        self._pending: list[tuple[int, int, int]] = []  # (slot, offset, token) that only the host has so far
        self._prob_rows: dict[tuple[int, int], int] = {}  # (seq_idx, offset) -> row of `probs`
        self._last_prob_row = NO_PROBS

    def write_from_host(self, batch: StepBatch, seq_idx: int, offset: int, token: int, prob_row: int) -> None:
        """Adds a token that the host knows. It reaches the device at the next `flush`."""
        batch.masks.append_host_token(seq_idx, token)
        self._pending.append((batch.entries[seq_idx].slot, offset, token))
        self._prob_rows[seq_idx, offset] = prob_row

    def flush(self) -> None:
        """Copies the tokens from `write_from_host` to the device. Call it before a pass that reads them."""
        if self._pending:
            self._launcher.flush()
            slots, offsets, tokens = upload(self._pending, self._device).unbind(1)
            self._slot_state.write_drafts(slots, offsets, tokens)
            self._pending.clear()

    def write_from_device(
        self, batch: StepBatch, drawn: Deferred[DraftTokens], writes: Sequence[DraftWrite]
    ) -> dict[int, HostDraftToken]:
        """Adds the tokens that a drafter drew, one for each of `writes`.

        Returns, by seq_idx, those that were to be read back instead. Only that waits for the device.
        """
        prob_rows = [self._next_prob_row() if write.keep_probs else NO_PROBS for write in writes]
        # A row that is read back is written to the pad slot, as padding is.
        padded = batch.pad([PAD_INDEX if write.read_back else write.seq_idx for write in writes])
        offsets = [0 if write.read_back else write.offset for write in writes]
        table = list(zip(padded.slots, padded.pad(offsets, 0), padded.pad(prob_rows, NO_PROBS), strict=True))
        flags = _StoreFlags(
            write_tokens=not all(write.read_back for write in writes),
            keep_probs=any(write.keep_probs for write in writes),
            read_back=any(write.read_back for write in writes),
        )
        # If the draw has already run, it was eager, and this follows it.
        stored = self._launcher.run(self._store, flags, drawn, table, eager=drawn.is_ready)
        if any(map(batch.masks.has_matcher, padded.seq_indices)):
            batch.masks.append_device_tokens(stored.value.tokens, padded.seq_indices)

        readback = _download(stored.value) if flags.read_back else []
        host_tokens = {}
        for row, write in enumerate(writes):
            if write.read_back:
                host_tokens[write.seq_idx] = _host_token(readback[row], prob_rows[row])
            else:
                self._prob_rows[write.seq_idx, write.offset] = prob_rows[row]
        return host_tokens

    def prob_rows(self, seq_indices: Sequence[int], width: int) -> Tensor:
        """Returns [seqs, width] on the host: each draft token's row of `probs`."""
        rows = [[self._prob_rows.get((seq_idx, j), NO_PROBS) for j in range(width)] for seq_idx in seq_indices]
        return torch.tensor(rows, dtype=torch.int64)

    def take(self, slots: Tensor, max_lens: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Returns the draft tokens, [seqs, width], and the drafts' true lengths, [seqs]. It runs inside a stage."""
        lens = max_lens
        if width:
            lens = max_lens.minimum(self._valid_lens[slots])
            self._valid_lens.index_fill_(0, slots, MAX_DRAFT_LEN)
        return self._slot_state.read_drafts(slots, width), lens

    def _next_prob_row(self) -> int:
        self._last_prob_row += 1
        return self._last_prob_row

    def _store(self, flags: _StoreFlags, drawn: DraftTokens, table: Tensor) -> _Stored:
        """The stage that stores drawn tokens. `table` is [seqs, 3]: slot, offset, row of `probs`."""
        slots, offsets, prob_rows = table.unbind(1)
        if flags.write_tokens:
            self._slot_state.write_drafts(slots, offsets, drawn.tokens)
            lens = self._valid_lens[slots]
            self._valid_lens[slots] = torch.where(drawn.is_valid, lens, torch.minimum(lens, offsets))
        columns = [drawn.tokens, drawn.is_valid]
        if drawn.scores is not None and (flags.keep_probs or flags.read_back):
            probs = drawn.scores.softmax(1)
            if flags.keep_probs:
                self.probs.index_copy_(0, prob_rows, probs)
            if flags.read_back:
                confidence, top_tokens = probs.max(1)
                columns += [confidence, top_tokens]
        readback = torch.stack([column.double() for column in columns], 1) if flags.read_back else None
        return _Stored(drawn.tokens, readback)


def _download(stored: _Stored) -> list[list[float]]:
    assert stored.readback is not None
    return Download(stored.readback).result().tolist()


def _host_token(row: Sequence[float], prob_row: int) -> HostDraftToken:
    token, is_valid, *distribution = row
    if not distribution:
        return HostDraftToken(int(token), bool(is_valid), None, int(token), prob_row)
    confidence, top_token = distribution
    return HostDraftToken(int(token), bool(is_valid), confidence, int(top_token), prob_row)

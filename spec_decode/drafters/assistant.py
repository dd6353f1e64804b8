"""Drafts with Gemma 4's assistant, which attends to the target's KV cache and has none of its own.

A pass takes one token and a feature. At first those are the last confirmed token, and the target's output at the
position before it. After that they are a draft token, and the assistant's own last output. The position never moves.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from surefoot.kernels.paging import CacheSize
from surefoot.kernels.runtime.inputs import PAD_INDEX, BatchShape
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.types import Masks, PagedBatch
from surefoot.sampling.batch import StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.sampling.pipeline import LogitRows
from surefoot.spec_decode.drafters.base import DraftSession, Offsets
from surefoot.spec_decode.drafters.sampling import SamplingDrafter, SamplingSession
from surefoot.spec_decode.types import DraftLogits, PassSize


class AssistantNetwork(Protocol):
    aux_hidden_state_layers: Sequence[int]
    width: int
    feature_width: int

    def allocate_cache(self, size: CacheSize) -> None:
        """Attaches it to the target's new cache."""

    def target_features(self, target_output: Tensor) -> Tensor: ...

    def feedback(self, hidden: Tensor) -> Tensor:
        """Turns its own output into a stand-in for the target's features."""

    def forward(self, tokens: Tensor, features: Tensor, batch: PagedBatch) -> Tensor: ...

    def logits(self, hidden: Tensor, wanted: Masks | None) -> Tensor: ...


class AssistantDrafter(SamplingDrafter):
    """Runs the assistant once for each draft token. As the `HiddenStateSink`, it keeps the target's latest outputs."""

    def __init__(self, network: AssistantNetwork, device_state: DeviceState) -> None:
        super().__init__(device_state)
        self.network = network
        self.hidden_state_sink = self
        self.aux_hidden_state_layers = network.aux_hidden_state_layers
        num_slots = device_state.num_slots + 1
        # Any row that a step verifies may turn out to be the last that is kept. So each slot has a ring of them, by
        # position, and then one entry for the rows that are not wanted.
        self._ring_length = 1 + device_state.max_draft_len
        shape = num_slots, self._ring_length + 1, network.feature_width
        self._target_outputs = lazy_zeros(shape, torch.float32, device_state.device)
        self._last_hidden = lazy_zeros((num_slots, network.width), torch.float32, device_state.device)

    def begin(self, batch: StepBatch) -> DraftSession:
        return _AssistantSession(self, batch)

    def allocate_cache(self, size: CacheSize) -> None:
        self.network.allocate_cache(size)

    def warm_up(self, batch: StepBatch, query_lens: Sequence[int]) -> None:
        if max(query_lens) == 1:
            padded = batch.pad([PAD_INDEX] * len(query_lens))
            self.device_state.launcher.run_forward(self.token_stage, padded, padded.pad([], 0))

    def write(self, aux_hidden_states: Sequence[Tensor], batch: PagedBatch) -> None:
        """Keeps the target's output at each sequence's last confirmed token and draft tokens."""
        is_wanted = batch.positions >= self.device_state.slot_state.lengths[batch.slots] - 1
        entries = torch.where(is_wanted, batch.positions % self._ring_length, self._ring_length)
        self._target_outputs[batch.slots, entries] = aux_hidden_states[0]

    def token_stage(self, shape: BatchShape, slots: Tensor, query_start: Tensor, offsets: Tensor) -> None:
        """Runs the token before each sequence's offset."""
        state = self.device_state
        lengths = state.slot_state.lengths[slots]
        positions = (lengths - 2).clamp(min=0)  # the last that the target has run; padding has none
        _, batch = state.input_builder(shape, slots, query_start, positions)
        from_target = self.network.target_features(self._target_outputs[slots, positions % self._ring_length])
        features = torch.where(offsets[:, None] == 0, from_target, self.network.feedback(self._last_hidden[slots]))
        tokens = state.slot_state.tokens[slots, lengths + offsets - 1]
        self._last_hidden[slots] = self.network.forward(
            tokens, features, replace(batch, window_table=state.window_table)
        )

    def logits(self, rows: LogitRows) -> DraftLogits:
        return DraftLogits(self.network.logits(self._last_hidden[rows.slots], rows.masks))


class _AssistantSession(SamplingSession):
    drafter: AssistantDrafter

    def __init__(self, drafter: AssistantDrafter, batch: StepBatch) -> None:
        super().__init__(drafter, batch)
        self._next_offsets: dict[int, int] = {}  # by seq_idx, the first offset that no pass has been run for

    def run(self, offsets: Offsets) -> PassSize:
        """Each pass needs the output of the one before, so a lookup token takes one too, though without the lm_head."""
        next_offsets = self._next_offsets
        num_rows = 0
        while behind := [
            seq_idx for seq_idx, offset in offsets.items() if next_offsets.setdefault(seq_idx, 0) <= offset
        ]:
            padded = self._batch.pad(behind)
            self._launcher.run_forward(
                self.drafter.token_stage, padded, padded.pad([next_offsets[i] for i in behind], 0)
            )
            for seq_idx in behind:
                next_offsets[seq_idx] += 1
            num_rows += len(behind)
        return PassSize(num_rows, len(offsets), num_rows - len(offsets))

"""What draft models, EAGLE heads and MTP heads share: a network that is run once for each draft token.

The network has a paged KV cache under the target's block ids. That cache is filled lazily, so a sequence that is never
drafted for costs nothing.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from surefoot.kernels.paging import CacheCost, CacheSize
from surefoot.kernels.runtime.inputs import PAD_INDEX, BatchShape
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.types import Masks, PagedBatch
from surefoot.sampling.batch import BatchEntry, StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.sampling.pipeline import LogitRows
from surefoot.spec_decode.drafters.base import Offsets
from surefoot.spec_decode.drafters.sampling import SamplingDrafter, SamplingSession
from surefoot.spec_decode.types import DraftLogits, PassSize

_PADDING_CATCH_UP = (0, False, 0, 0)  # a row of `catch_up_stage`'s table


class DraftNetwork(Protocol):
    """What a drafter needs of its network, apart from the forward pass."""

    context_length: int
    width: int

    @property
    def cache_cost(self) -> CacheCost: ...

    def allocate_cache(self, size: CacheSize) -> None: ...

    def logits(self, hidden: Tensor, wanted: Masks | None) -> Tensor: ...


class AutoregressiveDrafter(SamplingDrafter):
    """Holds the network, and the stages that its sessions launch."""

    def __init__(self, network: DraftNetwork, device_state: DeviceState, max_catch_up_tokens: int) -> None:
        """`max_catch_up_tokens` bounds the uncached tokens of a step, so that a long prompt delays no one."""
        super().__init__(device_state)
        self.network = network
        self.max_catch_up_tokens = max_catch_up_tokens
        self.context_length = network.context_length
        self.is_recurrent = network.cache_cost.state_bytes > 0
        # [slots, width]: the hidden state from which each sequence's next draft token is drawn.
        self.last_hidden = lazy_zeros((device_state.num_slots + 1, network.width), torch.float32, device_state.device)

    @abstractmethod
    def forward(self, tokens: Tensor, batch: PagedBatch) -> Tensor:
        """Runs the network on rows whose other inputs are already on the device. [rows] -> [rows, width]"""

    @abstractmethod
    def prefill_end(self, entry: BatchEntry) -> int:
        """The position up to which a prefill may run in this step, which is as far as its inputs surely exist."""

    @property
    def cache_cost(self) -> CacheCost:
        return replace(self.network.cache_cost, snapshot_bytes=0)

    def allocate_cache(self, size: CacheSize) -> None:
        self.network.allocate_cache(replace(size, num_snapshots=0))

    def profile_run(self) -> None:
        self.forward(*self.device_state.dummy_batch(self.max_catch_up_tokens, self.network.context_length))

    def warm_up(self, batch: StepBatch, query_lens: Sequence[int]) -> None:
        padded = batch.pad([PAD_INDEX] * len(query_lens), query_lens)
        self.device_state.launcher.run_forward(self.catch_up_stage, padded, padded.pad([], _PADDING_CATCH_UP))

    def prefill(self, batch: StepBatch, seq_indices: Sequence[int], max_catch_up_tokens: int | None = None) -> int:
        budget = self.max_catch_up_tokens if max_catch_up_tokens is None else max_catch_up_tokens
        query_lens: dict[int, int] = {}
        starts = []
        for seq_idx in seq_indices:
            entry = batch.entries[seq_idx]
            seq = entry.seq
            query_len = min(self.prefill_end(entry) - seq.num_draft_computed_tokens, budget)
            if query_len > 0 and len(seq.tokens) < self.network.context_length:
                query_lens[seq_idx] = query_len
                starts.append(seq.num_draft_computed_tokens)
                seq.num_draft_computed_tokens += query_len
                budget -= query_len
        if query_lens:
            padded = batch.pad(list(query_lens), list(query_lens.values()), eager=True)
            self.device_state.launcher.run_forward(self._forward_stage, padded, starts)
        return sum(query_lens.values())

    def _forward_stage(self, shape: BatchShape, slots: Tensor, query_start: Tensor, starts: Tensor) -> Tensor:
        return self.forward(*self.device_state.input_builder(shape, slots, query_start, starts, self.lookahead))

    def catch_up_stage(self, shape: BatchShape, slots: Tensor, query_start: Tensor, table: Tensor) -> None:
        """Runs each sequence up to its offset, and keeps the hidden state there.

        `table` is [seqs, 4]: where its rows start, whether that counts from the end of its confirmed tokens rather than
        from position 0, its offset, and the length that the host knows it to have. Where the host has only a bound on
        the length, rows past the true end run too, and nothing reads them.
        """
        first_positions, is_relative, offsets, known_lengths = table.unbind(1)
        ends = self.device_state.slot_state.lengths[slots] - self.lookahead
        starts = first_positions + ends * is_relative
        tokens, batch = self.device_state.input_builder(shape, slots, query_start, starts, self.lookahead)
        if self.is_recurrent:  # the next step may run again all that the host does not know of yet
            batch = replace(batch, confirmed_lengths=known_lengths.contiguous())
        hidden = self.forward(tokens, batch)
        last_rows = query_start[:-1] + ends + offsets - 1 - starts
        self.last_hidden[slots] = hidden[last_rows.clamp(0, len(hidden) - 1)]  # padding may have no row

    def logits(self, rows: LogitRows) -> DraftLogits:
        return DraftLogits(self.network.logits(self.last_hidden[rows.slots], rows.masks))


class AutoregressiveSession(SamplingSession):
    drafter: AutoregressiveDrafter

    def __init__(self, drafter: AutoregressiveDrafter, batch: StepBatch) -> None:
        super().__init__(drafter, batch)
        self._budget = drafter.max_catch_up_tokens
        # By seq_idx, the draft tokens that the network has run. A sequence is here once its confirmed tokens have run.
        self._num_draft_tokens_run: dict[int, int] = {}

    @abstractmethod
    def _run_to(self, offsets: Offsets) -> None:
        """Launches the network on each sequence's tokens that it has not run, up to the offset."""

    def run(self, offsets: Offsets) -> PassSize:
        # Between two of this drafter's tokens, a draft may have taken some from the lookup drafters.
        num_lookup_tokens = sum(offset - self._num_draft_tokens_run.get(i, -1) - 1 for i, offset in offsets.items())
        num_own_rows = sum(max(1, self.num_uncached_tokens(seq_idx)) for seq_idx in offsets)
        self._run_to(offsets)
        return PassSize(num_own_rows + num_lookup_tokens, len(offsets), num_lookup_tokens)

    def can_draw(self, seq_idx: int, offset: int) -> bool:
        return self._batch.entries[seq_idx].end_bound + offset <= self.drafter.network.context_length

    def num_uncached_tokens(self, seq_idx: int) -> int:
        if seq_idx in self._num_draft_tokens_run:
            return 0
        entry = self._batch.entries[seq_idx]
        return entry.end_bound - self.drafter.lookahead - entry.seq.num_draft_computed_tokens

    def reserve_or_prefill(self, seq_indices: Sequence[int]) -> Sequence[int]:
        admitted = []
        too_long = []
        for seq_idx in sorted(seq_indices, key=self.num_uncached_tokens):
            num_tokens = self.num_uncached_tokens(seq_idx)
            if num_tokens <= self._budget:
                self._budget -= num_tokens
                admitted.append(seq_idx)
            else:
                too_long.append(seq_idx)
        self._budget -= self.drafter.prefill(self._batch, too_long, self._budget)
        return admitted

    def _catch_up(self, offsets: Offsets) -> None:
        """Runs, in one pass, each sequence's uncached tokens and its draft tokens up to the offset."""
        table = []
        query_lens = []
        for seq_idx, offset in offsets.items():
            seq = self._batch.entries[seq_idx].seq
            num_draft_tokens_run = self._num_draft_tokens_run.get(seq_idx)
            if num_draft_tokens_run is None:
                table.append((seq.num_draft_computed_tokens, False, offset, len(seq.tokens)))
                query_lens.append(self.num_uncached_tokens(seq_idx) + offset)
            else:
                table.append((num_draft_tokens_run, True, offset, len(seq.tokens)))
                query_lens.append(offset - num_draft_tokens_run)
            self._num_draft_tokens_run[seq_idx] = offset
            seq.num_draft_computed_tokens = len(seq.tokens) - self.drafter.lookahead
        padded = self._batch.pad(list(offsets), query_lens)
        self._launcher.run_forward(self.drafter.catch_up_stage, padded, padded.pad(table, _PADDING_CATCH_UP))

"""The tables that stay on the device from step to step, and the objects that run ops on them."""

import torch
from torch import Tensor

from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import blocks_for
from surefoot.kernels.runtime.inputs import InputBuilder
from surefoot.kernels.runtime.launcher import Launcher
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.types import PagedBatch
from surefoot.sampling.pipeline import LogitsPipeline
from surefoot.sampling.slot_state import SlotState


class DeviceState:
    """What the target and a drafter share: each slot's tokens, sampling parameters and blocks.

    The tables keep their addresses for the engine's life, as CUDA graphs need.
    """

    def __init__(
        self,
        kernels: Kernels,
        launcher: Launcher,
        num_slots: int,
        context_length: int,
        vocab_size: int,
        max_draft_len: int,
    ) -> None:
        self.kernels = kernels
        self.launcher = launcher
        self.timeline = launcher.timeline
        self.max_draft_len = max_draft_len
        self.device = kernels.device
        self.num_slots = num_slots
        self.context_length = context_length
        # Every draft in a batch is padded to the longest, so the table of tokens needs room past the context.
        self.slot_state = SlotState(num_slots, context_length + max_draft_len + 1, vocab_size, self.device)
        self.block_table = lazy_zeros((num_slots + 1, blocks_for(context_length)), torch.int64, self.device)
        self.window_table: Tensor | None = None
        """As `block_table`, if the target frees blocks behind a window. It is set when the cache is allocated."""
        self.input_builder = InputBuilder(kernels, self.slot_state.tokens, self.block_table)
        self.logits_pipeline = LogitsPipeline(kernels, self.slot_state)

    def dummy_batch(self, num_rows: int, context_length: int) -> tuple[Tensor, PagedBatch]:
        """The inputs of the largest pass of `num_rows` rows, for a profile run. It writes only the pad slot's block."""
        query_lens = [min(context_length, num_rows - first) for first in range(0, num_rows, context_length)]
        slots = torch.full((len(query_lens),), self.slot_state.pad_slot, device=self.device)
        starts = torch.full_like(slots, context_length - query_lens[0])
        batch = PagedBatch.of(self.block_table, slots, starts, query_lens, self.context_length)
        return torch.zeros_like(batch.slots), batch

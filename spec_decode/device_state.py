"""What the target's step and the proposers share on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import blocks_for
from surefoot.kernels.runtime.inputs import InputBuilder
from surefoot.kernels.runtime.launcher import Launcher
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.sampling.pipeline import LogitRows, LogitsPipeline, PipelineFlags
from surefoot.sampling.state import SlotState
from surefoot.spec_decode.config import MAX_DRAFTS
from surefoot.spec_decode.proposer import PAD_INDEX, Round
from surefoot.structured.masks import Places


class Capacity(NamedTuple):
    slots: int
    context_length: int
    vocab_size: int
    drawn_drafts: int  # in one step; a copied or guessed draft is not drawn


class DeviceState:
    def __init__(self, kernels: Kernels, launcher: Launcher, capacity: Capacity) -> None:
        (slots, context_length, vocab_size, drawn_drafts), device = capacity, kernels.device
        self.kernels, self.launcher, self.capacity = kernels, launcher, capacity
        # A batch stages as many drafts for every sequence as for its longest, so the table has room past the context.
        self.state = SlotState(slots, context_length + MAX_DRAFTS, vocab_size, device)
        self.pipeline = LogitsPipeline(kernels, self.state)
        self.block_table = lazy_zeros((slots + 1, blocks_for(context_length)), torch.int64, device)
        self.input_builder = InputBuilder(kernels, self.state.tokens, self.block_table)
        self.draft_probs = lazy_zeros((1 + drawn_drafts, vocab_size), torch.float32, device)
        """The q of each draft that a ratio test will judge. Row 0 takes those that nothing will read."""
        self.cuts: Tensor = torch.full((slots + 1,), MAX_DRAFTS, device=device)
        """By slot, where a draft ends because an offer that the host did not read was not valid."""

    @property
    def warmup_events(self) -> int:
        """A timing across which this has grown tells nothing of later steps."""
        return self.launcher.warmup_events + self.kernels.builds

    def padded(self, round_: Round, owners: Sequence[int]) -> list[int]:
        return [*owners, *[PAD_INDEX] * self.launcher.padding(len(owners), len(round_.seats))]

    def slots(self, round_: Round, owners: Sequence[int]) -> list[int]:
        return [self.state.pad_slot if owner == PAD_INDEX else round_.seats[owner].slot for owner in owners]

    def rows(
        self, round_: Round, places: Places, depth: int, unsteered: bool = False
    ) -> tuple[LogitRows, PipelineFlags]:
        """What the pipeline takes, on the host. Masks are filled while the device runs what is queued."""
        (owners, offsets), masks = zip(*places, strict=True), round_.masks
        needs = PipelineFlags.of([round_.seats[owner].reply.sampling for owner in owners if owner != PAD_INDEX], depth)
        rows = LogitRows(torch.tensor(self.slots(round_, owners)), torch.tensor(offsets))
        if any(map(masks.is_constrained, owners)):
            self.launcher.flush()
            rows = rows._replace(masks=masks.at(places, unsteered))
        if needs.penalties:
            rows = rows._replace(roles=masks.roles(places, depth))
        return rows, needs

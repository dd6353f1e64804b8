"""The batch of one step, which the target, the drafter and the sampler all work from.

Within a step a sequence is known by `seq_idx`, its index in the batch. A row of logits is a pair (seq_idx, offset):
it predicts the token that follows the sequence's confirmed tokens and `offset` draft tokens.
"""

from collections.abc import Sequence
from typing import Protocol

import torch

from surefoot.kernels.runtime.inputs import PAD_INDEX, BatchShape, PaddedBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.sampling.metadata import SamplingMetadata
from surefoot.sampling.pipeline import LogitRows, PipelineFlags
from surefoot.structured.masks import StepMasks
from surefoot.structured.matcher import Matcher


class SequenceView(Protocol):
    """The part of the engine's `SequenceState` that sampling and drafting use."""

    tokens: list[int]  # the prompt and the reply, as far as the host has read it
    max_length: int
    sampling: SamplingMetadata
    matcher: Matcher | None
    salt: bytes  # from cache_salt; its text may be drafted only for sequences with the same salt
    num_computed_tokens: int  # positions known to be in the target's KV cache
    num_draft_computed_tokens: int  # positions known to be in the drafter's KV cache; the drafter updates this


class BatchEntry(Protocol):
    """The part of the scheduler's `ScheduledSequence` that sampling and drafting use. See there for the fields."""

    slot: int
    num_tokens: int
    max_draft_len: int
    end_bound: int
    is_prefill: bool
    samples: bool
    host_has_all_tokens: bool

    @property
    def seq(self) -> SequenceView: ...


class StepBatch:
    """The scheduled sequences of one step, with their grammar masks. All padding is worked out here."""

    def __init__(self, device_state: DeviceState, entries: Sequence[BatchEntry], masks: StepMasks) -> None:
        self.entries = entries
        self.masks = masks
        self.has_prefill = any(entry.is_prefill for entry in entries)
        self.sampled_indices = [seq_idx for seq_idx, entry in enumerate(entries) if entry.samples]
        """The sequences that get a token in this step: all but those in the middle of a chunked prefill."""
        self._context_bound = max(entry.end_bound + entry.max_draft_len for entry in entries)
        self._launcher = device_state.launcher
        self._pad_slot = device_state.slot_state.pad_slot

    def pad(
        self, seq_indices: Sequence[int], query_lens: Sequence[int] | None = None, eager: bool = False
    ) -> PaddedBatch:
        """Describes a pass over some of the sequences, by default with one row each.

        Unless it is `eager`, it is padded to a shape that a CUDA graph has. Every pass of a step is padded to the
        same number of sequences, so that the step's graphs depend on one batch size.
        """
        query_lens = [1] * len(seq_indices) if query_lens is None else query_lens
        if eager:
            shape = BatchShape.exact(query_lens, self._context_bound)
        else:
            num_pad = self._launcher.num_pad(len(seq_indices), len(self.sampled_indices))
            seq_indices = [*seq_indices, *[PAD_INDEX] * num_pad]
            query_lens = [*query_lens, *[1] * num_pad]
            shape = self._launcher.padded_shape(query_lens, self._context_bound)
        return PaddedBatch(seq_indices, self.slots(seq_indices), query_lens, shape, eager)

    def slots(self, seq_indices: Sequence[int]) -> list[int]:
        return [self._pad_slot if seq_idx == PAD_INDEX else self.entries[seq_idx].slot for seq_idx in seq_indices]

    def logit_rows(
        self, rows: Sequence[tuple[int, int]], max_offset: int, without_closing: bool = False
    ) -> tuple[LogitRows, PipelineFlags]:
        """Builds the logits pipeline's inputs, on the host, for rows given as (seq_idx, offset).

        With `without_closing`, the masks are those that the grammar gives with no token budget to keep.
        """
        seq_indices, offsets = zip(*rows, strict=True)
        samplings = [self.entries[seq_idx].seq.sampling for seq_idx in seq_indices if seq_idx != PAD_INDEX]
        flags = PipelineFlags.of(samplings, max_offset)
        masks = None
        if any(map(self.masks.has_matcher, seq_indices)):
            self._launcher.flush()  # so that the device works while the host fills the masks
            masks = self.masks.batch_masks(rows, without_closing)
        roles = self.masks.batch_roles(rows, max_offset) if flags.penalties else None
        return LogitRows(torch.tensor(self.slots(seq_indices)), torch.tensor(offsets), masks, roles), flags

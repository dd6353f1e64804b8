"""The batch of one step, which the target, the drafter and the sampler all work from.

Within a step a sequence is known by `seq_idx`, its index in the batch. A row of logits is a pair (seq_idx, offset):
it predicts the token that follows the sequence's confirmed tokens and `offset` draft tokens.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from surefoot.kernels.runtime.inputs import PAD_INDEX, BatchShape, PaddedBatch
from surefoot.kernels.runtime.transfer import int_tensor
from surefoot.kernels.types import Masks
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
    prompt_index: Any  # the lookup drafters' `PromptIndex`
    fields: Any  # the engine's `FieldRecorder`, or None if the request asks for no fields
    max_draft_len: int  # 0 if it is never drafted for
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

    def __init__(self, device_state: DeviceState, entries: Sequence[BatchEntry]) -> None:
        self.entries = entries
        self.sampled_indices = [seq_idx for seq_idx, entry in enumerate(entries) if entry.samples]
        """The sequences that get a token in this step: all but those in the middle of a chunked prefill."""
        matchers = [entry.seq.matcher if entry.samples else None for entry in entries]
        self.masks = StepMasks(matchers, device_state.slot_state.vocab_size)
        self._samplings = [entry.seq.sampling for entry in entries if entry.samples]
        self.fits_graphs = all(sampling.fits_graphs for sampling in self._samplings)
        """Whether tokens can be drawn inside a graph."""
        self._context_bound = max((entry.end_bound + entry.max_draft_len for entry in entries), default=0)
        self._launcher = device_state.launcher
        self._slots = [*(entry.slot for entry in entries), device_state.slot_state.pad_slot]  # PAD_INDEX is -1

    def pad(
        self, seq_indices: Sequence[int], query_lens: Sequence[int] | None = None, eager: bool = False
    ) -> PaddedBatch:
        """Describes a pass over some of the sequences, by default with one row each.

        It is padded to the shape of a CUDA graph, unless it is `eager` or no graph serves it.
        """
        query_lens = [1] * len(seq_indices) if query_lens is None else query_lens
        shape = None if eager else self._launcher.graph_shape(query_lens)
        if shape is None:
            shape = BatchShape.exact(query_lens, self._context_bound or max(query_lens))
            return PaddedBatch(seq_indices, self.slots(seq_indices), query_lens, shape, eager=True)
        num_pad = len(shape.query_bounds) - len(seq_indices)
        seq_indices = [*seq_indices, *[PAD_INDEX] * num_pad]
        query_lens = [*query_lens, *[1 if shape.query_bounds[0] == 1 else 0] * num_pad]
        return PaddedBatch(seq_indices, self.slots(seq_indices), query_lens, shape, eager=False)

    def slots(self, seq_indices: Sequence[int]) -> list[int]:
        slots = self._slots
        return [slots[seq_idx] for seq_idx in seq_indices]

    def logit_rows(
        self, rows: Sequence[tuple[int, int]], max_offset: int, eager: bool, masks: Masks | None
    ) -> tuple[LogitRows, PipelineFlags]:
        """Builds the logits pipeline's inputs, on the host, for rows given as (seq_idx, offset).

        An `eager` stage gets only the parts of the pipeline that are in use. A graph always gets them all, and so does
        the empty batch with which the engine warms up.
        """
        seq_indices, offsets = zip(*rows, strict=True)
        roles = None if masks is None else self.masks.batch_roles(rows, max_offset)
        if eager and self.entries:
            flags = self._eager_flags(seq_indices, max_offset)
        else:
            flags = PipelineFlags.for_graphs(max_offset)
            masks = masks or self.masks.no_masks(len(rows))
            roles = roles or self.masks.no_roles(len(rows), max_offset)
        return LogitRows(int_tensor(self.slots(seq_indices)), int_tensor(offsets), masks, roles), flags

    def _eager_flags(self, seq_indices: Sequence[int], max_offset: int) -> PipelineFlags:
        flags = PipelineFlags.of(self._samplings, max_offset)
        if self.fits_graphs:
            return flags
        processors = [self.entries[seq_idx].seq.sampling.params.logits_processors for seq_idx in seq_indices]
        return flags._replace(processors=processors) if any(processors) else flags

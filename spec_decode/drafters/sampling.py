"""What all drafters with a network share: they draw tokens through the target's own logits pipeline."""

from abc import abstractmethod
from collections.abc import Sequence

import torch

from surefoot.kernels.runtime.inputs import PaddedBatch
from surefoot.kernels.types import Fault
from surefoot.sampling import noise
from surefoot.sampling.batch import StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.sampling.pipeline import LogitRows, PipelineFlags
from surefoot.spec_decode.drafters.base import Drafter, DraftSession
from surefoot.spec_decode.types import DraftLogits, DraftTokens, DrawCall


class SamplingDrafter(Drafter):
    """Samples each token from its network's logits, under the request's masks, penalties and temperature."""

    source = "model"
    prior_acceptance = 0.7
    samples_tokens = True

    def __init__(self, device_state: DeviceState) -> None:
        self.device_state = device_state

    @abstractmethod
    def logits(self, rows: LogitRows) -> DraftLogits:
        """The network's logits for these rows, from what its passes have left on the device. It runs inside a stage."""

    def draw_stage(self, flags: PipelineFlags, rows: LogitRows) -> DraftTokens:
        """Samples one token for each row."""
        state = self.device_state.slot_state
        slots = rows.slots
        logits, acceptance = self.logits(rows)
        scores = self.device_state.logits_pipeline(logits, rows, flags)
        # Under the coupled rule a token is drawn with the noise that the target will use. Under the others it must not.
        lengths = state.lengths[slots]
        shared_noise = noise.by_position(lengths + rows.offsets)
        own_noise = noise.by_round(noise.Stream.PROPOSAL, lengths, rows.offsets)
        counters = torch.where(state.coupled[slots], shared_noise, own_noise)
        tokens, faults = self.device_state.kernels.draw(scores, state.seeds[slots], counters, state.greedy[slots])
        return DraftTokens(tokens, faults == Fault.NONE, scores, acceptance)


class SamplingSession(DraftSession):
    drafter: SamplingDrafter

    def __init__(self, drafter: SamplingDrafter, batch: StepBatch) -> None:
        super().__init__(drafter)
        self._batch = batch
        self._launcher = drafter.device_state.launcher

    def draw(self, padded: PaddedBatch, offsets: Sequence[int], masked: bool) -> DrawCall:
        batch = self._batch
        rows = list(zip(padded.seq_indices, offsets, strict=True))
        masks = batch.masks.batch_masks(rows) if masked else None
        max_offset = max(offsets) if padded.eager else self.drafter.device_state.max_draft_len
        logit_rows, flags = batch.logit_rows(rows, max_offset, padded.eager, masks)
        return DrawCall(self.drafter.draw_stage, flags, (logit_rows,))

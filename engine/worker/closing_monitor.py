"""Detects when `on_length="close"` changed a reply, which is what makes the reply count as cut short.

To close within its token budget, a grammar masks tokens that it would otherwise allow. That alone says little, as the
model mostly did not want them. So wherever the budget masks any, a second token is drawn as if there were no budget,
with the same noise. The budget changed the reply if it masks that token.
"""

from collections.abc import Sequence

from torch import Tensor

from surefoot.kernels.runtime.transfer import Download, upload
from surefoot.sampling import noise
from surefoot.sampling.batch import StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.structured.tokens.bitmask import allows


class ClosingMonitor:
    """Watches the rows of one step whose masks a token budget has narrowed."""

    def __init__(
        self, device_state: DeviceState, batch: StepBatch, rows: Sequence[tuple[int, int]], max_offset: int
    ) -> None:
        self._device_state = device_state
        self._masks = batch.masks.closing_masks()  # by (seq_idx, offset)
        self.is_needed = bool(self._masks)
        if self.is_needed:
            watched = list(self._masks)
            index_of = {row: index for index, row in enumerate(rows)}
            self._row_indices = [index_of[row] for row in watched]
            masks = batch.masks.batch_masks(watched, without_closing=True)
            self._logit_rows, self._flags = batch.logit_rows(watched, max_offset, eager=True, masks=masks)

    def draw_without_closing(self, raw_logits: Tensor) -> None:
        """Draws the token that each watched row would get with no budget. The logits are left unchanged."""
        if not self.is_needed:
            return
        device_state = self._device_state
        state = device_state.slot_state
        rows = device_state.launcher.to_device(self._logit_rows)
        logits = raw_logits.index_select(0, upload(self._row_indices, state.device))
        scores = device_state.logits_pipeline(logits, rows, self._flags)
        counters = noise.by_position(state.lengths[rows.slots] + rows.offsets)
        tokens, _ = device_state.kernels.draw(scores, state.seeds[rows.slots], counters, state.greedy[rows.slots])
        self._free_choices = Download(tokens)

    def changed_rows(self) -> list[tuple[int, int]]:
        """Waits for the device, and returns each (seq_idx, offset) where the budget masked the model's choice."""
        if not self.is_needed:
            return []
        choices = self._free_choices.result().tolist()
        pairs = zip(self._masks.items(), choices, strict=True)
        return [row for (row, token_mask), token in pairs if not allows(token_mask.mask, token)]

"""Notices when keeping to a budget changed a reply, which is what makes it count as cut short.

That a budget forbids some token says little: mostly the model did not want it. So where one does, a token is also
drawn as if there were no budget, with the position's own noise. A reply is cut short if that token was forbidden.
"""

from torch import Tensor

from surefoot.kernels.runtime.memory import Download, upload
from surefoot.sampling import noise
from surefoot.spec_decode.device_state import DeviceState
from surefoot.spec_decode.proposer import Round
from surefoot.structured.masks import Places
from surefoot.structured.tokens.bitmask import allows


class BudgetMonitor:
    def __init__(self, device_state: DeviceState, round_: Round, places: Places, depth: int) -> None:
        positions = (round_.masks.position(*place) for place in places)
        chosen = {row: p.mask for row, p in enumerate(positions) if p is not None and p.unsteered is not None}
        self._device_state, self._chosen, self.is_wanted = device_state, list(chosen), bool(chosen)
        self._places, self._masks = [places[row] for row in chosen], list(chosen.values())
        if chosen:
            self._rows, self._needs = device_state.rows(round_, self._places, depth, unsteered=True)

    def draw_freely(self, logits: Tensor) -> None:
        """`logits` are raw, and are left so."""
        if self.is_wanted:
            device_state, state, rows = (
                self._device_state,
                self._device_state.state,
                self._device_state.launcher.place(self._rows),
            )
            scores = device_state.pipeline(
                logits.index_select(0, upload(self._chosen, state.device)), rows, self._needs
            )
            counters = noise.by_position(state.lengths[rows.slots] + rows.offsets)
            wishes, _ = device_state.kernels.draw(scores, state.seeds[rows.slots], counters, state.greedy[rows.slots])
            self._wishes = Download(wishes)

    def overruled(self) -> set[tuple[int, int]]:
        """Waits, and returns the places where the budget forbade the token that was wanted."""
        wishes = self._wishes.result().tolist() if self._places else []
        return {
            place for place, mask, wish in zip(self._places, self._masks, wishes, strict=True) if not allows(mask, wish)
        }

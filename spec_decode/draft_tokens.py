"""What becomes of a drafter's offer on the device, and what the host is shown of it."""

from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.kernels.runtime.memory import Download
from surefoot.spec_decode.device_state import DeviceState
from surefoot.spec_decode.drafters.base import Offer


class Handling(NamedTuple):
    """What some row of an offer needs."""

    is_taken_unread: bool
    has_laws: bool
    is_read: bool


class Sight(NamedTuple):
    tokens: Tensor  # [asking]
    figures: Tensor | None  # [asking, 4] the fields of `Seen`, or its first two if the tokens were certain


class Seen(NamedTuple):
    """An offer to one chain, on the host."""

    token: int
    is_valid: bool
    confidence: float | None
    likeliest: int


def keep(form: tuple[DeviceState, Handling], offer: Offer, places: Tensor) -> Sight:
    """A stage. `places` has, for each row, the slot and the offset to stage it at, and the row of laws for its q."""
    (device_state, handling), (slots, offsets, draft_prob_rows) = form, places.unbind(1)
    if handling.is_taken_unread:
        device_state.state.stage(slots, offsets, offer.tokens)
        cuts = device_state.cuts[slots]
        device_state.cuts[slots] = torch.where(offer.is_valid, cuts, torch.minimum(cuts, offsets))
    figures = [offer.tokens, offer.is_valid]
    if offer.scores is not None and (handling.has_laws or handling.is_read):
        draft_probs = offer.scores.softmax(1)
        if handling.has_laws:
            device_state.draft_probs.index_copy_(0, draft_prob_rows, draft_probs)
        if handling.is_read:
            figures += draft_probs.max(1)
    return Sight(offer.tokens, torch.stack([part.double() for part in figures], 1) if handling.is_read else None)


def read(sight: Sight) -> list[Seen]:
    """Waits for the device."""
    assert sight.figures is not None
    rows = Download(sight.figures).result().tolist()
    return [
        Seen(int(row[0]), bool(row[1]), row[2] if row[2:] else None, int(row[-1 if row[2:] else 0])) for row in rows
    ]

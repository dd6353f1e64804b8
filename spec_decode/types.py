"""Small records that the proposer, the drafters and the tuner pass around."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from surefoot.kernels.types import PagedBatch


class HiddenStateSink(Protocol):
    """Receives aux hidden states, the residual stream at chosen layers, in every forward pass of the target."""

    @property
    def aux_hidden_state_layers(self) -> Sequence[int]:
        """Id k is the residual stream that enters layer k. The number of layers is the id of what leaves the last."""

    def write(self, aux_hidden_states: Sequence[Tensor], batch: PagedBatch, /) -> None:
        """Takes one [tokens, hidden] tensor for each of `aux_hidden_state_layers`."""


class PassSize(NamedTuple):
    """The size of a forward pass, which is what its cost depends on."""

    num_rows: int  # draft tokens included
    num_seqs: int  # that a token is drawn for
    num_draft_tokens: int = 0  # among the rows; for a drafter's pass, those that came from lookup drafters


class DraftTokens(NamedTuple):
    """One draft token for each sequence of a `PaddedBatch`, on the device."""

    tokens: Tensor  # [seqs]
    is_valid: Tensor  # [seqs] false where the drafter had nothing to draw from
    scores: Tensor | None = None  # [seqs, vocab] whose softmax the tokens were drawn from; None if they were copied


class HostDraftToken(NamedTuple):
    """One row of `DraftTokens`, read back to the host."""

    token: int
    is_valid: bool
    confidence: float | None  # the drafter's highest probability for any token; None if the token was copied
    top_token: int  # the token that has that probability
    prob_row: int  # where the `DraftBuffer` keeps the draft probabilities


class DraftResult(NamedTuple):
    """What the target made of one draft."""

    tokens: Sequence[int]  # the accepted draft tokens, then the target's own
    num_accepted: int

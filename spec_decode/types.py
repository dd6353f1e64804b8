"""Small records that the proposer, the drafters and the tuner pass around."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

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


class BlockShape(NamedTuple):
    """What one pass of a block drafter does for each sequence."""

    num_rows: int  # that it runs
    num_tokens: int  # that it predicts


class StepTimes(NamedTuple):
    """Where one step's time went."""

    size: PassSize  # of the target's pass
    target_seconds: float  # on the device, for that pass and the sampler
    host_seconds: float  # the host's own work for the whole step, without its waits
    mask_seconds: float  # the part of that which went on the verifier's masks
    num_masks: int
    num_tokens: int  # that it gave


class DraftLogits(NamedTuple):
    """What a drafter's network gives for one draw of each sequence."""

    logits: Tensor  # [seqs, vocab]
    acceptance: Tensor | None = None  # [seqs] its own estimate of the chance that the token is accepted


class DraftTokens(NamedTuple):
    """One draft token for each sequence of a `PaddedBatch`, on the device."""

    tokens: Tensor  # [seqs]
    is_valid: Tensor  # [seqs] false where the drafter had nothing to draw from
    scores: Tensor | None = None  # [seqs, vocab] whose softmax the tokens were drawn from; None if they were copied
    acceptance: Tensor | None = None  # as in `DraftLogits`


class DrawCall(NamedTuple):
    """A stage that draws `DraftTokens`, with its arguments. The `DraftBuffer` launches it, and stores its result."""

    stage: Callable[..., DraftTokens]
    static_args: Hashable
    inputs: tuple[Any, ...]


class HostDraftToken(NamedTuple):
    """One row of `DraftTokens`, read back to the host."""

    token: int
    is_valid: bool
    confidence: float | None  # the drafter's highest probability for any token; None if the token was copied
    top_token: int  # the token that has that probability
    prob_row: int  # where the `DraftBuffer` keeps the draft probabilities
    acceptance: float | None = None  # as in `DraftLogits`


class DraftResult(NamedTuple):
    """What the target made of one draft."""

    tokens: Sequence[int]  # the accepted draft tokens, then the target's own
    num_accepted: int

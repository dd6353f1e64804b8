"""A source of drafts that runs on the device, one token at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from surefoot.kernels.runtime.launcher import Deferred
from surefoot.spec_decode.proposer import BatchEntry, Result, Round


class Offer(NamedTuple):
    """A next token for each sequence that asked, and for the dummies that `Rig.padded` adds."""

    tokens: Tensor  # [asking]
    is_valid: Tensor  # [asking] false where there was nothing to draw from
    scores: Tensor | None = None  # [asking, vocab] whose softmax they were drawn from; None if each was certain


class Drafting(ABC):
    """A drafter at work on one round."""

    @abstractmethod
    def offer(self, owners: Sequence[int], offsets: Sequence[int]) -> Deferred[Offer]:
        """For each owner, the token after that many drafts. They are staged, and need not be this drafter's own."""

    def backlog(self, owner: int) -> int:
        """Confirmed tokens that must be read before the owner's first offer."""
        return 0

    def can_serve(self, owner: int, offset: int) -> bool:
        return True

    def prepare(self, owners: Sequence[int]) -> list[int]:
        """Returns the owners that can have an offer in this round. It may work on the backlog of the others."""
        return list(owners)

    def settle(self, owner: int, result: Result) -> None:
        """Called before the reply takes the tokens."""
        return


class Drafter(ABC):
    source: str
    prior: float
    """How often it is thought to be right before it has been tried."""

    @abstractmethod
    def begin(self, round_: Round) -> Drafting: ...

    def prefill(self, prefills: Sequence[BatchEntry], length_bound: int) -> int:
        """Reads along with the target's prefill, and returns how many rows that took."""
        return 0

"""What a free source of drafts provides."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol

from surefoot.structured.matcher import TokenMask


class Guess(NamedTuple):
    token: int
    source: str
    evidence: Hashable
    """What kind of guess this is, out of a bounded set. The engine learns how often each kind is right."""
    prior: float
    """How often it is thought to be right until then."""


class LookupDrafter(Protocol):
    """Serves one reply, whose list of confirmed tokens it was given."""

    def guesses(self, drafts: Sequence[int], position: TokenMask | None) -> Iterable[Guess]:
        """For the token after `drafts`, which are none at the start of a round and then grow. The reply's matcher,
        if it has one, is past them. Guesses that `position` forbids are dropped by the caller."""

"""The interface of a lookup drafter."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol

from surefoot.structured.matcher import TokenMask


class LookupToken(NamedTuple):
    """A candidate for the next draft token."""

    token: int
    source: str
    """The name under which the speculation statistics count the token."""
    evidence: Hashable
    """The kind of candidate, out of a bounded set. The engine learns an acceptance rate for each kind."""
    prior: float
    """The acceptance rate to assume for this kind until the engine has measured it."""


class LookupDrafter(Protocol):
    """Proposes draft tokens for one sequence. It is given the sequence's list of confirmed tokens, which the engine
    goes on appending to."""

    def lookup(self, draft_tokens: Sequence[int], mask: TokenMask | None) -> Iterable[LookupToken]:
        """Yields candidates for the token that follows the confirmed tokens and `draft_tokens`.

        `draft_tokens` is empty in a step's first call, and then grows. The sequence's matcher, if any, has already
        consumed them, and `mask` is its mask for the next token. The caller drops candidates that `mask` forbids.
        """

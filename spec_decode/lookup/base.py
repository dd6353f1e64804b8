"""The interface of a lookup drafter."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol

from surefoot.structured.draft_masks import DraftMasks

MIN_RUN_PRIOR = 0.3
"""A run ends with the token that takes its prior below this. If the draft gets that far, the drafter is asked again."""


class LookupToken(NamedTuple):
    """A candidate for a draft token."""

    token: int
    source: str
    """The name under which the speculation statistics count the token."""
    evidence: Hashable
    """The kind of candidate, out of a bounded set. The engine learns an acceptance rate for each kind."""
    prior: float
    """The acceptance rate to assume for this kind until it is measured, given that the tokens before it are right."""


Run = list[LookupToken]
"""Tokens that may come next, one after another."""


class LookupDrafter(Protocol):
    """Proposes draft tokens for one sequence. It is given the sequence's list of confirmed tokens, which the engine
    goes on appending to."""

    def lookup(self, draft_tokens: Sequence[int], max_len: int, grammar: DraftMasks | None) -> Iterable[Run]:
        """Returns the runs that may follow the confirmed tokens and `draft_tokens`. `max_len` tokens are enough.

        It is not asked while the draft is following one of its runs, nor where another drafter is sure. The caller
        checks a run against the grammar. Asking `grammar` for a mask delays the forward pass.
        """

"""One sequence's draft while it is being built. Drafts are chains of tokens, never trees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from surefoot.sampling.batch import BatchEntry
from surefoot.spec_decode.adaptive.acceptance import AcceptanceEstimator, SequenceAcceptance
from surefoot.spec_decode.lookup.base import LookupDrafter
from surefoot.structured.matcher import TokenMask


@dataclass
class SequenceDraftState:
    """What the proposer keeps for a sequence from one step to the next."""

    lookup_drafters: Sequence[LookupDrafter]
    acceptance: SequenceAcceptance


class Candidate(NamedTuple):
    """A possible next token of a draft."""

    token: int | None  # None for the drafter's token, which must stay unseen until the draft has taken it
    source: str
    chance: float  # that the target accepts it, if it accepts all before it


class DraftChain:
    """One sequence's draft in one step, which grows a token at a time."""

    def __init__(self, seq_idx: int, entry: BatchEntry, state: SequenceDraftState) -> None:
        self.seq_idx = seq_idx
        self.seq = entry.seq
        self.max_draft_len = entry.max_draft_len
        self.state = state
        self.estimator = AcceptanceEstimator(state.acceptance)
        self._host_has_confirmed_tokens = entry.host_has_all_tokens

        self.length = 0
        self.tokens: list[int] = []  # up to the first that the host did not read
        self.sources: list[str] = []  # of each token, and of a last one that the grammar refused
        self.chance = 1.0  # that the whole draft is accepted
        self.is_open = True  # whether it may still grow

        # About the next position:
        self.mask: TokenMask | None = None  # None without a grammar, or if the host lacks some tokens
        self.lookup: Candidate | None = None  # the lookup drafters' best token

    @property
    def host_has_all_tokens(self) -> bool:
        """Whether the host knows the whole text, this draft included."""
        return self._host_has_confirmed_tokens and len(self.tokens) == self.length

    def append(self, candidate: Candidate) -> None:
        """Adds a token, which is None if it stays on the device."""
        if candidate.token is not None and len(self.tokens) == self.length:
            self.tokens.append(candidate.token)
        self.sources.append(candidate.source)
        self.length += 1
        self.chance *= candidate.chance
        self.is_open = self.length < self.max_draft_len and candidate.token not in self.seq.sampling.stop_ids

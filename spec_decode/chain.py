"""One sequence's draft while it is being built. Drafts are chains of tokens, never trees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from surefoot.sampling.batch import BatchEntry
from surefoot.spec_decode.adaptive.acceptance import AcceptanceEstimator, SequenceAcceptance
from surefoot.spec_decode.lookup.base import LookupDrafter, Run
from surefoot.spec_decode.plan import Group
from surefoot.structured.draft_masks import DraftMasks


@dataclass
class SequenceDraftState:
    """What the proposer keeps for a sequence that the host has drafted for."""

    group: Group
    lookup_drafters: Sequence[LookupDrafter]
    acceptance: SequenceAcceptance


class Candidate(NamedTuple):
    """A possible next token of a draft."""

    token: int | None  # None for the drafter's token, which must stay unseen until the draft has taken it
    source: str
    chance: float  # that the target accepts it, if it accepts all before it


@dataclass(slots=True, eq=False)
class LiveRun:
    """A lookup drafter's run, placed in a draft."""

    drafter: LookupDrafter
    tokens: Run
    start: int  # the offset of its first token
    is_checked: bool  # whether the grammar is known to allow all of it
    chance: float = 0.0  # of its token at the draft's next position


class DraftChain:
    """One sequence's draft in one step, which the host grows a token at a time."""

    def __init__(self, seq_idx: int, entry: BatchEntry, state: SequenceDraftState, grammar: DraftMasks | None) -> None:
        self.seq_idx = seq_idx
        self.seq = entry.seq
        self.slot = entry.slot
        self.max_draft_len = entry.max_draft_len
        self.state = state
        self.grammar = grammar
        self.estimator = AcceptanceEstimator(state.acceptance)

        self.length = 0
        self.tokens: list[int] = [] if grammar is None else grammar.draft  # shared, so the grammar follows the draft
        self.sources: list[str] = []  # of each token, and of a last one that the grammar refused
        self.chance = 1.0  # that the whole draft is accepted
        self.is_open = True  # whether it may still grow
        self.num_drafter_runs = 0
        self.num_further_draws = 0  # of the drafter, without another run

        self.runs: list[LiveRun] = []  # from the lookup drafters, which the draft has agreed with so far
        self.lookup: Candidate | None = None  # their best token for the next position

    def append(self, token: int, candidate: Candidate) -> None:
        self.tokens.append(token)
        self.sources.append(candidate.source)
        self.length += 1
        self.chance *= candidate.chance
        self.is_open = self.length < self.max_draft_len and token not in self.seq.sampling.stop_ids

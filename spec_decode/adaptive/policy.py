"""How far each draft goes, and where the drafter is asked. A decision sees the chain so far and what the sources say
of the next token, but never that token as it was drawn, so it cannot bias the reply."""

from collections.abc import Sequence
from typing import Protocol

from surefoot.spec_decode.chain import Candidate, Chain
from surefoot.spec_decode.drafters.base import Drafting

_SURE = 0.98  # a guess this likely is as good as the drafter, which is then spared a pass


class Policy(Protocol):
    """For one round."""

    def wants_offer(self, chain: Chain, drafting: Drafting) -> bool:
        """Whether the chain would gain from a pass of the drafter, if there were one."""

    def affords_pass(self, chains: Sequence[Chain], drafting: Drafting) -> bool:
        """Whether those that want an offer gain enough together."""

    def keeps(self, chain: Chain, candidate: Candidate) -> bool:
        """Whether to draft the candidate, rather than end the chain."""


class FixedLength:
    """Every chain goes to its limit, if its sources can take it there."""

    def wants_offer(self, chain: Chain, drafting: Drafting) -> bool:
        return chain.guess is None or chain.guess.chance < _SURE

    def affords_pass(self, chains: Sequence[Chain], drafting: Drafting) -> bool:
        return True

    def keeps(self, chain: Chain, candidate: Candidate) -> bool:
        return True

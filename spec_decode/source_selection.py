"""Chooses which source supplies a draft's next token: one of the lookup drafters, or the drafter.

The constants here only sort cases into kinds and give first guesses. The acceptance rate of each kind is then measured.
"""

import logging
from bisect import bisect_right

from surefoot.errors import one_line
from surefoot.spec_decode.adaptive.acceptance import PROBABILITY_BANDS
from surefoot.spec_decode.chain import Candidate, DraftChain
from surefoot.spec_decode.lookup.base import LookupToken
from surefoot.structured.tokens.bitmask import allows

_STRONG_RIVAL = 0.4  # another lookup drafter's token with a higher chance than this
_CONFIDENT_DRAFTER = 0.7


def best_lookup(chain: DraftChain) -> Candidate | None:
    """Returns the likeliest next token that a lookup drafter offers and the grammar allows.

    Every offered token is later checked against the target's, so a source is measured even while it is not used.
    """
    candidates = []
    for token, source, evidence, prior in _lookup_tokens(chain):
        if chain.mask is None or allows(chain.mask.mask, token):
            chance = chain.estimator.estimate_lookup(chain.length, token, evidence, prior)
            candidates.append(Candidate(token, source, chance))
    if len(candidates) < 2:
        return candidates[0] if candidates else None

    # Several sources have answered, so whether they agree is evidence too.
    best = max(candidates, key=lambda candidate: candidate.chance)
    has_support = sum(other.token == best.token for other in candidates) > 1
    rival_chance = max((other.chance for other in candidates if other.token != best.token), default=0)
    kind = ("several", bisect_right(PROBABILITY_BANDS, best.chance), has_support, rival_chance > _STRONG_RIVAL)
    prior = _chance_given_rival(best.chance, rival_chance)
    return best._replace(chance=chain.estimator.estimate_lookup(chain.length, best.token, kind, prior))


def choose_source(chain: DraftChain, drafted: Candidate, confidence: float | None, top_token: int | None) -> Candidate:
    """Chooses between the drafter's token and the lookup drafters' best.

    It may use the drafter's distribution, of which `confidence` is the highest probability and `top_token` the token
    that has it. It is not given the token that was drawn: choosing by that would bias the reply.
    """
    lookup = chain.lookup
    if lookup is None:
        return drafted
    if lookup.token == top_token:
        return drafted._replace(chance=max(drafted.chance, lookup.chance))
    if confidence is not None:
        # The drafter has read the text that the lookup copied from, so its disagreement counts for much.
        band = bisect_right(PROBABILITY_BANDS, lookup.chance) // 2
        kind = ("disputed", lookup.source, band, confidence > _CONFIDENT_DRAFTER)
        prior = lookup.chance**2 * (1 - confidence / 2)
        lookup = lookup._replace(chance=chain.estimator.estimate_lookup(chain.length, lookup.token, kind, prior))
    return drafted if drafted.chance > lookup.chance else lookup


def _lookup_tokens(chain: DraftChain) -> list[LookupToken]:
    state = chain.state
    try:
        return [token for drafter in state.lookup_drafters for token in drafter.lookup(chain.tokens, chain.mask)]
    except Exception as error:  # one sequence's failure must not end the step that it shares with others
        logging.getLogger("surefoot").warning("a reply goes on without lookup drafts: %s", one_line(repr(error)))
        state.lookup_drafters = ()
        return []


def _chance_given_rival(chance: float, rival_chance: float) -> float:
    """P(a token is right, given that an independent source with `rival_chance` offers another)."""
    return chance * (1 - rival_chance) / max(1 - chance * rival_chance, 1e-6)

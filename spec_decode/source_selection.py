"""Chooses which source supplies a draft's next token: one of the lookup drafters, or the drafter.

The constants here only sort cases into kinds and give first guesses. The acceptance rate of each kind is then measured.
"""

import logging
from bisect import bisect_right
from collections.abc import Hashable, Iterator
from operator import attrgetter

from surefoot.errors import one_line
from surefoot.spec_decode.adaptive.acceptance import PROBABILITY_BANDS
from surefoot.spec_decode.chain import Candidate, DraftChain, LiveRun
from surefoot.spec_decode.lookup.base import LookupDrafter

_STRONG_RIVAL = 0.4  # another lookup drafter's token with a higher chance than this
_CONFIDENT_DRAFTER = 0.7

_chance_of = attrgetter("chance")


def best_lookup(chain: DraftChain, min_chance: float, sure_enough: float) -> Candidate | None:
    """Returns the likeliest next token that a lookup drafter offers and the grammar allows, if it has `min_chance`.

    Drafters are asked until a token has the chance `sure_enough`. Call it once for each position. Every offered token
    is later checked against the target's, so a source is measured even while it is not used.
    """
    offset = chain.length
    runs = chain.runs = [
        run
        for run in chain.runs
        if offset - run.start < len(run.tokens) and run.tokens[offset - run.start - 1].token == chain.tokens[-1]
    ]
    best = None
    for run in runs:
        _estimate(chain, run)
        if best is None or run.chance > best.chance:
            best = run
    if best is not None and best.chance >= sure_enough and best.is_checked:  # the common case inside a run
        token, source, _, _ = best.tokens[offset - best.start]
        return Candidate(token, source, best.chance) if best.chance >= min_chance else None

    following = [run.drafter for run in runs]
    unasked = (drafter for drafter in chain.state.lookup_drafters if drafter not in following)
    while True:
        _ask_until_sure(chain, unasked, sure_enough)
        if not runs:
            return None
        best = max(runs, key=_chance_of)
        candidate = _weigh_against_others(chain, best)
        if candidate.chance < min_chance:
            return None
        if best.is_checked or _trim_to_grammar(chain, best):
            return candidate
        runs.remove(best)


def _estimate(chain: DraftChain, run: LiveRun) -> None:
    token, _, evidence, prior = run.tokens[chain.length - run.start]
    run.chance = chain.estimator.estimate_lookup(chain.length, token, evidence, prior)


def _ask_until_sure(chain: DraftChain, drafters: Iterator[LookupDrafter], sure_enough: float) -> None:
    """Adds one drafter's runs after another to the chain's, until one is sure enough."""
    best_chance = max(map(_chance_of, chain.runs), default=0.0)
    try:
        while best_chance < sure_enough and (drafter := next(drafters, None)) is not None:
            for tokens in drafter.lookup(chain.tokens, chain.max_draft_len - chain.length, chain.grammar):
                run = LiveRun(drafter, tokens, chain.length, is_checked=chain.grammar is None)
                _estimate(chain, run)
                chain.runs.append(run)
                best_chance = max(best_chance, run.chance)
    except Exception as error:  # one sequence's failure must not end the step that it shares with others
        logging.getLogger("surefoot").warning("a reply goes on without lookup drafts: %s", one_line(repr(error)))
        chain.state.lookup_drafters = ()


def _trim_to_grammar(chain: DraftChain, run: LiveRun) -> bool:
    """Cuts a run at the first token that the grammar forbids. Returns whether it still has a next token."""
    assert chain.grammar is not None
    num_used = chain.length - run.start
    num_allowed = chain.grammar.count_allowed([each.token for each in run.tokens[num_used:]])
    del run.tokens[num_used + num_allowed :]
    run.is_checked = True
    return num_allowed > 0


def _weigh_against_others(chain: DraftChain, best: LiveRun) -> Candidate:
    """Returns the best run's next token. If other runs have one too, whether they agree is evidence."""
    offset = chain.length
    token, source, _, _ = best.tokens[offset - best.start]
    if len(chain.runs) == 1:
        return Candidate(token, source, best.chance)
    rivals = [run.chance for run in chain.runs if run.tokens[offset - run.start].token != token]
    has_support = len(rivals) < len(chain.runs) - 1
    rival_chance = max(rivals, default=0)
    kind = ("several", bisect_right(PROBABILITY_BANDS, best.chance), has_support, rival_chance > _STRONG_RIVAL)
    prior = _chance_given_rival(best.chance, rival_chance)
    return Candidate(token, source, chain.estimator.estimate_lookup(offset, token, kind, prior))


def weigh_against_lookup(
    chain: DraftChain, kind: Hashable, chance: float, confidence: float | None, top_token: int
) -> tuple[Hashable, float]:
    """Returns the kind and the chance of the drafter's token, given whether the lookup drafters dispute it.

    A weak drafter is often right, as much of a reply is easy, and yet seldom right where a lookup token differs.
    """
    lookup = chain.lookup
    if lookup is None or confidence is None or lookup.token == top_token:
        return kind, chance
    kind = ("disputing", *_dispute_bands(lookup, confidence))
    return kind, chain.estimator.rate(kind, prior=_chance_given_rival(chance, lookup.chance))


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
        kind = ("disputed", lookup.source, *_dispute_bands(lookup, confidence))
        prior = lookup.chance**2 * (1 - confidence / 2)
        lookup = lookup._replace(chance=chain.estimator.estimate_lookup(chain.length, lookup.token, kind, prior))
    return drafted if drafted.chance > lookup.chance else lookup


def _dispute_bands(lookup: Candidate, confidence: float) -> tuple[int, bool]:
    return bisect_right(PROBABILITY_BANDS, lookup.chance) // 2, confidence > _CONFIDENT_DRAFTER


def _chance_given_rival(chance: float, rival_chance: float) -> float:
    """P(a token is right, given that an independent source with `rival_chance` offers another)."""
    return chance * (1 - rival_chance) / max(1 - chance * rival_chance, 1e-6)

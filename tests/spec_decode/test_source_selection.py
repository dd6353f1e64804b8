"""The choice between the drafter's token and a lookup token."""

from types import SimpleNamespace

from surefoot.spec_decode.adaptive.acceptance import AcceptanceEstimator, AcceptanceRates, SequenceAcceptance
from surefoot.spec_decode.chain import Candidate
from surefoot.spec_decode.source_selection import choose_source, weigh_against_lookup

LOOKUP = Candidate(5, "suffix", 0.7)
CONFIDENCE = 0.9


def test_a_drafter_that_is_right_only_where_the_lookup_agrees_loses_their_disputes():
    rates = AcceptanceRates()

    def choose(top_token):
        estimator = AcceptanceEstimator(SequenceAcceptance(rates, drafter_prior=0.7, coupled=True))
        chain = SimpleNamespace(lookup=LOOKUP, length=0, estimator=estimator)
        kind, chance = estimator.estimate_drafter("model", CONFIDENCE, None, 0)
        kind, chance = weigh_against_lookup(chain, kind, chance, CONFIDENCE, top_token)
        return kind, choose_source(chain, Candidate(None, "model", chance), CONFIDENCE, top_token)

    assert choose(top_token=6)[1].source == "model"
    for top_token in [5, 5, 5, 5, 6] * 20:
        rates.record(choose(top_token)[0], top_token == LOOKUP.token)
    assert choose(top_token=6)[1].source == "suffix"
    assert choose(top_token=5)[1].chance > 0.95

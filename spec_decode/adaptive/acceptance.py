"""Estimates the chance that a draft token is accepted, from how tokens of its kind have fared.

A kind is any hashable description of a token's source and evidence, such as ("model", "confidence", 5).
"""

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from surefoot.spec_decode.types import DraftResult
from surefoot.structured.draft_masks import DraftMasks

PROBABILITY_BANDS = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97, 0.995)
"""Cuts a probability into bands, so that it can be part of a kind."""

_ACCEPTANCE_BANDS = (0.3, 0.6, 0.85)  # few, as each is split by all the bands above
_PRIOR_WEIGHT = 4.0  # in trials
_DECAY = 0.99  # the weight left to earlier trials after each new one
_SEQUENCE_PRIOR_WEIGHT = 8.0  # of the drafter's rate over all sequences, against its trials in one
_SEQUENCE_DECAY = 0.95
_LONG_RUN = 3  # runs of the drafter's tokens from this length on are one kind
_BEYOND_LOOKUP = "beyond lookup"  # the kind for `drafter_rate`


class AcceptanceRates:
    """A moving average of acceptance for each kind of token."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}  # hits and trials

    def rate(self, kind: Hashable, prior: float) -> float:
        hits, trials = self._counts.get(kind, (0.0, 0.0))
        return (hits + _PRIOR_WEIGHT * prior) / (trials + _PRIOR_WEIGHT)

    def record(self, kind: Hashable, hit: float) -> None:
        hits, trials = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = (_DECAY * hits + hit, _DECAY * trials + 1)


@dataclass
class SequenceAcceptance:
    """The acceptance statistics that apply to one sequence."""

    rates: AcceptanceRates  # shared by all sequences that are sampled alike
    drafter_prior: float
    coupled: bool  # whether a draft token is accepted exactly when it equals the target's
    hits: float = 0.0  # of the drafter in this sequence, decayed
    trials: float = 0.0

    @property
    def drafter_rate(self) -> float:
        """The chance that the drafter is right where the lookup drafters are not."""
        overall = self.rates.rate(_BEYOND_LOOKUP, self.drafter_prior)
        return (self.hits + _SEQUENCE_PRIOR_WEIGHT * overall) / (self.trials + _SEQUENCE_PRIOR_WEIGHT)

    def record_drafter(self, hit: float) -> None:
        self.rates.record(_BEYOND_LOOKUP, hit)
        self.hits = _SEQUENCE_DECAY * self.hits + hit
        self.trials = _SEQUENCE_DECAY * self.trials + 1


class DrafterAttempt(NamedTuple):
    """A token that the drafter was asked for, whether or not the draft took it."""

    offset: int
    source: str
    kind: Hashable
    chance: float
    token: int | None  # None if the drafter had none
    was_chosen: bool  # over the lookup drafters' token
    lookup_token: int | None


class AcceptanceEstimator:
    """Estimates the chances for one draft, and remembers each estimate so as to learn from the target's verdict."""

    def __init__(self, stats: SequenceAcceptance) -> None:
        self._stats = stats
        self._lookup_attempts: list[tuple[int, Hashable, int | None]] = []  # offset, kind, token
        self._drafter_attempts: list[DrafterAttempt] = []

    def rate(self, kind: Hashable, prior: float) -> float:
        return self._stats.rates.rate(kind, prior)

    def estimate_lookup(self, offset: int, token: int | None, kind: Hashable, prior: float) -> float:
        self._lookup_attempts.append((offset, kind, token))
        return self._stats.rates.rate(kind, prior)

    def estimate_drafter(
        self, source: str, confidence: float | None, acceptance: float | None, run_length: int
    ) -> tuple[Hashable, float]:
        """Returns the kind of the drafter's next token, and its chance.

        The evidence is the drafter's confidence if it has one, or else how many tokens it has added to this draft.
        `acceptance` is the drafter's own estimate of that chance, which is further evidence.
        """
        kind: Hashable
        if confidence is None:
            kind = (source, "run", min(run_length, _LONG_RUN))
            prior = self._stats.drafter_rate
        elif acceptance is not None:
            bands = bisect_right(PROBABILITY_BANDS, confidence), bisect_right(_ACCEPTANCE_BANDS, acceptance)
            kind = (source, "confidence and acceptance", *bands)
            prior = (confidence + acceptance) / 2
        else:
            kind = (source, "confidence", bisect_right(PROBABILITY_BANDS, confidence))
            prior = (3 * confidence + self._stats.drafter_rate) / 4
        return kind, self._stats.rates.rate(kind, prior)

    def add_drafter_attempt(self, attempt: DrafterAttempt) -> None:
        self._drafter_attempts.append(attempt)

    def learn(self, drafted_sources: Sequence[str], result: DraftResult, grammar: DraftMasks | None) -> None:
        """Updates the rates. The result shows the true token at each offset up to the first rejection.

        A lookup token that the grammar forbade is not counted, as it could never have been drafted.
        """
        rates = self._stats.rates
        true_tokens = result.tokens
        for offset, kind, token in self._lookup_attempts:
            if offset >= len(true_tokens):
                break
            is_right = true_tokens[offset] == token
            if is_right or grammar is None or token is None or not grammar.forbids(offset, token):
                rates.record(kind, is_right)
        for attempt in self._drafter_attempts:
            if attempt.offset >= len(true_tokens):
                continue
            hit = self._drafter_hit(attempt, drafted_sources, result)
            rates.record(attempt.kind, hit)
            if attempt.lookup_token != true_tokens[attempt.offset]:
                self._stats.record_drafter(hit if attempt.was_chosen else 0)

    def _drafter_hit(self, attempt: DrafterAttempt, drafted_sources: Sequence[str], result: DraftResult) -> float:
        """Whether the drafter's token was accepted, or would have been."""
        offset = attempt.offset
        if offset < len(drafted_sources) and drafted_sources[offset] == attempt.source:
            return offset < result.num_accepted
        if attempt.token is not None and self._stats.coupled:
            return result.tokens[offset] == attempt.token
        return attempt.chance  # unknown: a ratio test accepts more tokens than those that equal the target's

"""One reply's draft while it is put together, and what is learnt from it afterwards."""

import logging
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from surefoot.errors import one_line
from surefoot.spec_decode.adaptive.acceptance import Acceptance
from surefoot.spec_decode.lookup.base import Guess, LookupDrafter
from surefoot.spec_decode.proposer import Result, Round
from surefoot.structured.matcher import TokenMask
from surefoot.structured.tokens.bitmask import allows

_BANDS = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97, 0.995)
_FORM_WEIGHT = 8.0
_FORM_MEMORY = 0.95


@dataclass
class Track:
    """What is kept for a reply from one round to the next."""

    guessers: Sequence[LookupDrafter]
    acceptance: Acceptance  # shared with all replies that are sampled alike
    hits: float = 0.0  # of the drafter's, lately
    trials: float = 0.0


class Candidate(NamedTuple):
    token: int | None  # None if only the device knows it
    source: str
    chance: float  # that it is accepted, if all before it are


class _Bet(NamedTuple):
    """A token of some kind that was foretold, whether or not it was drafted."""

    offset: int
    kind: Hashable
    token: int


class _Try(NamedTuple):
    """An offer of the drafter's."""

    offset: int
    kind: Hashable
    offered: Candidate
    chosen: Candidate
    guessed: int | None


def _despite(chance: float, rival: float) -> float:
    """Of a guess, given that an independent one with the chance `rival` is for another token."""
    return chance * (1 - rival) / max(1 - chance * rival, 1e-6)


class Chain:
    def __init__(self, round_: Round, owner: int, track: Track, drafter_prior: float) -> None:
        self.owner, self.seat, self.limit, self.track = owner, round_.seats[owner], round_.limits[owner], track
        self.tokens: list[int] = []  # as far as the host knows them
        self.sources: list[str] = []
        self.length = 0
        self.chance = 1.0  # that all of it is accepted
        self.is_open = True
        self.offer_gain = 0.0  # the most seconds that the tuner has reckoned an offer to save it
        self.guess: Candidate | None = None  # the free sources' best for the next token
        self.position: TokenMask | None = None  # what the grammar says of it, if the host has asked
        self._masks, self._drafter_prior = round_.masks, drafter_prior
        self._bets: list[_Bet] = []
        self._tries: list[_Try] = []
        self._looked_at = -1

    @property
    def is_known(self) -> bool:
        """Whether the host has the whole text, drafts included."""
        return self.seat.is_up_to_date and len(self.tokens) == self.length

    @property
    def skill(self) -> float:
        """The chance that the drafter is right where the free sources are not: in general, and lately in this reply."""
        track = self.track
        general = track.acceptance.chance("skill", self._drafter_prior)
        return (track.hits + _FORM_WEIGHT * general) / (track.trials + _FORM_WEIGHT)

    def look(self) -> None:
        """Sets `position` and `guess` for the next token. Every guess is checked later, so a source is measured even
        while none of its guesses are drafted."""
        if self._looked_at == self.length:
            return
        self._looked_at, self.guess, self.position = self.length, None, None
        if self.is_known and self._masks.is_constrained(self.owner):
            self.position = self._masks.reach(self.owner, self.length)
        if self._masks.has_ended(self.owner):
            self.is_open = False
        if not (self.is_open and self.is_known):
            return
        acceptance, candidates = self.track.acceptance, []
        for token, source, evidence, prior in self._guesses():
            if self.position is None or allows(self.position.mask, token):
                self._bets.append(_Bet(self.length, evidence, token))
                candidates.append(Candidate(token, source, acceptance.chance(evidence, prior)))
        self.guess = max(candidates, key=lambda candidate: candidate.chance, default=None)
        if self.guess is not None and self.guess.token is not None and len(candidates) > 1:
            allies = sum(candidate.token == self.guess.token for candidate in candidates)
            rival = max((other.chance for other in candidates if other.token != self.guess.token), default=0)
            kind = "several", bisect_right(_BANDS, self.guess.chance), allies > 1, rival > 0.4
            self._bets.append(_Bet(self.length, kind, self.guess.token))
            self.guess = self.guess._replace(chance=acceptance.chance(kind, _despite(self.guess.chance, rival)))

    def _guesses(self) -> list[Guess]:
        try:
            return [guess for guesser in self.track.guessers for guess in guesser.guesses(self.tokens, self.position)]
        except Exception as error:  # one reply's trouble must not end the step that it shares with others
            logging.getLogger("surefoot").warning("a reply goes on without free drafts: %s", one_line(repr(error)))
            self.track.guessers = ()
            return []

    def weigh(self, source: str, token: int | None, confidence: float | None, is_its_likeliest: bool) -> Candidate:
        """Chooses between the drafter's offer and the guess. `confidence` is the largest probability that the drafter
        gave, and `is_its_likeliest` says whether that was to the guess. The token itself must have no say."""
        if confidence is None:
            kind, prior = (source, "run", min(self.sources.count(source), 3)), self.skill
        else:
            kind, prior = (source, "confidence", bisect_right(_BANDS, confidence)), (3 * confidence + self.skill) / 4
        offered = chosen = Candidate(token, source, self.track.acceptance.chance(kind, prior))
        if (guess := self.guess) is not None and is_its_likeliest:
            chosen = offered._replace(chance=max(offered.chance, guess.chance))
        elif guess is not None:
            if confidence is not None and guess.token is not None:
                # The drafter has read the text that the guess was made from, so its dissent counts for much.
                dispute = "disputed", guess.source, bisect_right(_BANDS, guess.chance) // 2, confidence > 0.7
                self._bets.append(_Bet(self.length, dispute, guess.token))
                guess = guess._replace(
                    chance=self.track.acceptance.chance(dispute, guess.chance**2 * (1 - confidence / 2))
                )
            chosen = max(guess, offered, key=lambda candidate: candidate.chance)
        self._tries.append(_Try(self.length, kind, offered, chosen, guess and guess.token))
        return chosen

    def miss(self, source: str) -> None:
        """Notes that the drafter was asked and had nothing."""
        nothing = Candidate(-1, source, 0.0)
        self._tries.append(_Try(self.length, (source, "nothing"), nothing, nothing, self.guess and self.guess.token))

    def append(self, candidate: Candidate) -> None:
        if candidate.token is not None and len(self.tokens) == self.length:
            self.tokens.append(candidate.token)
        self.sources.append(candidate.source)
        self.length += 1
        self.chance *= candidate.chance
        self.is_open = self.length < self.limit and candidate.token not in self.seat.reply.sampling.stop_ids

    def learn(self, result: Result) -> None:
        """The target has shown the true token at each offset up to the first rejection."""
        track, truth = self.track, result.tokens
        for offset, kind, token in self._bets:
            if offset < len(truth):
                track.acceptance.record(kind, truth[offset] == token)
        for offset, kind, offered, chosen, guessed in (one for one in self._tries if one.offset < len(truth)):
            hit: float
            if offset < self.length and self.sources[offset] == offered.source:
                hit = offset < result.accepted
            elif offered.token is not None and self.seat.reply.sampling.coupled:
                hit = truth[offset] == offered.token
            else:  # a ratio test accepts more than the draws that happen to be equal
                hit = offered.chance
            track.acceptance.record(kind, hit)
            if guessed != truth[offset]:
                hit *= chosen.source == offered.source
                track.acceptance.record("skill", hit)
                track.hits, track.trials = _FORM_MEMORY * track.hits + hit, _FORM_MEMORY * track.trials + 1

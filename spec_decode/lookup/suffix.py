"""Guesses that what followed the text's ending before will follow it again."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence

from surefoot.spec_decode.lookup.base import Guess
from surefoot.spec_decode.lookup.suffix_index import LONGEST_MATCH, History, Sequel, SuffixIndex
from surefoot.structured.matcher import TokenMask

_LENGTHS = (2, 3, 4, 6, 9, 16)
_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9)
LEAD_IN = 8
"""Tokens of a prompt's end that are indexed before a reply to it, so that the reply's very start can be found."""


def _ending(tokens: Sequence[int], drafts: Sequence[int]) -> list[int]:
    return [*tokens[-LONGEST_MATCH:], *drafts][-LONGEST_MATCH:]


def _guess(sequel: Sequel, source: str, corpus: Hashable, trust: float) -> Guess:
    band, share = bisect_right(_LENGTHS, sequel.length), sequel.votes / sequel.total
    evidence = corpus, band, min(sequel.votes, 3), share == 1
    return Guess(sequel.token, source, evidence, (1 - (1 - _PRIORS[band]) ** trust) * (1 + share) / 2)


class SuffixDrafter:
    """Looks in the prompt and the reply so far, and in the earlier replies of its scope."""

    def __init__(
        self, tokens: Sequence[int], history: History | None, scope: bytes, spellings: Sequence[bytes]
    ) -> None:
        self._spellings = spellings
        self._tokens, self._history, self._scope = tokens, history, scope
        self._index = SuffixIndex()

    def guesses(self, drafts: Sequence[int], position: TokenMask | None) -> Iterator[Guess]:
        if not drafts:
            self._index.extend(self._tokens[len(self._index) :])
        ending = _ending(self._tokens, drafts)
        if sequel := self._index.sequel(ending):
            # Under a grammar, a copy's punctuation is less to be trusted than its words.
            is_mark = position is not None and not self._spellings[sequel.token].strip()[:1].isalnum()
            yield _guess(sequel, "suffix", ("own", is_mark), trust=0.5 if is_mark else 1)
        if self._history is not None and (sequel := self._history.sequel(ending, self._scope)):
            yield _guess(sequel, "suffix", "earlier", trust=0.6)


class PredictionDrafter:
    """Looks in the text that the user expects, and so finds its place again after a passage that differs."""

    def __init__(self, tokens: Sequence[int], prediction: SuffixIndex) -> None:
        self._tokens, self._index = tokens, prediction

    def guesses(self, drafts: Sequence[int], position: TokenMask | None) -> Iterator[Guess]:
        if sequel := self._index.sequel(_ending(self._tokens, drafts)):
            yield _guess(sequel, "prediction", "prediction", trust=1.5)

"""Suffix decoding and predicted outputs: both propose the tokens that followed an earlier match of the sequence's
suffix."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Hashable, Sequence

from surefoot.spec_decode.lookup.base import MIN_RUN_PRIOR, LookupToken, Run
from surefoot.spec_decode.lookup.suffix_index import MAX_MATCH_LENGTH, Continuation, History, Matches, as_text, search
from surefoot.structured.draft_masks import DraftMasks

# Matches are put in buckets by length, and each bucket has a prior. The first is for a match of 1 token.
_BUCKET_STARTS = (2, 3, 4, 6, 9, 16)
_BUCKET_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9)
_MAX_VOTES = 3  # larger numbers of votes share one kind of evidence

# How far a match is trusted, by where it was found. A weight of 2 would count as two independent matches.
_OWN_TEXT_WEIGHT = 1.0
_OWN_PUNCTUATION_WEIGHT = 0.5
_HISTORY_WEIGHT = 0.6
_PREDICTION_WEIGHT = 1.5


class _CopyingDrafter(ABC):
    """Copies what followed the matches of the sequence's suffix. A subclass says where to search."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens

    def lookup(self, draft_tokens: Sequence[int], max_len: int, grammar: DraftMasks | None) -> list[Run]:
        suffix = as_text([*self._tokens[-MAX_MATCH_LENGTH:], *draft_tokens][-MAX_MATCH_LENGTH:])
        run = []
        run_prior = 1.0
        for continuation in self._search(suffix).continuations():
            run.append(self._rate(continuation, grammar is not None))
            run_prior *= run[-1].prior
            if run_prior < MIN_RUN_PRIOR or len(run) == max_len:
                break
        return [run] if run else []

    @abstractmethod
    def _search(self, suffix: str) -> Matches: ...

    @abstractmethod
    def _rate(self, continuation: Continuation, is_constrained: bool) -> LookupToken: ...


class SuffixDrafter(_CopyingDrafter):
    """Searches the prompt and the reply so far."""

    def __init__(self, tokens: Sequence[int], prompt_text: str, token_bytes: Sequence[bytes]) -> None:
        super().__init__(tokens)
        self._text = prompt_text
        self._token_bytes = token_bytes

    def _search(self, suffix: str) -> Matches:
        self._text += as_text(self._tokens[len(self._text) :])
        return search(self._text, suffix)

    def _rate(self, continuation: Continuation, is_constrained: bool) -> LookupToken:
        # Under a grammar, copied punctuation is less reliable than copied words.
        is_punctuation = is_constrained and not self._token_bytes[continuation.token].strip()[:1].isalnum()
        weight = _OWN_PUNCTUATION_WEIGHT if is_punctuation else _OWN_TEXT_WEIGHT
        return _to_lookup_token(continuation, "suffix", ("own", is_punctuation), weight)


class HistoryDrafter(_CopyingDrafter):
    """Searches earlier replies with the same cache salt."""

    def __init__(self, tokens: Sequence[int], history: History, salt: bytes) -> None:
        super().__init__(tokens)
        self._history = history
        self._salt = salt

    def _search(self, suffix: str) -> Matches:
        return self._history.search(suffix, self._salt)

    def _rate(self, continuation: Continuation, is_constrained: bool) -> LookupToken:
        return _to_lookup_token(continuation, "suffix", "earlier", _HISTORY_WEIGHT)


class PredictionDrafter(_CopyingDrafter):
    """Searches the request's `prediction`, the text that the user expects.

    It keeps no offset into the prediction, so it finds its place again after a passage that differs.
    """

    def __init__(self, tokens: Sequence[int], prediction_text: str) -> None:
        super().__init__(tokens)
        self._text = prediction_text

    def _search(self, suffix: str) -> Matches:
        return search(self._text, suffix)

    def _rate(self, continuation: Continuation, is_constrained: bool) -> LookupToken:
        return _to_lookup_token(continuation, "prediction", "prediction", _PREDICTION_WEIGHT)


def _to_lookup_token(continuation: Continuation, source: str, corpus: Hashable, weight: float) -> LookupToken:
    """Rates a continuation by the length of its match, by how well the matches agree, and by the text searched."""
    bucket = bisect_right(_BUCKET_STARTS, continuation.match_length)
    vote_share = continuation.votes / continuation.total_votes
    evidence = (corpus, bucket, min(continuation.votes, _MAX_VOTES), vote_share == 1)
    prior_if_unanimous = 1 - (1 - _BUCKET_PRIORS[bucket]) ** weight
    return LookupToken(continuation.token, source, evidence, prior_if_unanimous * (1 + vote_share) / 2)

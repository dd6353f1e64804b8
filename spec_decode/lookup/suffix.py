"""Suffix decoding and predicted outputs: both propose the token that followed an earlier match of the sequence's
suffix."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence

from surefoot.spec_decode.lookup.base import LookupToken
from surefoot.spec_decode.lookup.suffix_index import MAX_MATCH_LENGTH, Continuation, History, SuffixIndex
from surefoot.structured.matcher import TokenMask

# Matches are put in buckets by length, and each bucket has a prior. The first is for a match of 1 token.
_BUCKET_STARTS = (2, 3, 4, 6, 9, 16)
_BUCKET_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9)
_MAX_VOTES = 3  # larger numbers of votes share one kind of evidence

# How far a match is trusted, by where it was found. A weight of 2 would count as two independent matches.
_OWN_TEXT_WEIGHT = 1.0
_OWN_PUNCTUATION_WEIGHT = 0.5
_HISTORY_WEIGHT = 0.6
_PREDICTION_WEIGHT = 1.5


class SuffixDrafter:
    """Searches the prompt, the reply so far, and earlier replies with the same cache salt."""

    def __init__(
        self, tokens: Sequence[int], history: History | None, salt: bytes, token_bytes: Sequence[bytes]
    ) -> None:
        self._tokens = tokens
        self._history = history
        self._salt = salt
        self._token_bytes = token_bytes
        self._index = SuffixIndex()

    def lookup(self, draft_tokens: Sequence[int], mask: TokenMask | None) -> Iterator[LookupToken]:
        if not draft_tokens:  # a new step: index the tokens confirmed since the last
            self._index.extend(self._tokens[len(self._index) :])
        suffix = _suffix(self._tokens, draft_tokens)
        own = self._index.find(suffix)
        if own is not None:
            # Under a grammar, copied punctuation is less reliable than copied words.
            is_punctuation = mask is not None and not self._token_bytes[own.token].strip()[:1].isalnum()
            weight = _OWN_PUNCTUATION_WEIGHT if is_punctuation else _OWN_TEXT_WEIGHT
            yield _to_lookup_token(own, "suffix", ("own", is_punctuation), weight)
        if self._history is not None:
            earlier = self._history.find(suffix, self._salt)
            if earlier is not None:
                yield _to_lookup_token(earlier, "suffix", "earlier", _HISTORY_WEIGHT)


class PredictionDrafter:
    """Searches the request's `prediction`, the text that the user expects.

    It keeps no offset into the prediction, so it finds its place again after a passage that differs.
    """

    def __init__(self, tokens: Sequence[int], prediction_index: SuffixIndex) -> None:
        self._tokens = tokens
        self._index = prediction_index

    def lookup(self, draft_tokens: Sequence[int], mask: TokenMask | None) -> Iterator[LookupToken]:
        continuation = self._index.find(_suffix(self._tokens, draft_tokens))
        if continuation is not None:
            yield _to_lookup_token(continuation, "prediction", "prediction", _PREDICTION_WEIGHT)


def _suffix(tokens: Sequence[int], draft_tokens: Sequence[int]) -> list[int]:
    return [*tokens[-MAX_MATCH_LENGTH:], *draft_tokens][-MAX_MATCH_LENGTH:]


def _to_lookup_token(continuation: Continuation, source: str, corpus: Hashable, weight: float) -> LookupToken:
    """Rates a continuation by the length of its match, by how well the matches agree, and by the text searched."""
    bucket = bisect_right(_BUCKET_STARTS, continuation.match_length)
    vote_share = continuation.votes / continuation.total_votes
    evidence = (corpus, bucket, min(continuation.votes, _MAX_VOTES), vote_share == 1)
    prior_if_unanimous = 1 - (1 - _BUCKET_PRIORS[bucket]) ** weight
    return LookupToken(continuation.token, source, evidence, prior_if_unanimous * (1 + vote_share) / 2)

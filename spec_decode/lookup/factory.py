"""Chooses the lookup drafters for each sequence."""

import functools
from collections.abc import Collection

from surefoot.sampling.batch import SequenceView
from surefoot.spec_decode.config import LookupSource
from surefoot.spec_decode.lookup.base import LookupDrafter
from surefoot.spec_decode.lookup.canonical_tokenizer import CanonicalTokenizer
from surefoot.spec_decode.lookup.forced import ForcedDrafter
from surefoot.spec_decode.lookup.json.drafter import JsonDrafter
from surefoot.spec_decode.lookup.suffix import PredictionDrafter, SuffixDrafter
from surefoot.spec_decode.lookup.suffix_index import History, SuffixIndex
from surefoot.structured.matcher import Matcher

# A reply or a prediction is indexed after this many of its prompt's last tokens, so that its first token can be found.
_PROMPT_TAIL_TOKENS = 8
_PREDICTION_CACHE_SIZE = 4


class LookupFactory:
    """Builds each sequence's lookup drafters, and owns what they share: the tokenizer, the history of earlier replies
    and the indexes of predictions."""

    def __init__(self, sources: Collection[LookupSource], tokenizer: CanonicalTokenizer, history_tokens: int) -> None:
        """`history_tokens` is the most tokens of earlier replies to keep."""
        self._sources = sources
        self._tokenizer = tokenizer
        self._history = History(history_tokens) if history_tokens and "suffix" in sources else None
        # Cached, so that a request's `n` sequences share one index.
        self._prediction_index = functools.lru_cache(_PREDICTION_CACHE_SIZE)(self._index_prediction)

    def for_sequence(self, seq: SequenceView) -> list[LookupDrafter]:
        drafters: list[LookupDrafter] = []
        if "grammar" in self._sources and seq.matcher is not None:
            drafters += self._grammar_drafters(seq, seq.matcher)
        if "suffix" in self._sources:
            drafters.append(self._suffix_drafter(seq))
        if prediction := seq.sampling.params.prediction:
            prompt_tail = tuple(seq.tokens[: seq.sampling.prompt_length][-_PROMPT_TAIL_TOKENS:])
            drafters.append(PredictionDrafter(seq.tokens, self._prediction_index(prompt_tail, prediction)))
        return drafters

    def remember(self, seq: SequenceView) -> None:
        """Adds a finished sequence's reply to the history, for later sequences with the same cache salt."""
        if self._history is not None and seq.sampling.params.speculation:
            start = max(0, seq.sampling.prompt_length - _PROMPT_TAIL_TOKENS)
            self._history.add(seq.tokens[start:], seq.salt)

    def _grammar_drafters(self, seq: SequenceView, matcher: Matcher) -> list[LookupDrafter]:
        if matcher.hints.schema_summary is None and not matcher.hints.calls:
            return [ForcedDrafter(matcher, self._tokenizer)]
        json_drafter = JsonDrafter(seq.tokens, seq.sampling.prompt_length, matcher, self._tokenizer)
        # The order matters: `misses_forced_text` answers for the JSON drafter's latest lookup.
        return [json_drafter, ForcedDrafter(matcher, self._tokenizer, json_drafter.misses_forced_text)]

    def _suffix_drafter(self, seq: SequenceView) -> SuffixDrafter:
        # An earlier reply with the same seed was sampled with this sequence's noise. A ratio test (block or rejection
        # verification) is exact only if the draft is independent of that noise.
        may_use_history = seq.sampling.coupled or not seq.sampling.params.is_seeded
        history = self._history if may_use_history else None
        return SuffixDrafter(seq.tokens, history, seq.salt, self._tokenizer.token_bytes)

    def _index_prediction(self, prompt_tail: tuple[int, ...], prediction: str) -> SuffixIndex:
        index = SuffixIndex()
        index.extend([*prompt_tail, *self._tokenizer.tokens(prediction.encode(errors="replace"))])
        return index

"""Chooses the lookup drafters for each sequence."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from surefoot.sampling.batch import SequenceView
from surefoot.sampling.metadata import SamplingMetadata
from surefoot.spec_decode.config import LookupSource
from surefoot.spec_decode.lookup.base import LookupDrafter
from surefoot.spec_decode.lookup.canonical_tokenizer import CanonicalTokenizer
from surefoot.spec_decode.lookup.forced import ForcedDrafter
from surefoot.spec_decode.lookup.json.drafter import JsonDrafter
from surefoot.spec_decode.lookup.json.follower import ReplyFollower
from surefoot.spec_decode.lookup.json.prompt_values import MAX_PROMPT_BYTES, PromptValues
from surefoot.spec_decode.lookup.suffix import HistoryDrafter, PredictionDrafter, SuffixDrafter
from surefoot.spec_decode.lookup.suffix_index import History, as_text
from surefoot.structured.matcher import Matcher

# A reply or a prediction is kept after this many of its prompt's last tokens, so that its first token can be found.
_PROMPT_TAIL_TOKENS = 8


class PromptIndex(NamedTuple):
    """A request's texts, in the forms that the lookup drafters search. Each is None if no drafter will."""

    text: str | None
    values: PromptValues | None
    prediction: str | None


class LookupFactory:
    """Builds each sequence's lookup drafters, and owns what they share: the tokenizer and the earlier replies."""

    def __init__(self, sources: Collection[LookupSource], tokenizer: CanonicalTokenizer, history_tokens: int) -> None:
        """`history_tokens` is the most tokens of earlier replies to keep."""
        self.sources = sources
        self._tokenizer = tokenizer
        self._history = History(history_tokens) if history_tokens and "suffix" in sources else None

    def index_prompt(self, tokens: Sequence[int], sampling: SamplingMetadata) -> PromptIndex:
        """Indexes a request once for all its sequences. It runs as the request arrives, in any thread."""
        values = None
        if "grammar" in self.sources and sampling.constrained:
            # A special token has no text here. It becomes a line break, so that no value is copied across it.
            token_texts = self._tokenizer.vocabulary.grammar_bytes
            values = PromptValues(b"".join([token_texts[token] or b"\n" for token in tokens[-MAX_PROMPT_BYTES:]]))
        prediction = None
        if sampling.params.prediction:
            predicted = self._tokenizer.tokens(sampling.params.prediction.encode(errors="replace"))
            prediction = as_text([*tokens[-_PROMPT_TAIL_TOKENS:], *predicted])
        return PromptIndex(as_text(tokens) if "suffix" in self.sources else None, values, prediction)

    def for_sequence(self, seq: SequenceView) -> list[LookupDrafter]:
        """Returns the drafters in the order in which to ask them, which is the likeliest to be sure first."""
        index: PromptIndex = seq.prompt_index
        drafters: list[LookupDrafter] = []
        if index.prediction is not None:
            drafters.append(PredictionDrafter(seq.tokens, index.prediction))
        if "grammar" in self.sources and seq.matcher is not None:
            drafters += self._grammar_drafters(seq, seq.matcher, index.values)
        if index.text is not None:
            drafters.append(SuffixDrafter(seq.tokens, index.text, self._tokenizer.token_bytes))
        # An earlier reply with the same seed was sampled with this sequence's noise. A ratio test (block or rejection
        # verification) is exact only if the draft is independent of that noise.
        if self._history is not None and (seq.sampling.coupled or not seq.sampling.params.is_seeded):
            drafters.append(HistoryDrafter(seq.tokens, self._history, seq.salt))
        return drafters

    def remember(self, seq: SequenceView) -> None:
        """Adds a finished sequence's reply to the history, for later sequences with the same cache salt."""
        if self._history is not None:
            start = max(0, seq.sampling.prompt_length - _PROMPT_TAIL_TOKENS)
            self._history.add(as_text(seq.tokens[start:]), seq.salt)

    def _grammar_drafters(
        self, seq: SequenceView, matcher: Matcher, values: PromptValues | None
    ) -> list[LookupDrafter]:
        if values is None or (matcher.hints.schema_summary is None and not matcher.hints.calls):
            return [ForcedDrafter(matcher, self._tokenizer)]
        values = values.with_source(matcher.hints.source)
        follower = ReplyFollower(seq.tokens, seq.sampling.prompt_length, matcher)
        return [
            JsonDrafter(follower, values, self._tokenizer, rank=0),
            JsonDrafter(follower, values, self._tokenizer, rank=1),
            ForcedDrafter(matcher, self._tokenizer, follower.may_force_text),
        ]

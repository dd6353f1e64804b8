"""Chooses each reply's guessers, and keeps what they share."""

import functools
from collections.abc import Collection

from surefoot.spec_decode.config import LookupSource
from surefoot.spec_decode.lookup.base import LookupDrafter
from surefoot.spec_decode.lookup.canonical_tokenizer import CanonicalTokenizer
from surefoot.spec_decode.lookup.forced import ForcedDrafter
from surefoot.spec_decode.lookup.json.drafter import JsonDrafter
from surefoot.spec_decode.lookup.suffix import LEAD_IN, PredictionDrafter, SuffixDrafter
from surefoot.spec_decode.lookup.suffix_index import History, SuffixIndex
from surefoot.spec_decode.proposer import SequenceView


class LookupFactory:
    def __init__(self, sources: Collection[LookupSource], spelling: CanonicalTokenizer, history: int) -> None:
        """`history` is the most tokens of earlier replies to keep."""
        self._sources, self._spelling = sources, spelling
        self.history = History(history) if history and "suffix" in sources else None
        self._predicted = functools.lru_cache(4)(self._index_of)  # a request's replies share one

    def _index_of(self, lead_in: tuple[int, ...], prediction: str) -> SuffixIndex:
        index = SuffixIndex()
        index.extend([*lead_in, *self._spelling.tokens(prediction.encode(errors="replace"))])
        return index

    def for_reply(self, reply: SequenceView) -> list[LookupDrafter]:
        tokens, sampling, matcher = reply.tokens, reply.sampling, reply.matcher
        guessers: list[LookupDrafter] = []
        if "grammar" in self._sources and matcher is not None and (matcher.outline is not None or matcher.calls):
            of_json = JsonDrafter(tokens, sampling.prompt_length, matcher, self._spelling)
            guessers += [of_json, ForcedDrafter(matcher, self._spelling, of_json.is_blind)]
        elif "grammar" in self._sources and matcher is not None:
            guessers.append(ForcedDrafter(matcher, self._spelling))
        if "suffix" in self._sources:
            # An earlier reply with the same seed was made from this one's noise, which a ratio test must not see.
            is_safe = sampling.coupled or not sampling.params.is_seeded
            guessers.append(
                SuffixDrafter(tokens, self.history if is_safe else None, reply.salt, self._spelling.token_bytes)
            )
        if sampling.params.prediction:
            lead_in = tuple(tokens[: sampling.prompt_length][-LEAD_IN:])
            guessers.append(PredictionDrafter(tokens, self._predicted(lead_in, sampling.params.prediction)))
        return guessers

    def remember(self, reply: SequenceView) -> None:
        if self.history is not None and reply.sampling.params.speculation:
            self.history.add(reply.tokens[max(0, reply.sampling.prompt_length - LEAD_IN) :], reply.salt)

"""Chooses each reply's guessers, and keeps what they share."""

import functools
from collections.abc import Collection

from surefoot.spec_decode.config import FreeSource
from surefoot.spec_decode.lookup.base import Guesser
from surefoot.spec_decode.lookup.canonical_tokenizer import Spelling
from surefoot.spec_decode.lookup.forced import ForcedGuesser
from surefoot.spec_decode.lookup.json.drafter import JsonGuesser
from surefoot.spec_decode.lookup.suffix import LEAD_IN, PredictionGuesser, SuffixGuesser
from surefoot.spec_decode.lookup.suffix_index import History, SuffixIndex
from surefoot.spec_decode.proposer import Subject


class Guessers:
    def __init__(self, sources: Collection[FreeSource], spelling: Spelling, history: int) -> None:
        """`history` is the most tokens of earlier replies to keep."""
        self._sources, self._spelling = sources, spelling
        self.history = History(history) if history and "suffix" in sources else None
        self._predicted = functools.lru_cache(4)(self._index_of)  # a request's replies share one

    def _index_of(self, lead_in: tuple[int, ...], prediction: str) -> SuffixIndex:
        index = SuffixIndex()
        index.extend([*lead_in, *self._spelling.tokens(prediction.encode(errors="replace"))])
        return index

    def for_reply(self, reply: Subject) -> list[Guesser]:
        tokens, recipe, matcher = reply.tokens, reply.recipe, reply.matcher
        guessers: list[Guesser] = []
        if "grammar" in self._sources and matcher is not None and (matcher.outline is not None or matcher.calls):
            of_json = JsonGuesser(tokens, recipe.prompt_length, matcher, self._spelling)
            guessers += [of_json, ForcedGuesser(matcher, self._spelling, of_json.is_blind)]
        elif "grammar" in self._sources and matcher is not None:
            guessers.append(ForcedGuesser(matcher, self._spelling))
        if "suffix" in self._sources:
            # An earlier reply with the same seed was made from this one's noise, which a ratio test must not see.
            is_safe = recipe.coupled or not recipe.params.is_seeded
            guessers.append(
                SuffixGuesser(tokens, self.history if is_safe else None, reply.salt, self._spelling.token_bytes)
            )
        if recipe.params.prediction:
            lead_in = tuple(tokens[: recipe.prompt_length][-LEAD_IN:])
            guessers.append(PredictionGuesser(tokens, self._predicted(lead_in, recipe.params.prediction)))
        return guessers

    def remember(self, reply: Subject) -> None:
        if self.history is not None and reply.recipe.params.speculation:
            self.history.add(reply.tokens[max(0, reply.recipe.prompt_length - LEAD_IN) :], reply.salt)

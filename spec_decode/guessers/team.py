"""Chooses each reply's guessers, and keeps what they share."""

from collections.abc import Collection

from surefoot.spec_decode.config import FreeSource
from surefoot.spec_decode.guessers.forced import ForcedGuesser
from surefoot.spec_decode.guessers.guess import Guesser
from surefoot.spec_decode.guessers.json_guesser import JsonGuesser
from surefoot.spec_decode.guessers.spelling import Spelling
from surefoot.spec_decode.guessers.suffix import PredictionGuesser, SuffixGuesser, with_lead_in
from surefoot.spec_decode.guessers.suffix_index import History
from surefoot.spec_decode.proposer import Subject


class Guessers:
    def __init__(self, sources: Collection[FreeSource], spelling: Spelling, history: int) -> None:
        """`history` is the most tokens of earlier replies to keep."""
        self._sources, self._spelling = sources, spelling
        self.history = History(history) if history and "suffix" in sources else None

    def for_reply(self, reply: Subject) -> list[Guesser]:
        tokens, recipe, matcher = reply.tokens, reply.recipe, reply.matcher
        guessers: list[Guesser] = []
        if "grammar" in self._sources and matcher is not None:
            if matcher.outline is not None:
                guessers.append(JsonGuesser(tokens, recipe.prompt_length, matcher, matcher.outline, self._spelling))
            guessers.append(ForcedGuesser(matcher, self._spelling, reads_text=matcher.outline is None))
        if "suffix" in self._sources:
            # An earlier reply with the same seed was made from this one's noise, which a ratio test must not see.
            is_safe = recipe.coupled or not recipe.params.is_seeded
            guessers.append(
                SuffixGuesser(tokens, self.history if is_safe else None, reply.salt, self._spelling.token_bytes)
            )
        if recipe.params.prediction:
            predicted = self._spelling.tokens(recipe.params.prediction.encode(errors="replace"))
            guessers.append(PredictionGuesser(tokens, with_lead_in(tokens[: recipe.prompt_length], predicted)))
        return guessers

    def remember(self, reply: Subject) -> None:
        if self.history is not None and reply.recipe.params.speculation:
            length = reply.recipe.prompt_length
            self.history.add(with_lead_in(reply.tokens[:length], reply.tokens[length:]), reply.salt)

"""Finds the few tokens that a mask must judge one by one, as they hold part of a reasoning marker."""

from collections.abc import Sequence

from surefoot.structured.reasoning.reader import LINE_BREAKS, ReasoningPhase, ReasoningReader
from surefoot.structured.tokens.token_index import TokenIndex


class MarkerTokens:
    """The tokens of one request's markers. `start` is the reader at the start of the reply.

    `end_tokens` are those that the model would write the end marker in, so that it can be forced.
    """

    def __init__(self, start: ReasoningReader, end_tokens: Sequence[int], index: TokenIndex) -> None:
        self.start = start
        self.end_tokens = end_tokens
        self._syntax = start.syntax
        self._index = index
        # Found here, off the engine's thread. Few tokens are as long as a marker.
        self._with_whole_end = index.containing(start.syntax.end_pattern)

    def completing_an_end(self, reader: ReasoningReader) -> set[int]:
        """The tokens that complete a marker which ends the reasoning."""
        tokens = set(self._with_whole_end)
        for partial in self._syntax.partial_ends(reader.held):
            for end in self._syntax.markers[ReasoningPhase.REASONING]:
                if end.startswith(partial):
                    tokens.update(self._index.starting_with(end[len(partial) :]))
        return tokens

    def before_answer(self, reader: ReasoningReader) -> set[int]:
        """The tokens that start with text which is no part of the answer, at a position outside the reasoning."""
        held = reader.held
        rests = [text[len(held) :] for text in self._syntax.markers[reader.phase] if text.startswith(held)]
        if reader.skips_line_break:
            rests += [bytes([byte]) for byte in LINE_BREAKS]
        return {token for rest in rests for token in self._index.along(rest)}

"""Finds the tokens that may come next inside a quote, by looking along the source and not through the vocabulary."""

from collections.abc import Callable

import numpy as np

from surefoot.structured.guard.parser import ShapeParser
from surefoot.structured.guard.state import ParserState
from surefoot.structured.quotes.span_regex import SpanRegex
from surefoot.structured.quotes.token_table import TokensAlong, TokenTable
from surefoot.structured.tokens.bitmask import Mask, allows, empty_mask, mask_words, packed
from surefoot.structured.work_limit import checkpoint

_MAX_BITS_SET_SINGLY = 64


def split_quotes(state: ParserState) -> tuple[ParserState | None, ParserState | None]:
    """The state with only its readings as a quote, and with only its others. None stands for no reading."""
    quotes = tuple([candidate for candidate in state.candidates if isinstance(candidate[1], SpanRegex)])
    if len(quotes) in (0, len(state.candidates)):
        return (state, None) if quotes else (None, state)
    others = tuple([candidate for candidate in state.candidates if candidate not in quotes])
    return state._replace(candidates=quotes), state._replace(candidates=others)


class QuoteMasks:
    """The masks for one schema and source. Each state given to it must have no reading but as a quote."""

    def __init__(self, parser: ShapeParser, table: TokenTable, vocab_size: int) -> None:
        self._parser = parser
        self._table = table
        self._vocab_size = vocab_size
        self._at_start: dict[SpanRegex, tuple[Mask, list[bytes]]] = {}

    def prepare(self, whole: SpanRegex) -> None:
        """Finds the first tokens of a quote ahead of time, as that takes a pass over the source."""
        inside = whole.derivative('"')
        assert isinstance(inside, SpanRegex)
        self._along(inside, b"")

    def tokens(self, state: ParserState, mask: Mask, may_follow: Callable[[ParserState, bytes], bool]) -> Mask:
        """The tokens of `mask` that go on with the quote, or that end it with text that `may_follow` accepts.

        It does not know that a quote may have to differ from earlier items.
        """
        allowed = None
        stems: list[bytes] = []
        for _, rest in state.candidates:
            assert isinstance(rest, SpanRegex)
            inside, more_stems = self._along(rest, state.partial_char)
            allowed = inside & mask if allowed is None else allowed | (inside & mask)
            stems += more_stems
        assert allowed is not None
        for stem in stems:
            checkpoint()
            closed = self._parser.consume_bytes(state, stem + b'"')
            if closed is not None and not closed.in_quotes:
                for token, suffix in self._table.closing[stem]:
                    if allows(mask, token) and may_follow(closed, suffix):
                        allowed[token >> 5] |= 1 << (token & 31)
        return allowed

    def _along(self, rest: SpanRegex, partial_char: bytes) -> tuple[Mask, list[bytes]]:
        """The tokens that stay inside the quote, and the stems of those that might end it."""
        is_kept = rest.is_at_start and not partial_char
        if is_kept and rest in self._at_start:
            return self._at_start[rest]
        found: TokensAlong | None = None
        for width in self._table.widths:
            found = found or self._table.along(rest.continuations(partial_char, width), width)
        assert found is not None
        result = self._mask_of(found.inside), found.stems
        if is_kept:
            self._at_start[rest] = result
        return result

    def _mask_of(self, tokens: list[int]) -> Mask:
        if len(tokens) > _MAX_BITS_SET_SINGLY:
            flags = np.zeros(self._vocab_size, np.bool_)
            flags[tokens] = True
            return packed(flags)
        mask = empty_mask(mask_words(self._vocab_size))
        words = mask.data
        for token in tokens:
            words[token >> 5] |= 1 << (token & 31)
        return mask

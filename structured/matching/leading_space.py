"""Lets a constrained reply start as a SentencePiece model starts every text: with a space that is not part of it."""

import numpy as np

from surefoot.structured.matching.grammar_matcher import GrammarMatcher, TokenMask, Verdict
from surefoot.structured.tokens.bitmask import Mask, allowed_tokens, allows, packed, set_bit, unpacked


def find_spaced_starts(grammar: GrammarMatcher) -> Mask:
    """The tokens that the grammar forbids at its start only for their leading space. The matcher must be there."""
    vocabulary = grammar.vocabulary
    token_mask = grammar.compute_mask()
    valid = token_mask.mask if token_mask.without_closing is None else token_mask.without_closing
    is_allowed = unpacked(valid, vocabulary.size)
    ids, heads, is_whole = vocabulary.spaced_tokens
    # The mask settles most of them. The others are tried one by one.
    may_fit = ~is_allowed[ids] & ((heads < 0) | is_allowed[heads])
    fits = np.zeros(vocabulary.size, np.bool_)
    fits[ids[may_fit & is_whole]] = True
    for token in ids[may_fit & ~is_whole].tolist():
        if grammar.failure is not None:
            break
        fits[token] = grammar.check_bytes(vocabulary.token_bytes[token][1:]) is not Verdict.REFUSED
    return packed(fits)


class LeadingSpaceMatcher:
    """Wraps a `GrammarMatcher`, and also allows the first token to be one of its `find_spaced_starts`.

    The space is then dropped, as the tokenizer's own decoder would drop it. A token that the grammar allows as it
    stands keeps its space.
    """

    def __init__(self, grammar: GrammarMatcher, spaced_starts: Mask | None, has_budget: bool) -> None:
        """Without `spaced_starts` they are found on first use."""
        self._grammar = grammar
        self._known_starts = spaced_starts
        self._has_budget = has_budget
        self._is_continued = False

    @property
    def is_at_start(self) -> bool:
        return self._grammar.num_tokens == 0 and not self._is_continued

    def drops_space_of(self, token: int) -> bool:
        """Whether the token would lose its leading space if it came next."""
        return self.is_at_start and allows(self._spaced_starts(), token)

    def compute_mask(self) -> TokenMask:
        if not self.is_at_start:
            return self._grammar.compute_mask()
        starts = self._spaced_starts().copy()
        token_mask = self._grammar.compute_mask()
        if not token_mask.mask.any():  # the library gave no answer, so the other tokens are unknown
            return token_mask
        for token in self._grammar.stop_ids:
            set_bit(starts, token, False)
        mask = token_mask.mask | self._within_budget(starts)
        valid = starts | (token_mask.mask if token_mask.without_closing is None else token_mask.without_closing)
        return token_mask._replace(mask=mask, without_closing=None if (mask == valid).all() else valid)

    def consume_token(self, token: int) -> bool:
        if self.drops_space_of(token):
            return self._grammar.consume_bytes(self._grammar.vocabulary.token_bytes[token][1:])
        return self._grammar.consume_token(token)

    def consume_prompt_text(self, data: bytes) -> bool:
        """Moves past the start of the reply, before any token. A space after such text is a real one."""
        self._is_continued = bool(data)
        return self._grammar.consume_prompt_text(data)

    def rollback(self, num_tokens: int) -> None:
        self._grammar.rollback(num_tokens)

    def _spaced_starts(self) -> Mask:
        if self._known_starts is None:
            self._known_starts = find_spaced_starts(self._grammar)
        return self._known_starts

    def _within_budget(self, starts: Mask) -> Mask:
        """Those after which the value can still be closed in time."""
        if not self._has_budget or self._grammar.closing_text is None:
            return starts
        kept = starts.copy()
        token_bytes = self._grammar.vocabulary.token_bytes
        for token in allowed_tokens(starts):
            set_bit(kept, token, self._grammar.check_bytes(token_bytes[token][1:]) is Verdict.ALLOWED)
        return kept

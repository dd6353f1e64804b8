"""Lets a model reason freely before its constraint starts."""

from collections import deque
from collections.abc import Sequence

from surefoot.structured.matching.budget import TokenBudget
from surefoot.structured.matching.grammar_matcher import MAX_HISTORY, GrammarMatcher, TokenMask, Verdict
from surefoot.structured.reasoning_end import ReasoningEnd
from surefoot.structured.tokens.bitmask import empty_mask, full_mask, mask_words, set_bit
from surefoot.structured.tokens.minimal_tokenizer import MinimalTokenizer


class ReasoningMatcher:
    """Wraps a `GrammarMatcher`, whose text starts at the very next byte after the end marker, even within a token.

    The marker is forced after `max_reasoning_tokens`, or when `budget` has only just room for it and the answer. The
    wrapped matcher skips each reasoning token, so the two stay in step and share the one `failure`.
    """

    def __init__(
        self,
        grammar: GrammarMatcher,
        marker: ReasoningEnd,
        minimal_tokenizer: MinimalTokenizer,
        max_reasoning_tokens: int | None,
        budget: TokenBudget | None,
    ) -> None:
        self._grammar = grammar
        self._marker = marker
        self._minimal_tokenizer = minimal_tokenizer
        self._max_reasoning_tokens = max_reasoning_tokens
        self._budget = budget
        self._token_bytes = grammar.vocabulary.token_bytes
        self._num_words = mask_words(grammar.vocabulary.size)
        # After each token: the start of the marker that the text ends with, or None once the marker has passed.
        self._partials: deque[bytes | None] = deque([b""], maxlen=MAX_HISTORY)

    @property
    def is_reasoning(self) -> bool:
        return self._partials[-1] is not None

    def answer_in(self, data: bytes) -> bytes:
        """The part of `data` that would be past the marker if `data` came next."""
        partial = self._partials[-1]
        if partial is None:
            return data
        _, answer = self._marker.scan(partial, data)
        return answer or b""

    def remaining_marker_tokens(self) -> Sequence[int]:
        """The tokens that would end the reasoning from here: the model's own, if the text so far agrees with them."""
        partial = self._partials[-1]
        if partial is None:
            return ()
        tokens = self._marker.tokens
        written = b""
        for index, token in enumerate(tokens):
            if written == partial:
                return tokens[index:]
            written += self._token_bytes[token]
        rest = self._minimal_tokenizer.encode(self._marker.text[len(partial) :])
        return rest if rest and len(rest) <= len(tokens) else tokens

    def compute_mask(self) -> TokenMask:
        partial = self._partials[-1]
        if partial is None:
            return self._grammar.compute_mask()
        self._grammar.clear_failure()
        token_mask = self._reasoning_mask(partial)
        return token_mask if self._grammar.failure is None else TokenMask(empty_mask(self._num_words))

    def consume_token(self, token: int) -> bool:
        partial = self._partials[-1]
        if partial is None:
            is_allowed = self._grammar.consume_token(token)
        else:
            partial, answer = self._marker.scan(partial, self._token_bytes[token])
            if answer is None:
                self._grammar.skip_token()
                self._partials.append(partial)
                return True
            is_allowed = self._grammar.consume_bytes(answer)
        if is_allowed:
            self._partials.append(None)
        return is_allowed

    def consume_prompt_text(self, data: bytes) -> bool:
        """Moves past the start of the reply, before any token."""
        partial, answer = self._marker.scan(b"", data)
        self._partials.append(partial if answer is None else None)
        return answer is None or self._grammar.consume_prompt_text(answer)

    def rollback(self, num_tokens: int) -> None:
        for _ in range(num_tokens):
            self._partials.pop()
        self._grammar.rollback(num_tokens)

    def _reasoning_mask(self, partial: bytes) -> TokenMask:
        """Allows every token, but for stop tokens and those that cross the marker into text that does not fit."""
        grammar = self._grammar
        if self._max_reasoning_tokens is not None and grammar.num_tokens >= self._max_reasoning_tokens:
            return self._force_marker()
        valid = full_mask(self._num_words)
        over_budget = []
        if grammar.is_constrained:
            for token in grammar.stop_ids:
                set_bit(valid, token, False)
            for token, answer in self._marker.crossing_tokens(partial).items():
                verdict = grammar.check_bytes(answer)
                if verdict is Verdict.REFUSED:
                    set_bit(valid, token, False)
                elif verdict is Verdict.OVER_BUDGET:
                    over_budget.append(token)
        if not self._has_room_to_reason():
            return self._force_marker()._replace(without_closing=valid)
        if not over_budget:
            return TokenMask(valid)
        within_budget = valid.copy()
        for token in over_budget:
            set_bit(within_budget, token, False)
        return TokenMask(within_budget, without_closing=valid)

    def _has_room_to_reason(self) -> bool:
        """Whether the budget has room for one more token of reasoning, and then the marker and the answer."""
        answer = self._grammar.closing_text
        if self._budget is None or answer is None:
            return True
        # A token that is not forced may leave the whole marker still to be written.
        return self._budget.left_after(self._grammar.num_tokens + 1 + len(self._marker.tokens)).covers(answer)

    def _force_marker(self) -> TokenMask:
        mask = empty_mask(self._num_words)
        set_bit(mask, self.remaining_marker_tokens()[0], True)
        return TokenMask(mask)

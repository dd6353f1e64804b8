"""Lets a model reason freely before its constraint starts."""

from collections import deque
from collections.abc import Iterable, Sequence

from surefoot.structured.matching.budget import TokenBudget
from surefoot.structured.matching.grammar_matcher import MAX_HISTORY, GrammarMatcher, TokenMask, Verdict
from surefoot.structured.reasoning.marker_tokens import MarkerTokens
from surefoot.structured.reasoning.reader import ReasoningReader
from surefoot.structured.tokens.bitmask import empty_mask, full_mask, mask_words, set_bit
from surefoot.structured.tokens.minimal_tokenizer import MinimalTokenizer


class ReasoningMatcher:
    """Wraps a `GrammarMatcher`, whose text is the answer alone. That may start within a token.

    The end marker is forced after `max_reasoning_tokens`, or when `budget` has only just room for it and the answer.
    The wrapped matcher skips each token before the answer, so the two stay in step and share the one `failure`.
    Unless `needs_answer`, the reply may end in its reasoning.
    """

    def __init__(
        self,
        grammar: GrammarMatcher,
        tokens: MarkerTokens,
        minimal_tokenizer: MinimalTokenizer,
        max_reasoning_tokens: int | None,
        budget: TokenBudget | None,
        needs_answer: bool,
    ) -> None:
        self._grammar = grammar
        self._tokens = tokens
        self._syntax = tokens.start.syntax
        self._minimal_tokenizer = minimal_tokenizer
        self._max_reasoning_tokens = max_reasoning_tokens
        self._budget = budget
        self._needs_answer = needs_answer
        self._token_bytes = grammar.vocabulary.token_bytes
        self._num_words = mask_words(grammar.vocabulary.size)
        self._readers = deque([tokens.start], maxlen=MAX_HISTORY)  # after each token

    @property
    def reader(self) -> ReasoningReader:
        return self._readers[-1]

    def remaining_marker_tokens(self) -> Sequence[int]:
        """The tokens that would end the reasoning from here: the model's own, if the text so far agrees with them."""
        if not self.reader.is_reasoning:
            return ()
        end = self._syntax.end
        tokens = self._tokens.end_tokens
        partial = next((text for text in self._syntax.partial_ends(self.reader.held) if end.startswith(text)), b"")
        written = b""
        for index, token in enumerate(tokens):
            if written == partial:
                return tokens[index:]
            written += self._token_bytes[token]
        rest = self._minimal_tokenizer.encode(end[len(partial) :])
        return rest if rest and len(rest) <= len(tokens) else tokens

    def compute_mask(self) -> TokenMask:
        reader = self.reader
        if reader.is_answering:
            return self._grammar.compute_mask()
        self._grammar.clear_failure()
        token_mask = self._reasoning_mask(reader) if reader.is_reasoning else self._mask_before_answer(reader)
        return token_mask if self._grammar.failure is None else TokenMask(empty_mask(self._num_words))

    def consume_token(self, token: int) -> bool:
        data = self._token_bytes[token]
        reader, _, answer = self.reader.read(data)
        if not answer:
            self._grammar.skip_token()
        elif not self._grammar.consume_bytes(answer, token if answer == data else None):
            return False
        self._readers.append(reader)
        return True

    def consume_prompt_text(self, data: bytes) -> bool:
        """Moves past the start of the reply, before any token."""
        reader, _, answer = self.reader.read_prompt(data)
        self._readers.append(reader)
        return not answer or self._grammar.consume_prompt_text(answer)

    def rollback(self, num_tokens: int) -> None:
        for _ in range(num_tokens):
            self._readers.pop()
        self._grammar.rollback(num_tokens)

    def _reasoning_mask(self, reader: ReasoningReader) -> TokenMask:
        """Allows every token, but for stop tokens and those that cross a marker into text that does not fit."""
        grammar = self._grammar
        if self._max_reasoning_tokens is not None and grammar.num_tokens >= self._max_reasoning_tokens:
            return self._force_marker()
        token_mask = TokenMask(full_mask(self._num_words))
        if grammar.is_constrained:
            for token in grammar.stop_ids:
                set_bit(token_mask.mask, token, not self._needs_answer)
            token_mask = self._judge(reader, self._tokens.completing_an_end(reader), token_mask)
        # A token that is not forced may leave the whole marker still to be written.
        if not self._has_room_for(1 + len(self._tokens.end_tokens)):
            valid = token_mask.mask if token_mask.without_closing is None else token_mask.without_closing
            return self._force_marker()._replace(without_closing=valid)
        return token_mask

    def _mask_before_answer(self, reader: ReasoningReader) -> TokenMask:
        """The grammar's mask, as if what is held began the answer, with the tokens that go along a marker."""
        grammar = self._grammar
        if not grammar.is_constrained:
            return grammar.compute_mask()
        token_mask = TokenMask(empty_mask(self._num_words))
        if not reader.held:
            token_mask = grammar.compute_mask()
        elif grammar.consume_prompt_text(reader.held):  # whose tokens have been counted
            try:
                token_mask = grammar.compute_mask()
            finally:
                grammar.rollback(1)
        return self._judge(reader, self._tokens.before_answer(reader), token_mask)

    def _judge(self, reader: ReasoningReader, tokens: Iterable[int], token_mask: TokenMask) -> TokenMask:
        """Corrects the mask for these tokens, each of which is read on its own."""
        within_budget = token_mask.mask
        valid = (within_budget if token_mask.without_closing is None else token_mask.without_closing).copy()
        verdicts: dict[bytes, Verdict] = {}
        for token in tokens:
            if token in self._grammar.stop_ids:
                continue
            following, _, answer = reader.read(self._token_bytes[token])
            if not answer:
                verdict = Verdict.ALLOWED if self._has_room_to_reach(reader, following) else Verdict.OVER_BUDGET
            elif answer in verdicts:
                verdict = verdicts[answer]
            else:
                verdict = verdicts[answer] = self._grammar.check_bytes(answer)
            set_bit(valid, token, verdict is not Verdict.REFUSED)
            set_bit(within_budget, token, verdict is Verdict.ALLOWED)
        return TokenMask(within_budget, None if (valid == within_budget).all() else valid, token_mask.may_stop)

    def _has_room_to_reach(self, reader: ReasoningReader, following: ReasoningReader) -> bool:
        """Whether the budget allows a token that is no part of the answer."""
        if self._budget is None or reader.is_reasoning or reader.held:  # room was kept when these began
            return True
        if not following.held and not following.is_reasoning:
            return self._has_room_for(1)
        longest = max(map(len, self._syntax.markers[reader.phase])) if following.held else 0
        return self._has_room_for(1 + longest + len(self._tokens.end_tokens))

    def _has_room_for(self, num_tokens: int) -> bool:
        """Whether the budget has room for so many more tokens, and then the answer."""
        answer = self._grammar.closing_text
        if self._budget is None or answer is None:
            return True
        return self._budget.left_after(self._grammar.num_tokens + num_tokens).covers(answer)

    def _force_marker(self) -> TokenMask:
        mask = empty_mask(self._num_words)
        set_bit(mask, self.remaining_marker_tokens()[0], True)
        return TokenMask(mask)

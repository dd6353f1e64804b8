"""The recognizer for a reply that may call tools."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from surefoot.structured.backends.interface import Recognizer
from surefoot.structured.matching.grammar_matcher import GrammarMatcher
from surefoot.structured.tokens.bitmask import Mask, empty_mask, mask_words, set_bit
from surefoot.structured.tools.boundary_tokens import BoundaryTokens
from surefoot.structured.tools.reader import CallPhase, CallReader, Segment
from surefoot.structured.work_limit import OutOfTime, WorkLimit, checkpoint, may_defer


class _State(NamedTuple):
    """The position after one token."""

    reader: CallReader
    matcher: GrammarMatcher | None  # of the arguments being written, or of the answer while the text may be one
    advanced: GrammarMatcher | None = None  # the previous state's matcher if the token advanced it, for rollback


class CallRecognizer:
    """A `Recognizer` that checks the fixed text of calls itself, and gives each call's arguments to a matcher of
    their own. So a tool's arguments have every guarantee that a schema has, the guard's included.

    `new_arguments_matcher` takes a tool's index. Without `answer_matcher`, a reply that calls no tool is free text.
    """

    def __init__(
        self,
        start: CallReader,
        boundary_tokens: BoundaryTokens,
        new_arguments_matcher: Callable[[int], GrammarMatcher],
        answer_matcher: GrammarMatcher | None,
    ) -> None:
        self._boundary_tokens = boundary_tokens
        self._new_arguments_matcher = new_arguments_matcher
        self._answer_is_free = answer_matcher is None
        self._vocab_size = boundary_tokens.vocabulary.size
        self._token_bytes = boundary_tokens.vocabulary.grammar_bytes
        self._states = [_State(start, answer_matcher)]
        self._fixed_text_masks: dict[CallReader, Mask] = {}

    @property
    def reader(self) -> CallReader:
        """The position after the tokens consumed so far."""
        return self._states[-1].reader

    @property
    def inner_recognizer(self) -> Recognizer | None:
        """That of the arguments being written, or of the answer while the text may be one."""
        matcher = self._states[-1].matcher
        return None if matcher is None else matcher.recognizer

    def compute_mask(self) -> Mask:
        """Starts from the mask of the current phase, and tries one by one the tokens that may leave that phase."""
        reader, matcher, _ = self._states[-1]
        if reader in self._fixed_text_masks:
            return self._fixed_text_masks[reader].copy()
        mask = empty_mask(mask_words(self._vocab_size + 1))
        token_words = mask[: mask_words(self._vocab_size)]  # a view
        is_complete = reader.has_closed_calls
        if matcher is not None:
            inner = matcher.compute_mask()
            if matcher.failure is not None:
                raise RuntimeError(matcher.failure)
            token_words[:] = inner.mask
            is_complete = inner.may_stop
        elif self._answer_is_free and not reader.is_calling:
            token_words[:] = self._boundary_tokens.free_text_mask
            is_complete = True
        if reader.phase is CallPhase.ARGUMENTS:
            past_arguments, _ = self._boundary_tokens.past_arguments(reader.json)
            token_words &= ~past_arguments
        for token in self._tokens_to_try(reader):
            checkpoint()
            is_allowed = self.consume_token(token)
            if is_allowed:
                self.rollback(1)
            set_bit(mask, token, is_allowed)
        set_bit(mask, self._vocab_size, is_complete)
        if reader.phase is CallPhase.FIXED_TEXT:
            self._fixed_text_masks[reader] = mask.copy()
        return mask

    def consume_token(self, token: int) -> bool:
        reader_before, matcher, _ = self._states[-1]
        data = self._token_bytes[token]
        if not data:
            return False
        segments: list[Segment] = []
        reader = reader_before.read(data, segments)
        if reader is None:
            return False
        if reader.is_calling:
            state = self._consume_in_call(reader, matcher, segments, token)
        else:
            state = self._consume_outside_call(reader, matcher, token)
        if state is None:
            return False
        self._states.append(state)
        return True

    def rollback(self, num_tokens: int) -> None:
        for _ in range(num_tokens):
            state = self._states.pop()
            if state.advanced is not None:
                state.advanced.rollback(1)

    def _tokens_to_try(self, reader: CallReader) -> Iterable[int]:
        """The tokens that may be allowed, but that the current phase's mask cannot decide on."""
        if reader.phase is CallPhase.ARGUMENTS:
            _, by_rest = self._boundary_tokens.past_arguments(reader.json)
            expected = reader.expected
            viable_rests = (rest for rest in by_rest if expected.any_starts_with(rest) or expected.prefix_of(rest))
            return [token for rest in viable_rests for token in by_rest[rest]]
        if reader.phase is CallPhase.TEXT and self._boundary_tokens.trigger is not None:
            return self._boundary_tokens.trigger.crossing_tokens(reader.partial)
        if reader.phase is CallPhase.ANSWER:
            return ()
        return self._boundary_tokens.along_fixed_text(reader)

    def _consume_outside_call(self, reader: CallReader, answer: GrammarMatcher | None, token: int) -> _State | None:
        # The call format may have made a special token ordinary that is still special to the answer's grammar.
        if answer is not None and answer.vocabulary.grammar_bytes[token]:
            if reader.phase is CallPhase.UNDECIDED and may_defer():
                with WorkLimit():  # the mask may have allowed the token only as the start of a call
                    fits_answer = answer.consume_token(token)
            else:
                fits_answer = answer.consume_token(token)
            if fits_answer:
                return _State(reader, answer, advanced=answer)
        if self._answer_is_free or reader.phase is CallPhase.UNDECIDED:
            return _State(reader, None)
        return None

    def _consume_in_call(
        self, reader: CallReader, matcher: GrammarMatcher | None, segments: list[Segment], token: int
    ) -> _State | None:
        """Gives each of the token's segments to its call's matcher. One token may end a call and start others."""
        advanced = None
        for index, (tool_idx, text, starts_call) in enumerate(segments):
            if tool_idx is None:
                continue
            if starts_call:
                matcher = self._new_arguments_matcher(tool_idx)
            assert matcher is not None
            is_whole_token = text == self._token_bytes[token]
            try:
                is_allowed = matcher.consume_token(token) if is_whole_token else matcher.consume_bytes(text)
            except OutOfTime:
                if advanced is not None:
                    advanced.rollback(1)
                raise
            if not is_allowed:
                if advanced is not None:
                    advanced.rollback(1)
                return None
            if index == 0 and not starts_call:
                advanced = matcher
        return _State(reader, matcher if reader.phase is CallPhase.ARGUMENTS else None, advanced)

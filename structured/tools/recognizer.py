"""The recognizer for a reply that may call tools."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple

from surefoot.structured.backends.interface import Recognizer
from surefoot.structured.matching.grammar_matcher import GrammarMatcher, Verdict
from surefoot.structured.matching.roles import Role
from surefoot.structured.tokens.bitmask import Mask, empty_mask, mask_words, set_bit
from surefoot.structured.tools.argument_masks import ArgumentMasks
from surefoot.structured.tools.boundary_tokens import BoundaryTokens, Candidate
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
        argument_masks: ArgumentMasks | None,
        new_arguments_matcher: Callable[[int], GrammarMatcher],
        answer_matcher: GrammarMatcher | None,
    ) -> None:
        self._boundary_tokens = boundary_tokens
        self._argument_masks = argument_masks
        self._new_arguments_matcher = new_arguments_matcher
        self._answer_is_free = answer_matcher is None
        self.may_be_empty = answer_matcher is None and not start.is_calling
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
        is_complete, candidates = self._fill_for_phase(reader, matcher, mask[: mask_words(self._vocab_size)])
        for candidate in candidates:
            self._try(candidate, mask)
        set_bit(mask, self._vocab_size, is_complete)
        if reader.phase is CallPhase.FIXED_TEXT:
            self._fixed_text_masks[reader] = mask.copy()
        return mask

    def consume_token(self, token: int) -> bool:
        data = self._token_bytes[token]
        if data:
            return self._consume(data, token)
        is_other_wish = self.reader.may_leave_calls and token in self._boundary_tokens.vocabulary.special_ids
        if is_other_wish:
            self._states.append(_State(self.reader._replace(phase=CallPhase.ENDED), None))
        return is_other_wish

    def rollback(self, num_tokens: int) -> None:
        for _ in range(num_tokens):
            state = self._states.pop()
            if state.advanced is not None:
                state.advanced.rollback(1)

    def _try(self, candidate: Candidate, mask: Mask) -> None:
        """Sets the bits of the candidate's tokens. If a text is forbidden, so is each that starts with it."""
        index = self._boundary_tokens.index
        tokens = index.with_text(candidate.text)
        if not tokens and not candidate.with_longer:
            return
        checkpoint()
        is_allowed = self._consume(candidate.text, tokens[0] if tokens else None)
        if is_allowed:
            self.rollback(1)
        for token in index.starting_with(candidate.text) if candidate.with_longer and not is_allowed else tokens:
            set_bit(mask, token, is_allowed)
        if candidate.with_longer and is_allowed:
            for text in index.extensions(candidate.text):
                self._try(Candidate(text, with_longer=True), mask)

    def _consume(self, data: bytes, token: int | None) -> bool:
        """Moves past `data` as one token, unless it is forbidden. `token` is the token for it, if there is one."""
        reader_before, matcher, _ = self._states[-1]
        segments: list[Segment] = []
        reader = reader_before.read(data, segments)
        if reader is None:
            return False
        if reader.is_calling:
            state = self._consume_in_call(reader, matcher, segments, token)
        else:
            state = self._consume_outside_call(reader, matcher, data, token)
        if state is None:
            return False
        self._states.append(state)
        return True

    def _fill_for_phase(
        self, reader: CallReader, matcher: GrammarMatcher | None, mask: Mask
    ) -> tuple[bool, Iterable[Candidate]]:
        """Fills in the current phase's mask. Returns whether the reply may end, and the tokens that it cannot judge."""
        tokens = self._boundary_tokens
        if reader.phase is CallPhase.ARGUMENTS:
            assert matcher is not None
            return False, tokens.whole_texts(self._fill_for_arguments(reader, matcher, mask))
        if reader.phase is CallPhase.ENDED:
            return True, ()
        is_complete = reader.has_closed_calls
        if matcher is not None:
            is_complete = _fill_from(matcher, mask)
        elif reader.may_leave_calls:
            mask[:] = tokens.any_token_mask
        elif self._answer_is_free and not reader.is_calling:
            mask[:] = tokens.free_text_mask
            is_complete = True
        if reader.phase is CallPhase.ANSWER:
            return is_complete, ()
        if reader.phase is CallPhase.TEXT and not reader.syntax.tool_names:  # each needs a quote that is not there
            return is_complete, chain(tokens.past_trigger(reader.held), tokens.ending_trigger(reader.syntax.trigger))
        if reader.phase is CallPhase.TEXT:
            return is_complete, tokens.past_trigger(reader.held)
        if reader.fixed.node.has_id:
            mask |= tokens.within_id(reader.fixed)
        if reader.phase is CallPhase.TRIGGERED:
            mask |= tokens.mention_masks[reader.fixed.gap]
            return is_complete, chain(tokens.along_fixed_text(reader.fixed), tokens.past_trigger(b""))
        return is_complete, tokens.along_fixed_text(reader.fixed)

    def _fill_for_arguments(self, reader: CallReader, matcher: GrammarMatcher, mask: Mask) -> list[int]:
        """Returns the tokens that may run on into the fixed text, and in a JSON string the format's special tokens."""
        tokens_to_try: list[int] = []
        if reader.arguments is not None and self._argument_masks is not None:
            mask[:], by_rest = self._argument_masks.compute(reader.arguments, matcher)
        else:
            _fill_from(matcher, mask)
            past_arguments, by_rest = self._boundary_tokens.past_arguments(reader.json)
            mask &= ~past_arguments
            if reader.json.role is Role.STRING:
                tokens_to_try += self._boundary_tokens.markup_tokens
        after_arguments = CallReader(reader.syntax, CallPhase.FIXED_TEXT, reader.fixed)
        for rest, tokens in by_rest.items():
            if after_arguments.read(rest, []) is not None:
                tokens_to_try += tokens
        return tokens_to_try

    def _consume_outside_call(
        self, reader: CallReader, answer: GrammarMatcher | None, data: bytes, token: int | None
    ) -> _State | None:
        # The call format may have made a special token ordinary that is still special to the answer's grammar.
        if answer is not None and (token is None or answer.vocabulary.grammar_bytes[token]):
            if reader.phase is CallPhase.UNDECIDED and may_defer():
                with WorkLimit():  # the mask may have allowed the token only as the start of a call
                    fits_answer = answer.consume_bytes(data, token)
            else:
                fits_answer = answer.consume_bytes(data, token)
            if fits_answer:
                return _State(reader, answer, advanced=answer)
        if self._answer_is_free or reader.phase is CallPhase.UNDECIDED:
            return _State(reader, None)
        return None

    def _consume_in_call(
        self, reader: CallReader, matcher: GrammarMatcher | None, segments: list[Segment], token: int | None
    ) -> _State | None:
        """Gives each of the token's segments to its call's matcher. One token may end a call and start others."""
        advanced = None
        try:
            for index, (tool_idx, text, starts_call) in enumerate(segments):
                if tool_idx is None:
                    continue
                if starts_call:
                    matcher = self._new_arguments_matcher(tool_idx)
                assert matcher is not None
                is_whole_token = token is not None and text != b"" and text == matcher.vocabulary.grammar_bytes[token]
                if not matcher.consume_bytes(text, token if is_whole_token else None):
                    break
                if index == 0 and not starts_call:
                    advanced = matcher
            else:
                if _can_go_on(reader, matcher):
                    return _State(reader, matcher if reader.phase is CallPhase.ARGUMENTS else None, advanced)
        except OutOfTime:
            if advanced is not None:
                advanced.rollback(1)
            raise
        if advanced is not None:
            advanced.rollback(1)
        return None


def _fill_from(matcher: GrammarMatcher, mask: Mask) -> bool:
    """Copies the matcher's mask, and returns whether its text is complete."""
    inner = matcher.compute_mask()
    if matcher.failure is not None:
        raise RuntimeError(matcher.failure)
    mask[:] = inner.mask
    return inner.may_stop


def _can_go_on(reader: CallReader, matcher: GrammarMatcher | None) -> bool:
    """Whether any text that the arguments' reader holds back can still stand for JSON that fits."""
    if reader.arguments is None or matcher is None or not reader.arguments.held:
        return True
    return any(matcher.check_bytes(json) is not Verdict.REFUSED for json in reader.arguments.readings())

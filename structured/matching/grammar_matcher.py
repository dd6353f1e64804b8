"""Follows one text through one grammar: a backend's recognizer, with the guard behind it."""

from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from surefoot.errors import one_line
from surefoot.structured.backends.interface import Recognizer
from surefoot.structured.guard.guard import Guard, GuardState, RemainingBudget
from surefoot.structured.matching.budget import TokenBudget
from surefoot.structured.matching.loops import Loop, LoopDetector, LoopState
from surefoot.structured.tokens.bitmask import Mask, allows, empty_mask, full_mask, mask_words, set_bit
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.work_limit import OutOfTime, WorkLimit, checkpoint

MAX_HISTORY = 256
"""The states that a matcher keeps, so a rollback must be of fewer tokens than this."""


class TokenMask(NamedTuple):
    """The tokens that may come next."""

    mask: Mask
    without_closing: Mask | None = None  # what the mask would be with no token budget, if that differs
    may_stop: bool = False  # whether the text is complete


class Verdict(Enum):
    """Whether some text may come next."""

    REFUSED = auto()
    OVER_BUDGET = auto()  # the grammar allows it, but the value could then not be closed within the token budget
    ALLOWED = auto()


class _State(NamedTuple):
    num_tokens: int  # generated so far
    num_recognizer_tokens: int  # differs, as text that is not one whole token reaches the recognizer re-encoded
    progress: GuardState | None  # the guard's state, if there is a guard
    repetition: LoopState = LoopState()
    cut_budget: TokenBudget | None = None  # takes the place of the budget once a loop is found, to close the value


class GrammarMatcher:
    """Consumes tokens, computes masks and rolls back. With no recognizer it allows every token.

    A stop token is allowed exactly where the text is complete.

    One grammar's trouble must not end the step that it shares with others. So if the library gives up on a token or a
    mask, the token is refused or the mask is empty, and `failure` says why.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        recognizer: Recognizer | None,
        guard: Guard | None,
        stop_ids: Sequence[int] = (),
        budget: TokenBudget | None = None,
        loop_detector: LoopDetector | None = None,
    ) -> None:
        self.vocabulary = vocabulary
        self.stop_ids = stop_ids
        self.is_constrained = recognizer is not None
        self.recognizer = recognizer
        self._guard = guard
        self._budget = budget
        self._loop_detector = loop_detector
        self._num_words = mask_words(vocabulary.size)
        self._states = deque([_State(0, 0, guard.start if guard else None)], maxlen=MAX_HISTORY)
        # By `num_tokens`. A failure found inside a draft must outlast the rollback: it is reported only if the
        # sequence then reaches that position.
        self._failures: dict[int, str] = {}

    @property
    def num_tokens(self) -> int:
        """The tokens generated so far, skipped ones included."""
        return self._states[-1].num_tokens

    @property
    def closing_text(self) -> bytes | None:
        """A text that is known to complete the value from here. None if there is no guard, or it finds none."""
        progress = self._states[-1].progress
        return None if progress is None else progress.find_completion()

    @property
    def failure(self) -> str | None:
        """Why the grammar library gave up at this position, if it did."""
        return self._failures.get(self._states[-1].num_tokens)

    @property
    def loop(self) -> Loop | None:
        """The endless repetition that the text has fallen into, if loops are looked for."""
        return self._states[-1].repetition.loop

    def clear_failure(self) -> None:
        """Forgets a failure at this position, which may have been reached by other tokens."""
        self._failures.pop(self._states[-1].num_tokens, None)

    def compute_mask(self) -> TokenMask:
        state = self._states[-1]
        self._failures.pop(state.num_tokens, None)
        try:
            return self._mask_at(state)
        except Exception as error:
            self._failures[state.num_tokens] = one_line(error)
            return TokenMask(empty_mask(self._num_words))

    def consume_token(self, token: int) -> bool:
        """Moves past a token that the mask allowed, other than a stop token. Returns False if it is refused."""
        return self.consume_bytes(self.vocabulary.token_bytes[token], token)

    def consume_bytes(self, data: bytes, token: int | None = None) -> bool:
        """Moves past `data` as if it were one token, unless it is refused. `token` is the token for it, if known."""
        state = self._states[-1]
        try:
            next_state = self._advance(state, data, token, self._guard_budget(state))
        except Exception as error:
            self._failures[state.num_tokens] = one_line(error)
            return False
        if next_state is None:
            return False
        self._states.append(self._with_loops_read(next_state, data))
        return True

    def consume_prompt_text(self, data: bytes) -> bool:
        """Moves past text that is in the prompt, and so uses no budget. A library's error is raised here."""
        state = self._states[-1]
        next_state = self._advance(state, data, None, None)
        if next_state is None:
            return False
        if self._loop_detector is not None:  # the prompt's text is not the model's loop
            next_state = next_state._replace(repetition=LoopState(position=state.repetition.position.after(data)))
        self._states.append(next_state._replace(num_tokens=state.num_tokens))
        return True

    def skip_token(self) -> None:
        """Counts a token that is not part of the grammar's text. It uses up budget, and can be rolled back."""
        state = self._states[-1]
        self._states.append(state._replace(num_tokens=state.num_tokens + 1))

    def check_bytes(self, data: bytes) -> Verdict:
        """Whether `data` may come next, as one token. The matcher does not move."""
        state = self._states[-1]
        budget = self._guard_budget(state)
        checkpoint()
        try:
            next_state = self._advance(state, data, None, budget)
            if next_state is None:
                return Verdict.REFUSED
            self._rollback_recognizer(next_state, state)
        except Exception as error:
            self._failures[state.num_tokens] = one_line(error)
            return Verdict.REFUSED
        progress = next_state.progress
        if budget is not None and progress is not None and not budget.covers(progress.find_completion()):
            return Verdict.OVER_BUDGET
        return Verdict.ALLOWED

    def rollback(self, num_tokens: int) -> None:
        last_state = self._states[-1]
        for _ in range(num_tokens):
            self._states.pop()
        self._rollback_recognizer(last_state, self._states[-1])

    def _rollback_recognizer(self, from_state: _State, to_state: _State) -> None:
        num_tokens = from_state.num_recognizer_tokens - to_state.num_recognizer_tokens
        if self.recognizer is not None and num_tokens > 0:
            self.recognizer.rollback(num_tokens)

    def _guard_budget(self, state: _State) -> RemainingBudget | None:
        budget = state.cut_budget or self._budget
        return None if budget is None else budget.left_after(state.num_tokens + 1)

    def _with_loops_read(self, state: _State, data: bytes) -> _State:
        """The state once the detector has read its last token. A loop cuts a budget to what closing the value takes."""
        if self._loop_detector is None or state.repetition.loop is not None:
            return state
        state = state._replace(repetition=self._loop_detector.advance(state.repetition, data))
        if state.repetition.loop is None or self._budget is None or state.progress is None:
            return state
        with WorkLimit():  # it runs once, and the recognizer has already moved
            completion = state.progress.find_completion()
            tokens = None if completion is None else self._budget.minimal_tokenizer.encode(completion)
        if tokens is None:
            return state
        max_tokens = min(self._budget.max_tokens, state.num_tokens + len(tokens))
        return state._replace(cut_budget=self._budget._replace(max_tokens=max_tokens))

    def _advance(self, state: _State, data: bytes, token: int | None, budget: RemainingBudget | None) -> _State | None:
        """The state after `data`, with the recognizer moved there. None, with nothing moved, if `data` is refused."""
        num_tokens, num_recognizer_tokens, progress, repetition, cut_budget = state
        if self._guard is not None and progress is not None:
            progress = self._guard.advance(progress, data, budget)
            if progress is None:
                return None
        if self.recognizer is not None:
            tokens = self.vocabulary.minimal_tokenizer().encode(data) if token is None else [token]
            if tokens is None or not _consume_all(self.recognizer, tokens):
                return None
            num_recognizer_tokens += len(tokens)
        return _State(num_tokens + 1, num_recognizer_tokens, progress, repetition, cut_budget)

    def _mask_at(self, state: _State) -> TokenMask:
        if self.recognizer is None:
            return TokenMask(full_mask(self._num_words), may_stop=True)
        # The libraries stop on an id of their own, just past the vocabulary. If they were given the real stop tokens,
        # they would also allow those in the middle of the text, wherever their bytes fit.
        library_mask = self.recognizer.compute_mask()
        is_complete = allows(library_mask, self.vocabulary.size)
        valid = within_budget = library_mask[: self._num_words]
        if self._guard is not None and state.progress is not None:
            is_complete = is_complete and not state.progress.completion
            valid, within_budget = self._guard.filter_mask(state.progress, valid, self._guard_budget(state))
        for token in self.stop_ids:
            set_bit(valid, token, is_complete)
            if within_budget is not valid:
                set_bit(within_budget, token, is_complete)
        return TokenMask(within_budget, None if within_budget is valid else valid, is_complete)


def _consume_all(recognizer: Recognizer, tokens: list[int]) -> bool:
    """Moves the recognizer past all of the tokens, or none."""
    for num_consumed, token in enumerate(tokens):
        try:
            if num_consumed:
                checkpoint()
            is_allowed = recognizer.consume_token(token)
        except OutOfTime:
            recognizer.rollback(num_consumed)
            raise
        if not is_allowed:
            recognizer.rollback(num_consumed)
            return False
    return True

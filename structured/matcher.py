"""One reply's place in its constraint: its thinking first, if any, and then the grammar with the guard behind it."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from surefoot.errors import GrammarError, PromptError, one_line
from surefoot.structured.backends.interface import Recognizer
from surefoot.structured.guard.guard import Budget, Guard, Progress
from surefoot.structured.json_schema.outline import Outline
from surefoot.structured.matching.roles import JsonScanner, Role
from surefoot.structured.reasoning_end import ReasoningEnd
from surefoot.structured.tokens.bitmask import Mask, allows, mask_words, set_bit
from surefoot.structured.tokens.minimal_tokenizer import MinimalTokenizer
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.tools.reader import CallReader

_LONGEST_REWIND = 256


@dataclass(frozen=True)
class MatcherOptions:
    """What one request asks for beside its grammar."""

    stop_ids: Sequence[int]
    minimal_tokenizer: MinimalTokenizer  # with only the tokens that the request can generate
    close_within: int | None = None  # tokens
    exempts_structure: bool = False
    marker: ReasoningEnd | None = None
    thinking_budget: int | None = None


class TokenMask(NamedTuple):
    """What the constraint says of the next token."""

    mask: Mask
    unsteered: Mask | None = None  # what the mask would be with no budget to keep, if that differs
    role: Role = Role.FREE_TEXT
    may_stop: bool = False


class Calls(NamedTuple):
    """For a reply that may call tools."""

    start: CallReader
    outlines: Sequence[Outline | None]  # of each tool's arguments


class _State(NamedTuple):
    written: int  # tokens
    fed: int  # tokens that the recognizer has had
    thinking: bytes | None  # the part of the marker that the text ends with; None once it has passed
    progress: Progress | None
    scanner: JsonScanner | CallReader | None


class Matcher:
    """All that it says depends only on the tokens so far, so it holds inside a draft as it does outside.

    A stop token is allowed exactly where the text is complete.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        recognizer: Recognizer | None,
        guard: Guard | None,
        options: MatcherOptions,
        outline: Outline | None = None,
        calls: Calls | None = None,
    ) -> None:
        self.vocabulary, self.options, self.outline, self.calls = vocabulary, options, outline, calls
        self.opening = b""  # the start of the reply, if the prompt ends with it
        self._failures: dict[int, str] = {}  # by position
        self.masks, self.mask_seconds, self.all_mask_seconds = 0, 0.0, 0.0  # the middle one is the last mask's
        self._recognizer, self._guard = recognizer, guard
        self._words = mask_words(vocabulary.size)
        scanner = calls.start if calls else JsonScanner() if options.exempts_structure else None
        first = _State(0, 0, b"" if options.marker else None, guard.start if guard else None, scanner)
        self._states = deque([first], maxlen=_LONGEST_REWIND)

    def begin(self, text: str) -> str:
        """Takes in the start of the reply, which the prompt ends with, and returns the part that is past the thinking.
        Raises unless the reply can be finished from there."""
        self.opening = text.encode()
        state, answer = self._states[-1], self._answer_in(self.opening)
        if (moved := self._past(state, self.opening, None, None)) is None:
            raise PromptError("the message to continue is not the start of anything that fits the constraint; mend it")
        self._states.append(moved)
        if moved.progress is not None and (limit := self.options.close_within) is not None:
            tokens = self.options.minimal_tokenizer.encode(moved.progress.plan)
            if tokens is None:
                raise GrammarError("the tokens allowed cannot spell the schema's shortest reply; allow more of them")
            if (needed := len(tokens) + len(self._rest_of_marker(moved.thinking))) > limit:
                raise GrammarError(
                    f"the shortest reply that fits the schema takes {needed} tokens, and there is room for {limit}; "
                    "raise max_tokens or shorten the prompt"
                )
        return (answer or b"").decode()

    @property
    def is_thinking(self) -> bool:
        return self._states[-1].thinking is not None

    @property
    def may_be_calling(self) -> bool:
        state = self._states[-1]
        return isinstance(state.scanner, CallReader) and state.scanner.may_be_calling

    def answer_part(self, token: int) -> bytes | None:
        """The part of the next token that is past the thinking, or None if the thinking goes on."""
        return self._answer_in(self.vocabulary.token_bytes[token])

    def _answer_in(self, data: bytes) -> bytes | None:
        thinking, marker = self._states[-1].thinking, self.options.marker
        return data if thinking is None or marker is None else marker.scan(thinking, data)[1]

    @property
    def role(self) -> Role:
        state = self._states[-1]
        if state.scanner is None or state.thinking is not None or not self.options.exempts_structure:
            return Role.FREE_TEXT
        return state.scanner.role

    def is_penalty_exempt(self, token: int) -> bool:
        """Whether penalties leave the next token uncounted."""
        return self.role is not Role.FREE_TEXT and not allows(self.vocabulary.role_masks[self.role], token)

    @property
    def failure(self) -> str | None:
        """Why the grammar library gave up at this position, if it did."""
        return self._failures.get(self._states[-1].written)

    def compute_mask(self) -> TokenMask:
        state = self._states[-1]
        self._failures.pop(state.written, None)
        try:
            return self._answering(state) if state.thinking is None else self._thinking(state)
        except Exception as error:  # one grammar's trouble must not end the step that it shares with others
            self._failures[state.written] = one_line(error)
            return TokenMask(np.zeros(self._words, np.uint32))

    def consume_token(self, token: int) -> bool:
        """Moves past a token that the mask allowed, other than a stop token."""
        return self.consume_bytes(self.vocabulary.token_bytes[token], token)

    def consume_bytes(self, data: bytes, token: int | None = None) -> bool:
        """Moves past `data`, if it is allowed, as if that were one token."""
        state = self._states[-1]
        try:
            moved = self._past(state, data, token, self._budget(state))
        except Exception as error:
            moved, self._failures[state.written] = None, one_line(error)
        if moved is not None:
            self._states.append(moved._replace(written=state.written + 1))
        return moved is not None

    def rollback(self, count: int) -> None:
        fed = self._states[-1].fed
        for _ in range(count):
            self._states.pop()
        if self._recognizer is not None and fed > self._states[-1].fed:
            self._recognizer.rollback(fed - self._states[-1].fed)

    def _budget(self, state: _State) -> Budget | None:
        limit = self.options.close_within
        return None if limit is None else Budget(self.options.minimal_tokenizer, limit - state.written - 1)

    def _past(self, state: _State, data: bytes, token: int | None, budget: Budget | None) -> _State | None:
        """Feeds the recognizer too, unless the result is None. `token` is the one that spells `data`, if any."""
        written, fed, thinking, progress, scanner = state
        if thinking is not None and self.options.marker is not None:
            thinking, rest = self.options.marker.scan(thinking, data)
            if rest is None:
                return state._replace(thinking=thinking)
            data, token = rest, None
        if self._guard and progress and (progress := self._guard.advance(progress, data, budget)) is None:
            return None
        if self._recognizer is not None:
            tokens = self.vocabulary.minimal_tokenizer().encode(data) if token is None else [token]
            if tokens is None:
                return None
            for taken, each in enumerate(tokens):
                if not self._recognizer.consume_token(each):
                    self._recognizer.rollback(taken)
                    return None
            fed += len(tokens)
        return _State(written, fed, None, progress, scanner and scanner.after(data))

    def _everything(self) -> Mask:
        return np.full(self._words, 0xFFFFFFFF, np.uint32)

    def _answering(self, state: _State) -> TokenMask:
        if self._recognizer is None:
            return TokenMask(self._everything(), may_stop=True)
        # The libraries stop on an id of their own, just past the vocabulary. Given the real ones, they would also
        # allow them in mid-text wherever their spelling fits.
        words = self._recognizer.compute_mask()
        is_complete = allows(words, self.vocabulary.size)
        valid = affordable = words[: self._words]
        if self._guard and state.progress:
            is_complete &= not state.progress.plan
            valid, affordable = self._guard.refine(state.progress, valid, self._budget(state))
        for token in self.options.stop_ids:
            set_bit(valid, token, is_complete)
            if affordable is not valid:
                set_bit(affordable, token, is_complete)
        return TokenMask(affordable, None if affordable is valid else valid, self.role, is_complete)

    def _thinking(self, state: _State) -> TokenMask:
        assert self.options.marker is not None
        assert state.thinking is not None
        limit, budget = self.options.thinking_budget, self._budget(state)
        forced = np.zeros(self._words, np.uint32)
        set_bit(forced, self._rest_of_marker(state.thinking)[0], True)
        if limit is not None and state.written >= limit:
            return TokenMask(forced)
        valid, costly = self._everything(), []
        if self._recognizer is not None:
            for token in self.options.stop_ids:
                set_bit(valid, token, False)
            for token in self.options.marker.crossing_tokens(state.thinking):
                if (moved := self._past(state, self.vocabulary.token_bytes[token], token, budget)) is None:
                    set_bit(valid, token, False)
                    continue
                self._recognizer.rollback(moved.fed - state.fed)
                if budget and moved.progress and not budget.covers(moved.progress.plan):
                    costly.append(token)
        if budget and state.progress:
            # Any token but the forced one may leave the whole marker still to be written.
            if not budget._replace(tokens=budget.tokens - len(self.options.marker.tokens)).covers(state.progress.plan):
                return TokenMask(forced, valid)
            if costly:
                affordable = valid.copy()
                for token in costly:
                    set_bit(affordable, token, False)
                return TokenMask(affordable, valid)
        return TokenMask(valid)

    def _rest_of_marker(self, matched: bytes | None) -> Sequence[int]:
        """The model's own tokens for it, from the last point at which the text so far agrees with them."""
        if matched is None or self.options.marker is None:
            return ()
        tokens, spellings = self.options.marker.tokens, self.vocabulary.token_bytes
        done = (at for at in range(len(tokens)) if matched == b"".join(spellings[token] for token in tokens[:at]))
        if (at := next(done, None)) is not None:
            return tokens[at:]
        rest = self.options.minimal_tokenizer.encode(self.options.marker.spelling[len(matched) :])
        return rest if rest and len(rest) <= len(tokens) else tokens

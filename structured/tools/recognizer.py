"""One reply's place among its calls. Each call's arguments get a matcher of their own, guard and all."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from surefoot.structured.matcher import Matcher
from surefoot.structured.tokens.bitmask import Mask, mask_words, set_bit
from surefoot.structured.tools.reader import CallPhase, CallReader, Part
from surefoot.structured.tools.tokens import CallTokens


class _Step(NamedTuple):
    reader: CallReader
    matcher: Matcher | None  # of the arguments being written, or of the answer while the text may be one
    moved: Matcher | None = None  # the matcher from an earlier step that this one moved on


class CallRecognizer:
    def __init__(
        self, start: CallReader, tokens: CallTokens, arguments: Callable[[int], Matcher], answer: Matcher | None
    ) -> None:
        """`arguments` makes a matcher for a tool. Without `answer`, a reply that calls nothing is free."""
        self._tokens, self._arguments, self._is_free = tokens, arguments, answer is None
        self._size, self._spellings = tokens.vocabulary.size, tokens.vocabulary.grammar_bytes
        self._steps = [_Step(start, answer)]
        self._head_masks: dict[CallReader, Mask] = {}

    def compute_mask(self) -> Mask:
        reader, matcher, _ = self._steps[-1]
        if reader in self._head_masks:
            return self._head_masks[reader].copy()
        mask, is_complete = np.zeros(mask_words(self._size + 1), np.uint32), reader.has_closed_its_calls
        words = mask[: mask_words(self._size)]
        if matcher is not None:
            position = matcher.compute_mask()
            if matcher.failure is not None:
                raise RuntimeError(matcher.failure)
            words[:], is_complete = position.mask, position.may_stop
        elif self._is_free and not reader.is_calling:
            words[:], is_complete = self._tokens.text, True
        for token in self._crossing(reader, words):
            if is_allowed := self.consume_token(token):
                self.rollback(1)
            set_bit(mask, token, is_allowed)
        set_bit(mask, self._size, is_complete)
        if reader.phase is CallPhase.HEAD:
            self._head_masks[reader] = mask.copy()
        return mask

    def _crossing(self, reader: CallReader, words: Mask) -> Iterable[int]:
        """The tokens that must be tried one by one. Those that have no chance are taken out of `words`."""
        if reader.phase is CallPhase.ARGUMENTS:
            crossing, by_rest = self._tokens.past_arguments(reader.json)
            words &= ~crossing
            heads = reader.heads
            return [t for rest in by_rest if heads.may_start(rest) or heads.start_of(rest) for t in by_rest[rest]]
        if reader.phase is CallPhase.TEXT and self._tokens.trigger is not None:
            return self._tokens.trigger.overhangs(reader.held)
        return () if reader.phase is CallPhase.ANSWER else self._tokens.along_heads(reader)

    def consume_token(self, token: int) -> bool:
        before, matcher, _ = self._steps[-1]
        parts: list[Part] = []
        if not self._spellings[token] or (reader := before.read(self._spellings[token], parts)) is None:
            return False
        if reader.is_calling:
            step = self._calling(reader, matcher, parts, token)
        elif matcher is not None and matcher.vocabulary.grammar_bytes[token] and matcher.consume_token(token):
            step = _Step(reader, matcher, matcher)
        else:
            step = _Step(reader, None) if self._is_free or reader.phase is CallPhase.UNDECIDED else None
        if step is not None:
            self._steps.append(step)
        return step is not None

    def _calling(self, reader: CallReader, matcher: Matcher | None, parts: list[Part], token: int) -> _Step | None:
        moved = None
        for at, (tool, text, is_new_call) in enumerate(parts):
            if tool is None:
                continue
            matcher = self._arguments(tool) if is_new_call else matcher
            assert matcher is not None
            if not (matcher.consume_token(token) if text == self._spellings[token] else matcher.consume_bytes(text)):
                if moved is not None:
                    moved.rollback(1)
                return None
            moved = matcher if at == 0 and not is_new_call else moved
        return _Step(reader, matcher if reader.phase is CallPhase.ARGUMENTS else None, moved)

    def rollback(self, count: int) -> None:
        for _ in range(count):
            if (moved := self._steps.pop().moved) is not None:
                moved.rollback(1)

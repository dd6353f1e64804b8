"""Runs the guard inside the values of a structural tag."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from surefoot.structured.backends.interface import Recognizer
from surefoot.structured.guard.guard import Guard, GuardState
from surefoot.structured.matching.roles import JsonScanner, Role
from surefoot.structured.tags.layout import NUMBER_BYTES, VALUE_START_BYTES, TagLayout
from surefoot.structured.tokens.bitmask import Mask, allowed_tokens, allows, mask_words, packed, set_bit
from surefoot.structured.tokens.vocabulary import Vocabulary

_KEYWORD_LENGTHS = {ord("t"): 4, ord("f"): 5, ord("n"): 4}
# The grammar is exact for a value that starts in another way.
_STARTS_GUARDED_VALUE = re.compile(rb"[\[{0-9-]")
_PASSES_CONTAINER_END = re.compile(rb"[\]}].", re.DOTALL)
_CONTINUES_NUMBER = re.compile(rb"^[-+.0-9eE]")


class _Value(NamedTuple):
    """A position inside a JSON value."""

    schema_idx: int
    first_byte: int
    progress: GuardState | None  # None if the value needs no guard
    scanner: JsonScanner = JsonScanner()
    length: int = 0

    @property
    def is_bare(self) -> bool:
        """Whether it is a number, true, false or null."""
        return self.first_byte not in b'{["'

    @property
    def is_valid_so_far(self) -> bool:
        """Whether the guard would let the value end here."""
        return self.progress is None or not self.progress.completion

    def scan(self, data: bytes) -> tuple[JsonScanner, int, bool]:
        """Reads to the end of the value or of `data`. Returns the scanner, the bytes read, and whether it ended."""
        if self.first_byte in _KEYWORD_LENGTHS:
            num_missing = _KEYWORD_LENGTHS[self.first_byte] - self.length
            return self.scanner, min(num_missing, len(data)), num_missing <= len(data)
        if self.is_bare:
            rest = data.lstrip(NUMBER_BYTES)
            return self.scanner, len(data) - len(rest), bool(rest)
        scanner = self.scanner
        for index in range(len(data)):
            scanner = scanner.after(data[index : index + 1])
            if not scanner.brackets and scanner.state not in (Role.STRING, Role.ESCAPE):
                return scanner, index + 1, True
        return scanner, len(data), False


class _Position(NamedTuple):
    state: int  # of the layout; inside a value, the state after it
    value: _Value | None = None


class TagGuard:
    """The guards of one structural tag. It keeps no sequence's state, so all sequences share its caches."""

    def __init__(self, layout: TagLayout, vocabulary: Vocabulary) -> None:
        self.token_bytes = vocabulary.grammar_bytes
        self._states = layout.states
        self._guards = [None if shapes is None else Guard(shapes, vocabulary) for shapes in layout.shapes]
        self._may_enter_value = self._tokens_with(_STARTS_GUARDED_VALUE)
        self._may_leave_container = self._tokens_with(_PASSES_CONTAINER_END)
        self._continues_number = self._tokens_with(_CONTINUES_NUMBER)
        self._verdicts: defaultdict[int, dict[int, bool]] = defaultdict(dict)  # by state and token

    def _tokens_with(self, pattern: re.Pattern[bytes]) -> Mask:
        return packed(np.array([pattern.search(raw) is not None for raw in self.token_bytes]))

    def advance(self, position: _Position, data: bytes) -> _Position | None:
        """The position after `data`, or None if a guard refuses it."""
        state, value = position
        while data:
            if value is not None:
                scanner, length, is_last = value.scan(data)
                progress = value.progress
                guard = self._guards[value.schema_idx]
                if guard is not None and progress is not None and length:
                    progress = guard.advance(progress, data[:length], None)
                    if progress is None:
                        return None
                value = value._replace(progress=progress, scanner=scanner, length=value.length + length)
                if is_last:
                    if not value.is_valid_so_far:
                        return None
                    value = None
                data = data[length:]
                continue
            steps, schema_idx, after_value = self._states[state]
            if schema_idx is not None and data[0] in VALUE_START_BYTES:
                guard = self._guards[schema_idx] if _STARTS_GUARDED_VALUE.match(data) else None
                value = _Value(schema_idx, data[0], None if guard is None else guard.start)
                state = after_value
            elif data[0] in steps:
                state = steps[data[0]]
                data = data[1:]
            else:
                return None
        return _Position(state, value)

    def filter_mask(self, position: _Position, mask: Mask) -> Mask:
        """The tokens of the grammar's mask that the guards allow."""
        value = position.value
        if value is None:
            return self._filter_outside_value(position, mask)
        # A token that may go on past the value's end is tried by itself. The rest are decided all at once.
        guard = self._guards[value.schema_idx]
        if guard is None or value.progress is None:
            to_try = mask & self._may_enter_value
            if value.first_byte in b"{[":
                to_try &= self._may_leave_container
            filtered = mask & ~to_try
        elif value.is_bare:
            to_try = mask & (self._continues_number | self._may_enter_value)
            filtered = mask & ~to_try if value.is_valid_so_far else np.zeros_like(mask)
        else:
            to_try = mask & self._may_leave_container
            valid, _ = guard.filter_mask(value.progress, mask & ~to_try, None)
            filtered = valid.copy()
        for token in allowed_tokens(to_try):
            set_bit(filtered, token, self.advance(position, self.token_bytes[token]) is not None)
        return filtered

    def _filter_outside_value(self, position: _Position, mask: Mask) -> Mask:
        verdicts = self._verdicts[position.state]
        filtered = mask.copy()
        for token in allowed_tokens(mask & self._may_enter_value):
            if token not in verdicts:
                verdicts[token] = self.advance(position, self.token_bytes[token]) is not None
            if not verdicts[token]:
                set_bit(filtered, token, False)
        return filtered


class TagRecognizer:
    """A `Recognizer` that puts a `TagGuard` behind a backend's recognizer for the whole tag."""

    def __init__(self, recognizer: Recognizer, guard: TagGuard) -> None:
        self._recognizer = recognizer
        self._guard = guard
        self._vocab_size = len(guard.token_bytes)
        self._positions = [_Position(0)]

    def compute_mask(self) -> Mask:
        position = self._positions[-1]
        mask = self._recognizer.compute_mask()
        is_complete = allows(mask, self._vocab_size) and (position.value is None or position.value.is_valid_so_far)
        set_bit(mask, self._vocab_size, False)
        token_words = mask[: mask_words(self._vocab_size)]  # a view
        token_words[:] = self._guard.filter_mask(position, token_words)
        set_bit(mask, self._vocab_size, is_complete)
        return mask

    def consume_token(self, token: int) -> bool:
        position = self._guard.advance(self._positions[-1], self._guard.token_bytes[token])
        if position is None or not self._recognizer.consume_token(token):
            return False
        self._positions.append(position)
        return True

    def rollback(self, num_tokens: int) -> None:
        del self._positions[len(self._positions) - num_tokens :]
        self._recognizer.rollback(num_tokens)

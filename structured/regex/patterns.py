"""Reads a regular expression with Python's own parser.

The libraries' front ends drop or misread some of what they are given, so none sees a user's pattern. Dialects differ
on \\d, \\w, \\s, `.` and `$`, so a pattern has two readings: the narrow one matches only what Python and JavaScript
both match, and the wide one all that either does. A pattern that must not match is read widely.
"""

import functools
import importlib
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import regex as unicode_aware

from surefoot.structured.regex.regex import (
    ALPHABET,
    ANY_CHARACTER,
    ANYTHING,
    EMPTY,
    NOTHING,
    Ranges,
    Regex,
    both,
    chars,
    either,
    negation,
    optional,
    repeat,
    seq,
    text,
    united,
    without,
)

_parser: Any = importlib.import_module("re._parser")
Items = Sequence[tuple[Any, Any]]

_ASCII: dict[str, Ranges] = {
    "DIGIT": ((0x30, 0x39),),
    "WORD": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "SPACE": ((9, 13), (0x20, 0x20)),
}
_BEYOND_ASCII = (0x80, sys.maxunicode)
_LINE_BREAKS = ((10, 10), (13, 13), (0x2028, 0x2029))
_CATEGORIES = {rf"\{letter}" for letter in "dDwWsS"}
_PIECE = re.compile(r"\\[pP]\{[\w= ]+\}|\\.|\(\?<(?=\w+>)|\[\^?\]?|.", re.DOTALL)


class BrokenPatternError(ValueError):
    """The text is not a regular expression."""


class UnsupportedPatternError(ValueError):
    """The message names what the pattern has that is not regular, or not handled."""


@functools.lru_cache(256)
def _unicode_set(expression: str) -> Ranges:
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    return tuple((run.start(), run.end() - 1) for run in unicode_aware.finditer(f"{expression}+", everything))


@functools.lru_cache(1024)
def compiled(pattern: str) -> re.Pattern[str]:
    """For Python's `re`, which lacks JavaScript's named groups and \\p{...}."""
    pieces, in_set = list[str](), False
    try:
        for piece in _PIECE.findall(pattern):
            in_set = piece.startswith("[") or (in_set and piece != "]")
            if piece.startswith((r"\p{", r"\P{")):
                members = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in _unicode_set(piece))
                piece = members if in_set else f"[{members}]"
            if in_set and pieces and "-" in (piece, pieces[-1]) and not _CATEGORIES.isdisjoint((piece, pieces[-1])):
                pieces[-1], piece = (r"\-" if one == "-" else one for one in (pieces[-1], piece))  # as in [\w-.]
            pieces.append("(?P<" if piece == "(?<" and not in_set else piece)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return re.compile("".join(pieces))
    except (re.error, unicode_aware.error, OverflowError) as error:
        raise BrokenPatternError(str(error)) from None


def _category(name: str, wide: bool) -> Ranges:
    if not wide:
        return _ASCII[name]
    if name == "WORD":
        return *_ASCII[name], _BEYOND_ASCII
    return _unicode_set(r"\d" if name == "DIGIT" else r"[\s\x1c-\x1f\ufeff]")


def _asserts(items: Items) -> bool:
    """Whether the items have an anchor or a look-around, whose meaning depends on what is around them."""
    return any(
        op.name in ("AT", "ASSERT", "ASSERT_NOT")
        or (op.name == "BRANCH" and any(map(_asserts, value[1])))
        or (op.name in ("SUBPATTERN", "MAX_REPEAT", "MIN_REPEAT") and _asserts(value[-1]))
        for op, value in items
    )


class _Reader:
    def __init__(self, wide: bool, flags: int) -> None:
        if flags & (re.MULTILINE | re.LOCALE):
            raise UnsupportedPatternError("the multi-line flag")
        self._wide, self._flags = wide, flags

    def sequence(self, items: Any, tail: Regex, at_start: bool) -> Regex:
        """The items and then `tail`, which is the rest of the text: anchors and look-aheads are claims about it."""
        for at in reversed(range(len(items))):
            op, value = items[at]
            # Where the items before may or may not be empty, only the wide reading counts this as the start.
            is_first = at_start and _asserts([items[at]]) and not items[:at].getwidth()[0 if self._wide else 1]
            tail = self._item(op.name, value, tail, is_first)
        return tail

    def _item(self, op: str, value: Any, tail: Regex, at_start: bool) -> Regex:
        match op:
            case "LITERAL" | "NOT_LITERAL":
                return seq(self._set([(_parser.LITERAL, value)], negated=op != "LITERAL"), tail)
            case "IN":
                negated = value[0][0].name == "NEGATE"
                return seq(self._set(value[negated:], negated), tail)
            case "ANY":
                breaks = () if self._flags & re.DOTALL else _LINE_BREAKS[: 1 if self._wide else None]
                return seq(chars(without(ALPHABET, breaks)), tail)
            case "BRANCH" if any(map(_asserts, value[1])):
                return either(*(self.sequence(branch, tail, at_start) for branch in value[1]))
            case "BRANCH":
                return seq(either(*(self.sequence(branch, EMPTY, False) for branch in value[1])), tail)
            case "SUBPATTERN":
                inner = _Reader(self._wide, (self._flags | value[1]) & ~value[2])
                return inner.sequence(value[3], tail, at_start)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, items = value
                if not _asserts(items):
                    body = self.sequence(items, EMPTY, False)
                    return seq(repeat(body, least, None if most == _parser.MAXREPEAT else most), tail)
                if most != 1:
                    raise UnsupportedPatternError("an anchor or a look-ahead inside a repeat")
                return either(self.sequence(items, tail, at_start), NOTHING if least else tail)
            case "AT" if "BEGINNING" in value.name:
                return tail if at_start else NOTHING
            case "AT" if "END" in value.name:
                return both(tail, optional(text("\n"))) if self._wide else both(tail, EMPTY)
            case "ASSERT" if value[0] > 0:
                return both(tail, self.sequence(value[1], ANYTHING, at_start))
            case "ASSERT_NOT" if value[0] > 0:
                opposite = _Reader(not self._wide, self._flags)
                return both(tail, negation(opposite.sequence(value[1], ANYTHING, at_start)))
            case "FAILURE":
                return NOTHING
        names = {"AT": "a word boundary", "GROUPREF": "a back-reference", "GROUPREF_EXISTS": "a conditional group"}
        raise UnsupportedPatternError(names.get(op, "a look-behind" if "ASSERT" in op else "an atomic group"))

    def _set(self, items: Iterable[tuple[Any, Any]], negated: bool) -> Regex:
        wide = self._wide != negated
        ranges: list[tuple[int, int]] = []
        for op, value in items:
            if op.name == "CATEGORY":
                is_opposite = "_NOT_" in value.name
                own = _category(value.name.rpartition("_")[2], wide != is_opposite)
                ranges += without(ALPHABET, own) if is_opposite else own
            else:
                ranges.append(value if op.name == "RANGE" else (value, value))
        if self._flags & re.IGNORECASE:
            letters = [code for code in range(128) if chr(code).isalpha()]
            foreign = wide and any(high > 127 for _, high in ranges)  # the Kelvin sign is a K
            ranges += [(c ^ 32, c ^ 32) for c in letters if foreign or any(low <= c <= high for low, high in ranges)]
            ranges += [_BEYOND_ASCII] if wide else []
        return chars(without(ALPHABET, united(ranges)) if negated else ranges)


def _parsed(pattern: str) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return _parser.parse(compiled(pattern).pattern)


@functools.lru_cache(1024)
def whole(pattern: str) -> Regex:
    """Texts that match from end to end."""
    items = _parsed(pattern)
    return _Reader(False, items.state.flags).sequence(items, EMPTY, at_start=True)


@functools.lru_cache(1024)
def containing(pattern: str, wide: bool = False) -> Regex:
    """Texts that have a match somewhere, which is what a schema's pattern asks."""
    items = _parsed(pattern)
    reader = _Reader(wide, items.state.flags)
    first, later = (reader.sequence(items, ANYTHING, at_start) for at_start in (True, False))
    return seq(ANYTHING, first) if first is later else either(first, seq(repeat(ANY_CHARACTER, 1), later))

r"""Translates a user's pattern into a `Regex`, by way of Python's own parser.

The grammar libraries drop or misread parts of some patterns, so no backend ever sees the user's text.

Python and JavaScript differ on \d, \w, \s, `.` and `$`, so a pattern has two translations. The narrow one matches only
what both dialects match, and serves where the pattern must match. The wide one matches all that either dialect matches,
and serves where the pattern must not match.
"""

import functools
import importlib
import re
import string
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import regex as unicode_regex

from surefoot.structured.regex.char_ranges import ALPHABET, Ranges, merge, subtract
from surefoot.structured.regex.regex import (
    ANY_CHAR,
    ANY_STRING,
    EPSILON,
    NOTHING,
    Regex,
    char_class,
    complement,
    concat,
    intersection,
    literal,
    optional,
    repeat,
    union,
)

_re_parser: Any = importlib.import_module("re._parser")
_ParsedItems = Sequence[tuple[Any, Any]]
"""The parser's output: a list of (opcode, argument)."""

_ASCII_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": ((0x30, 0x39),),
    "WORD": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "SPACE": ((0x09, 0x0D), (0x20, 0x20)),
}
_NON_ASCII = (0x80, sys.maxunicode)
_PYTHON_LINE_BREAKS = ((0x0A, 0x0A),)
_JAVASCRIPT_LINE_BREAKS = ((0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029))
_CATEGORY_ESCAPES = {rf"\{letter}" for letter in "dDwWsS"}
# A Unicode property, another escape, the start of a JavaScript named group, the start of a class, or one character.
_LEXEME = re.compile(r"\\[pP]\{[\w= ]+\}|\\.|\(\?<(?=\w+>)|\[\^?\]?|.", re.DOTALL)
_UNSUPPORTED_OPCODES = {
    "AT": "a word boundary",
    "GROUPREF": "a back-reference",
    "GROUPREF_EXISTS": "a conditional group",
    "ASSERT": "a look-behind",
    "ASSERT_NOT": "a look-behind",
}


class InvalidPatternError(ValueError):
    """The text is not a regular expression."""


class UnsupportedPatternError(ValueError):
    """The pattern has a feature that is not regular, or is not handled. The message is the feature's name."""


@functools.lru_cache(1024)
def fullmatch_regex(pattern: str) -> Regex:
    """The strings that the pattern matches from end to end, in its narrow translation."""
    items = _parse(pattern)
    return _Translator(wide=False, flags=items.state.flags).translate(items, EPSILON, at_start=True)


@functools.lru_cache(1024)
def search_regex(pattern: str, wide: bool = False) -> Regex:
    """The strings in which the pattern matches somewhere, which is what JSON Schema's `pattern` asks for."""
    items = _parse(pattern)
    translator = _Translator(wide, items.state.flags)
    from_start = translator.translate(items, ANY_STRING, at_start=True)
    from_later = translator.translate(items, ANY_STRING, at_start=False)
    if from_start is from_later:
        return concat(ANY_STRING, from_start)
    return union(from_start, concat(repeat(ANY_CHAR, 1), from_later))


@functools.lru_cache(1024)
def python_pattern(pattern: str) -> re.Pattern[str]:
    """Compiles the pattern with Python's `re`, after rewriting the JavaScript syntax that `re` lacks."""
    try:
        rewritten = _to_python_syntax(pattern)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return re.compile(rewritten)
    except (re.error, unicode_regex.error, OverflowError) as error:
        raise InvalidPatternError(str(error)) from None


def _to_python_syntax(pattern: str) -> str:
    r"""Rewrites \p{...}, JavaScript's named groups, and a hyphen beside a category in a class, as in [\w-.]."""
    lexemes: list[str] = []
    in_class = False
    for lexeme in _LEXEME.findall(pattern):
        in_class = lexeme.startswith("[") or (in_class and lexeme != "]")
        if lexeme.startswith((r"\p{", r"\P{")):
            members = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in _unicode_ranges(lexeme))
            lexeme = members if in_class else f"[{members}]"
        elif not in_class and lexeme == "(?<":
            lexeme = "(?P<"
        elif in_class and lexeme == "-" and lexemes[-1] in _CATEGORY_ESCAPES:
            lexeme = r"\-"
        elif in_class and lexeme in _CATEGORY_ESCAPES and lexemes[-1] == "-":
            lexemes[-1] = r"\-"
        lexemes.append(lexeme)
    return "".join(lexemes)


def _parse(pattern: str) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return _re_parser.parse(python_pattern(pattern).pattern)


@functools.lru_cache(256)
def _unicode_ranges(class_syntax: str) -> Ranges:
    r"""The code points in a class such as \p{Lu}, according to the `regex` package."""
    all_chars = "".join(map(chr, range(sys.maxunicode + 1)))
    return tuple((run.start(), run.end() - 1) for run in unicode_regex.finditer(f"{class_syntax}+", all_chars))


def _category_ranges(category: str, wide: bool) -> Ranges:
    if not wide:
        return _ASCII_CATEGORIES[category]
    if category == "WORD":
        return *_ASCII_CATEGORIES[category], _NON_ASCII
    return _unicode_ranges(r"\d" if category == "DIGIT" else r"[\s\x1c-\x1f\ufeff]")


def _has_assertion(items: _ParsedItems) -> bool:
    """Whether the items have an anchor or a look-around, whose meaning depends on the text around them."""
    return any(
        opcode.name in ("AT", "ASSERT", "ASSERT_NOT")
        or (opcode.name == "BRANCH" and any(map(_has_assertion, argument[1])))
        or (opcode.name in ("SUBPATTERN", "MAX_REPEAT", "MIN_REPEAT") and _has_assertion(argument[-1]))
        for opcode, argument in items
    )


def _case_variants(ranges: Sequence[tuple[int, int]], wide: bool) -> list[tuple[int, int]]:
    """What the ignore-case flag adds to a class. The narrow translation folds only ASCII letters."""
    # A character beyond ASCII may fold to an ASCII letter: the Kelvin sign is a K.
    adds_every_letter = wide and any(high >= _NON_ASCII[0] for _, high in ranges)
    variants = [
        (ord(letter.swapcase()), ord(letter.swapcase()))
        for letter in string.ascii_letters
        if adds_every_letter or any(low <= ord(letter) <= high for low, high in ranges)
    ]
    return [*variants, _NON_ASCII] if wide else variants


class _Translator:
    """Translates parsed items from right to left, so that each one knows `tail`, the regex for all the text after it.

    An end anchor or a look-ahead is then an intersection with the tail. `at_start` says whether a start anchor holds.
    """

    def __init__(self, wide: bool, flags: int) -> None:
        if flags & (re.MULTILINE | re.LOCALE):
            raise UnsupportedPatternError("the multi-line flag")
        self._wide = wide
        self._flags = flags

    def translate(self, items: Any, tail: Regex, at_start: bool) -> Regex:
        """The regex for `items` followed by `tail`."""
        for index in reversed(range(len(items))):
            opcode, argument = items[index]
            is_first = at_start and _has_assertion([items[index]]) and self._counts_as_empty(items[:index])
            tail = self._translate_item(opcode.name, argument, tail, is_first)
        return tail

    def _counts_as_empty(self, items: Any) -> bool:
        """Items that may or may not match the empty string count as empty only in the wide translation."""
        min_width, max_width = items.getwidth()
        return not (min_width if self._wide else max_width)

    def _translate_item(self, opcode: str, argument: Any, tail: Regex, at_start: bool) -> Regex:
        match opcode:
            case "LITERAL" | "NOT_LITERAL":
                return concat(self._char_class([(_re_parser.LITERAL, argument)], negated=opcode != "LITERAL"), tail)
            case "IN":
                negated = argument[0][0].name == "NEGATE"
                return concat(self._char_class(argument[1:] if negated else argument, negated), tail)
            case "ANY":
                return concat(self._dot(), tail)
            case "BRANCH":
                _, branches = argument
                if any(map(_has_assertion, branches)):
                    return union(*(self.translate(branch, tail, at_start) for branch in branches))
                return concat(union(*(self.translate(branch, EPSILON, at_start=False) for branch in branches)), tail)
            case "SUBPATTERN":
                _, added_flags, removed_flags, items = argument
                inner = _Translator(self._wide, (self._flags | added_flags) & ~removed_flags)
                return inner.translate(items, tail, at_start)
            case "MAX_REPEAT" | "MIN_REPEAT":
                return self._translate_repeat(argument, tail, at_start)
            case "AT" if "BEGINNING" in argument.name:
                return tail if at_start else NOTHING
            case "AT" if "END" in argument.name:  # Python's `$` also matches before a final newline
                return intersection(tail, optional(literal("\n")) if self._wide else EPSILON)
            case "ASSERT" if argument[0] > 0:  # the direction, which is positive for a look-ahead
                return intersection(tail, self.translate(argument[1], ANY_STRING, at_start))
            case "ASSERT_NOT" if argument[0] > 0:
                opposite = _Translator(not self._wide, self._flags)
                return intersection(tail, complement(opposite.translate(argument[1], ANY_STRING, at_start)))
            case "FAILURE":
                return NOTHING
        raise UnsupportedPatternError(_UNSUPPORTED_OPCODES.get(opcode, "an atomic group"))

    def _translate_repeat(self, argument: Any, tail: Regex, at_start: bool) -> Regex:
        min_count, max_count, items = argument
        if not _has_assertion(items):
            body = self.translate(items, EPSILON, at_start=False)
            return concat(repeat(body, min_count, None if max_count == _re_parser.MAXREPEAT else max_count), tail)
        if max_count != 1:
            raise UnsupportedPatternError("an anchor or a look-ahead inside a repeat")
        return union(self.translate(items, tail, at_start), NOTHING if min_count else tail)

    def _dot(self) -> Regex:
        if self._flags & re.DOTALL:
            return ANY_CHAR
        return char_class(subtract(ALPHABET, _PYTHON_LINE_BREAKS if self._wide else _JAVASCRIPT_LINE_BREAKS))

    def _char_class(self, items: Iterable[tuple[Any, Any]], negated: bool) -> Regex:
        wide = self._wide != negated  # the complement of a wide set is narrow, and the reverse
        ranges: list[tuple[int, int]] = []
        for opcode, argument in items:
            if opcode.name == "CATEGORY":  # such as CATEGORY_DIGIT or CATEGORY_NOT_DIGIT
                is_complement = "_NOT_" in argument.name
                category = _category_ranges(argument.name.rpartition("_")[2], wide != is_complement)
                ranges += subtract(ALPHABET, category) if is_complement else category
            else:
                ranges.append(argument if opcode.name == "RANGE" else (argument, argument))
        if self._flags & re.IGNORECASE:
            ranges += _case_variants(ranges, wide)
        return char_class(subtract(ALPHABET, merge(ranges)) if negated else ranges)

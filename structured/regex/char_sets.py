r"""What a pattern's character sets hold in each dialect: \d, \w, \s, the dot, Unicode properties and case."""

import functools
import re
import sys
from typing import Literal

import numpy as np
import regex as unicode_regex

from surefoot.structured.regex.char_ranges import ALPHABET, Ranges, contains, merge, subtract
from surefoot.structured.regex.pattern_tree import CharSet, Mode

Dialect = Literal["python", "ascii", "javascript"]
r""""ascii" is Python's with ASCII for \d, \w and \s."""

_ASCII_CATEGORIES: dict[str, Ranges] = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": ((0x09, 0x0D), (0x20, 0x20)),
}
_PYTHON_LINE_BREAKS = ((0x0A, 0x0A),)
_JAVASCRIPT_LINE_BREAKS = ((0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029))
_JAVASCRIPT_SPACES = r"[\t-\r\p{Zs}\u2028\u2029\ufeff]"
_LAST_CASED_PLANE = 1


def dialects_in(mode: Mode, default: tuple[Dialect, ...]) -> tuple[Dialect, ...]:
    """The dialects to consider. Only Python has `(?a)` and `(?u)`, so either settles the matter."""
    if mode == "default":
        return default
    return ("ascii",) if mode == "ascii" else ("python",)


@functools.lru_cache(1024)
def ranges_in(chars: CharSet, dialect: Dialect) -> Ranges:
    """The characters of the set, as one dialect reads it."""
    members = merge([*chars.ranges, *(span for name in chars.properties for span in property_ranges(name))])
    if chars.ignores_case:
        members = _with_other_cases(members, chars.mode, dialect)
    members = merge([*members, *(span for letter in chars.categories for span in category_ranges(letter, dialect))])
    return subtract(ALPHABET, members) if chars.is_negated else members


@functools.cache
def category_ranges(letter: str, dialect: Dialect) -> Ranges:
    r"""The characters of \d, \W and the like, or of the dot."""
    if letter == ".":
        return subtract(ALPHABET, _JAVASCRIPT_LINE_BREAKS if dialect == "javascript" else _PYTHON_LINE_BREAKS)
    if letter.isupper():
        return subtract(ALPHABET, category_ranges(letter.lower(), dialect))
    if dialect == "python":
        return tuple((run.start(), run.end() - 1) for run in re.finditer(rf"\{letter}+", _all_chars()))
    if dialect == "javascript" and letter == "s":
        return property_ranges(_JAVASCRIPT_SPACES)
    return _ASCII_CATEGORIES[letter]


@functools.lru_cache(512)
def property_ranges(class_syntax: str) -> Ranges:
    r"""The characters of a class such as \p{Lu}, according to the `regex` package."""
    return tuple((run.start(), run.end() - 1) for run in unicode_regex.finditer(f"{class_syntax}+", _all_chars()))


@functools.cache
def _all_chars() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _with_other_cases(ranges: Ranges, mode: Mode, dialect: Dialect) -> Ranges:
    """Adds what the ignore-case flag makes equal to a character of the ranges."""
    others = _other_cases()
    if sum(high - low + 1 for low, high in ranges) < len(others):
        members = [chr(code) for low, high in ranges for code in range(low, high + 1)]
    else:
        members = [char for char in others if contains(ranges, char)]
    pairs = [(char, other) for char in members for other in others.get(char, ())]
    if mode == "ascii":
        pairs = [(char, other) for char, other in pairs if char.isascii() and other.isascii()]
    elif dialect == "javascript":  # to Python, the Kelvin sign is a K
        pairs = [(char, other) for char, other in pairs if char.isascii() == other.isascii()]
    return merge([*ranges, *((ord(other), ord(other)) for _, other in pairs)])


@functools.cache
def _other_cases() -> dict[str, list[str]]:
    """For each character that has case, all those that Python's `re` takes for the same letter."""
    candidates = _all_chars()[: (_LAST_CASED_PLANE + 1) << 16]
    by_letter: dict[str, list[str]] = {}
    for char in unicode_regex.findall(r"\p{Cased}", candidates):
        by_letter.setdefault(char.lower()[0].upper(), []).append(char)
    return {char: chars for chars in by_letter.values() if len(chars) > 1 for char in chars}

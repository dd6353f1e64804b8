r"""Reads the inside of a GBNF string or character class.

llama.cpp's escapes are \x, \u and \U, with two, four and eight hex digits, and \t \r \n \\ \" \[ \] \-. The other
escapes of C, and a backslash before any punctuation, are accepted too, as grammars written for xgrammar use them.
"""

import re
import string
import sys

from surefoot.structured.regex.char_ranges import ALPHABET, subtract
from surefoot.structured.regex.regex import EPSILON, Regex, char_class

_CHAR = r"\\x[0-9a-fA-F]{1,2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?."
_ESCAPE = re.compile(rf"(?=\\)(?:{_CHAR})", re.DOTALL)
_CLASS_MEMBER = re.compile(rf"((?>{_CHAR}))(?:-({_CHAR}))?", re.DOTALL)
_CONTROL_CODES = {"0": 0, "a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "e": 27}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def read_string(source: str) -> str:
    """The text of a string, given without its quotes. Raises `ValueError` for a bad escape."""
    text = _ESCAPE.sub(lambda match: _character(match[0]), source)
    # Joins the surrogate pairs that are copied from JSON.
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def read_class(source: str) -> Regex:
    """The regex for a character class, given without its brackets. Raises `ValueError` for a bad escape or range."""
    if not source:
        return EPSILON  # as in llama.cpp
    ranges = []
    for first, last in _CLASS_MEMBER.findall(source.removeprefix("^")):
        low = _code_point(first)
        high = _code_point(last or first)
        if low > high:
            raise ValueError(f"the range {first + '-' + last!r} runs backwards")
        if low <= sys.maxunicode:
            ranges.append((low, min(high, sys.maxunicode)))
    return char_class(subtract(ALPHABET, ranges) if source.startswith("^") else ranges)


def _character(escape: str) -> str:
    code_point = _code_point(escape)
    if code_point > sys.maxunicode:
        raise ValueError(f"{escape} is not a Unicode character")
    return chr(code_point)


def _code_point(source: str) -> int:
    """Of one character or escape."""
    if len(source) == 1:
        return ord(source)
    if len(source) > 2:
        return int(source[2:], 16)
    letter = source[1]
    if letter in _HEX_DIGITS:
        raise ValueError(f"{source} needs {_HEX_DIGITS[letter]} hex digits")
    if letter in _CONTROL_CODES:
        return _CONTROL_CODES[letter]
    if letter not in string.punctuation:
        raise ValueError(f"a backslash before {letter!r} is not an escape")
    return ord(letter)

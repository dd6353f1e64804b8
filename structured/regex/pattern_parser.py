"""Parses a user's pattern into a `pattern_tree`, by way of Python's own parser."""

import functools
import importlib
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import regex as unicode_regex

from surefoot.structured.regex.char_ranges import ALPHABET, SURROGATES, merge
from surefoot.structured.regex.char_sets import property_ranges
from surefoot.structured.regex.pattern_syntax import leading_flags, spell_ranges, to_python_syntax
from surefoot.structured.regex.pattern_tree import (
    Anchor,
    CharSet,
    Choice,
    InvalidPatternError,
    LookAhead,
    Mode,
    Node,
    Repeat,
    Series,
    UnsupportedPatternError,
)

_re_parser: Any = importlib.import_module("re._parser")

_MAX_DEPTH = 100
_TOO_DEEP = f"groups nested over {_MAX_DEPTH} deep"
_MAX_PROPERTIES = 256
_MODE_FLAGS = re.ASCII | re.UNICODE
_ANCHORS: dict[str, Any] = {
    "AT_BEGINNING": "start",
    "AT_BEGINNING_STRING": "start",
    "AT_END": "dollar",
    "AT_END_STRING": "end",
    "AT_BOUNDARY": "boundary",
    "AT_NON_BOUNDARY": "non_boundary",
}
_UNSUPPORTED_OPCODES = {
    "GROUPREF": "a back-reference",
    "GROUPREF_EXISTS": "a conditional group",
    "ASSERT": "a look-behind",
    "ASSERT_NOT": "a look-behind",
    "POSSESSIVE_REPEAT": "a possessive repeat",
}


@functools.lru_cache(256)
def parse_pattern(pattern: str, is_schema: bool = True) -> Node:
    """The pattern's tree. Raises `InvalidPatternError` or `UnsupportedPatternError`."""
    builder = _TreeBuilder()
    with _reading():
        items = _re_parser.parse(to_python_syntax(pattern, builder.stand_in_for, is_schema))
    flags = items.state.flags
    if "u" not in leading_flags(pattern):
        flags &= ~re.UNICODE  # the parser sets it unasked
    return builder.series(items, flags, depth=0)


@functools.lru_cache(1024)
def python_pattern(pattern: str) -> re.Pattern[str]:
    """Compiles a schema's pattern with `re`, which may take exponential time. It is for one that has no tree."""
    with _reading():
        return re.compile(to_python_syntax(pattern, lambda name: spell_ranges(property_ranges(name)), is_schema=True))


@contextmanager
def _reading() -> Iterator[None]:
    """Silences Python's warnings on a pattern, and turns its errors into ours."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (InvalidPatternError, UnsupportedPatternError):
        raise
    except (re.error, unicode_regex.error) as error:
        reason = str(error).partition(" at position ")[0]  # that would be a position in the rewritten text
        raise InvalidPatternError(reason) from None
    except (OverflowError, ValueError) as error:
        raise InvalidPatternError(str(error)) from None
    except RecursionError:
        raise UnsupportedPatternError(_TOO_DEEP) from None


def _mode(flags: int) -> Mode:
    if flags & re.ASCII:
        return "ascii"
    return "unicode" if flags & re.UNICODE else "default"


class _TreeBuilder:
    """Converts the parser's output, which is a list of (opcode, argument)."""

    def __init__(self) -> None:
        self._stand_ins: dict[str, int] = {}
        self._properties: dict[int, str] = {}

    def stand_in_for(self, name: str) -> str:
        """A surrogate to carry a Unicode property through the parser, which would be slow on its hundreds of ranges."""
        if name not in self._stand_ins:
            if len(self._stand_ins) == _MAX_PROPERTIES:
                raise UnsupportedPatternError(f"over {_MAX_PROPERTIES} Unicode properties")
            unicode_regex.compile(name)  # raises if there is no such property
            code = self._stand_ins[name] = SURROGATES[0] + 1 + len(self._stand_ins)
            self._properties[code] = name
        return chr(self._stand_ins[name])

    def series(self, items: Any, flags: int, depth: int) -> Node:
        if depth > _MAX_DEPTH:
            raise UnsupportedPatternError(_TOO_DEEP)
        if flags & re.MULTILINE:
            raise UnsupportedPatternError("the multi-line flag")
        parts = tuple(self._node(opcode, argument, flags, depth + 1) for opcode, argument in items)
        return parts[0] if len(parts) == 1 else Series(parts)

    def _node(self, opcode: Any, argument: Any, flags: int, depth: int) -> Node:
        match opcode.name:
            case "LITERAL" | "NOT_LITERAL":
                return self._char_set([(_re_parser.LITERAL, argument)], opcode.name == "NOT_LITERAL", flags)
            case "IN":
                is_negated = argument[0][0].name == "NEGATE"
                return self._char_set(argument[1:] if is_negated else argument, is_negated, flags)
            case "ANY":
                return CharSet(ALPHABET) if flags & re.DOTALL else CharSet(categories=(".",), mode=_mode(flags))
            case "BRANCH":
                return Choice(tuple(self.series(branch, flags, depth) for branch in argument[1]))
            case "SUBPATTERN":
                _, added, removed, items = argument
                if added & _MODE_FLAGS:
                    flags &= ~_MODE_FLAGS
                return self.series(items, (flags | added) & ~removed, depth)
            case "MAX_REPEAT" | "MIN_REPEAT":
                min_count, max_count, items = argument
                is_unbounded = max_count == _re_parser.MAXREPEAT
                return Repeat(self.series(items, flags, depth), min_count, None if is_unbounded else max_count)
            case "AT":
                return Anchor(_ANCHORS[argument.name], _mode(flags))
            case "ASSERT" | "ASSERT_NOT" if argument[0] > 0:  # the direction, which is positive for a look-ahead
                return LookAhead(self.series(argument[1], flags, depth), is_negated=opcode.name == "ASSERT_NOT")
            case "FAILURE":
                return CharSet()
        raise UnsupportedPatternError(_UNSUPPORTED_OPCODES.get(opcode.name, "an atomic group"))

    def _char_set(self, items: Iterable[tuple[Any, Any]], is_negated: bool, flags: int) -> CharSet:
        ranges = []
        categories = set()
        properties = set()
        for opcode, argument in items:
            if opcode.name == "CATEGORY":  # such as CATEGORY_DIGIT or CATEGORY_NOT_DIGIT
                letter = argument.name.rpartition("_")[2][0]
                categories.add(letter if "_NOT_" in argument.name else letter.lower())
            elif opcode.name == "RANGE":
                ranges.append(argument)
            elif argument in self._properties:
                properties.add(self._properties[argument])
            else:
                ranges.append((argument, argument))
        return CharSet(
            merge(ranges),
            tuple(sorted(categories)),
            tuple(sorted(properties)),
            is_negated,
            ignores_case=bool(flags & re.IGNORECASE),
            mode=_mode(flags),
        )

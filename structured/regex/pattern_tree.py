"""The syntax tree of a user's pattern, and the errors of reading one.

The grammar and the last check both start from this tree, so they cannot read a pattern differently.
"""

from dataclasses import dataclass
from typing import Literal

from surefoot.structured.regex.char_ranges import Ranges

Mode = Literal["default", "ascii", "unicode"]
"""Which of the flags `(?a)` and `(?u)` is in force."""


class InvalidPatternError(ValueError):
    """The text is not a regular expression."""


class UnsupportedPatternError(ValueError):
    """The pattern has a feature that is not regular, or is not handled. The message is the feature's name."""


@dataclass(frozen=True, slots=True)
class CharSet:
    """One character, from a set that `char_sets` turns into ranges."""

    ranges: Ranges = ()
    categories: tuple[str, ...] = ()  # the letters of \d, \W and the like; "." for what the dot matches
    properties: tuple[str, ...] = ()  # such as \p{Lu}
    is_negated: bool = False
    ignores_case: bool = False
    mode: Mode = "default"


@dataclass(frozen=True, slots=True)
class Anchor:
    kind: Literal["start", "end", "dollar", "boundary", "non_boundary"]
    mode: Mode


# The nodes with children compare by identity, which keeps hashing a deep tree cheap.


@dataclass(frozen=True, slots=True, eq=False)
class Series:
    parts: tuple["Node", ...]


@dataclass(frozen=True, slots=True, eq=False)
class Choice:
    parts: tuple["Node", ...]


@dataclass(frozen=True, slots=True, eq=False)
class Repeat:
    body: "Node"
    min_count: int
    max_count: int | None


@dataclass(frozen=True, slots=True, eq=False)
class LookAhead:
    body: "Node"
    is_negated: bool


Node = CharSet | Anchor | Series | Choice | Repeat | LookAhead


def anchors_and_look_aheads(node: Node) -> list[Anchor | LookAhead]:
    """The nodes at any depth that match no text, and whose meaning depends on the text around them."""
    match node:
        case Anchor():
            return [node]
        case LookAhead(body):
            return [node, *anchors_and_look_aheads(body)]
        case Repeat(body):
            return anchors_and_look_aheads(body)
        case Series(parts) | Choice(parts):
            return [found for part in parts for found in anchors_and_look_aheads(part)]
    return []


def fixed_width(node: Node) -> int | None:
    """The length of every text that the node matches, or None if they may differ."""
    match node:
        case CharSet():
            return 1
        case Repeat(body, min_count, max_count):
            width = fixed_width(body)
            return width * min_count if width is not None and min_count == max_count else None
        case Series(parts):
            widths = [fixed_width(part) for part in parts]
            return None if None in widths else sum(filter(None, widths))
        case Choice(parts):
            distinct = {fixed_width(part) for part in parts}
            return distinct.pop() if len(distinct) == 1 else None
    return 0

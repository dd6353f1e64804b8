"""Searches a text for a pattern as Python would, but without backtracking, and in steps that a caller can count.

`re` cannot be interrupted, and takes exponential time on a pattern as plain as `^([a-z]+_?)+$`. This search follows
all ways to match at once. It reads the pattern backwards, and keeps the set of positions from which the rest matches.

A set of positions is an int. Bit 0 is the end of the text, and bit `len(text)` its start.
"""

import re
from collections.abc import Callable

from surefoot.structured.regex.char_ranges import contains
from surefoot.structured.regex.char_sets import dialects_in, property_ranges, ranges_in
from surefoot.structured.regex.pattern_tree import Anchor, CharSet, Choice, LookAhead, Node, Repeat, Series

NON_BOUNDARY_MATCHES_EMPTY_TEXT = re.match(r"\B", "") is not None
"""It does from Python 3.14 on, and in JavaScript."""


def is_found(pattern: Node, text: str, on_step: Callable[[], None] = lambda: None) -> bool:
    """Whether the pattern matches somewhere in the text. `on_step` may raise to end the search."""
    search = _Search(text, on_step)
    return search.starts(pattern, search.everywhere) != 0


class _Search:
    def __init__(self, text: str, on_step: Callable[[], None]) -> None:
        self._text = text
        self._distinct_chars = set(text)
        self._on_step = on_step
        self._positions: dict[Node, int] = {}
        self.everywhere = (2 << len(text)) - 1

    def starts(self, node: Node, ends: int) -> int:
        """The positions from which the node matches up to one of `ends`."""
        if not ends:
            return 0
        self._on_step()
        match node:
            case CharSet():
                return (ends & self._positions_of(node)) << 1
            case Series(parts):
                for part in reversed(parts):
                    ends = self.starts(part, ends)
                return ends
            case Choice(parts):
                starts = 0
                for part in parts:
                    starts |= self.starts(part, ends)
                return starts
            case Repeat():
                return self._starts_of_repeat(node, ends)
        return ends & self._positions_of(node)

    def _starts_of_repeat(self, node: Repeat, ends: int) -> int:
        for _ in range(node.min_count):
            starts = self.starts(node.body, ends)
            if starts == ends:
                break
            ends = starts
        if node.max_count is None and isinstance(node.body, CharSet):
            # The carry of an addition runs through a whole stretch of matching characters at once.
            members = self._positions_of(node.body)
            return ends | (((ends & members) + members) ^ members)
        reached = newest = ends
        for _ in range(len(self._text) if node.max_count is None else node.max_count - node.min_count):
            newest = self.starts(node.body, newest) & ~reached
            if not newest:
                break
            reached |= newest
        return reached

    def _positions_of(self, node: CharSet | Anchor | LookAhead) -> int:
        """The positions just after a character of a set, or those at which an anchor or a look-ahead holds."""
        if node not in self._positions:
            if isinstance(node, CharSet):
                self._positions[node] = self._after_members(node)
            elif isinstance(node, Anchor):
                self._positions[node] = self._where_anchor_holds(node)
            else:
                starts = self.starts(node.body, self.everywhere)
                self._positions[node] = self.everywhere ^ starts if node.is_negated else starts
        return self._positions[node]

    def _after_members(self, chars: CharSet) -> int:
        for name in chars.properties:  # each takes milliseconds the first time
            property_ranges(name)
            self._on_step()
        [dialect] = dialects_in(chars.mode, ("python",))
        ranges = ranges_in(chars, dialect)
        digits = {ord(char): "1" if contains(ranges, char) else "0" for char in self._distinct_chars}
        return int("0" + self._text.translate(digits), 2)

    def _where_anchor_holds(self, anchor: Anchor) -> int:
        match anchor.kind:
            case "start":
                return 1 << len(self._text)
            case "end":
                return 1
            case "dollar":
                return 0b11 if self._text.endswith("\n") else 1
        after_word_char = self._positions_of(CharSet(categories=("w",), mode=anchor.mode))
        boundaries = after_word_char ^ (after_word_char << 1)
        if anchor.kind == "boundary":
            return boundaries
        return self.everywhere ^ boundaries if self._text or NON_BOUNDARY_MATCHES_EMPTY_TEXT else 0

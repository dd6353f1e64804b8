r"""What the leaves of a pattern's tree mean, given that dialects differ on \d, \w, \s, \b, `.`, `$` and case.

A narrow reading matches only what every dialect matches, and serves where the pattern must match. A wide one matches
all that any dialect matches, and serves where the pattern must not match.
"""

import functools
from itertools import chain
from typing import NamedTuple, Self

from surefoot.structured.regex.char_ranges import ALPHABET, Ranges, contains, intersect, merge, subtract
from surefoot.structured.regex.char_sets import Dialect, category_ranges, dialects_in, ranges_in
from surefoot.structured.regex.pattern_search import NON_BOUNDARY_MATCHES_EMPTY_TEXT
from surefoot.structured.regex.pattern_tree import Anchor, CharSet, Node, anchors_and_look_aheads

START: Ranges = ()
"""The context at the start of the text. Every other context is the set of characters that the previous one is in."""


def contexts_of(pattern: Node) -> tuple[Ranges, ...]:
    """The contexts that the pattern's anchors tell apart, `START` first."""
    if not any(isinstance(node, Anchor) and "boundary" in node.kind for node in anchors_and_look_aheads(pattern)):
        return START, ALPHABET
    ascii_word = category_ranges("w", "ascii")
    return START, ascii_word, subtract(category_ranges("w", "python"), ascii_word), category_ranges("W", "python")


class Reading(NamedTuple):
    is_schema: bool  # a schema's pattern may be checked by anyone, while a `regex` constraint is Python's
    is_wide: bool

    def opposite(self) -> Self:
        return self._replace(is_wide=not self.is_wide)

    def ranges(self, chars: CharSet) -> Ranges:
        default: tuple[Dialect, ...] = ("python", "ascii", "javascript") if self.is_schema else ("python", "ascii")
        readings = list(dict.fromkeys(ranges_in(chars, dialect) for dialect in dialects_in(chars.mode, default)))
        return merge(chain(*readings)) if self.is_wide else functools.reduce(intersect, readings)

    def allows_final_newline(self, anchor: Anchor) -> bool:
        """Whether an end anchor also holds before a newline that ends the text, as Python's `$` does."""
        return anchor.kind == "dollar" and (self.is_wide or "javascript" not in self._anchor_dialects(anchor))

    def boundary_holds(self, anchor: Anchor, before: Ranges, after: Ranges) -> bool:
        r"""Whether \b or \B holds between two contexts. As `after`, the empty one stands for the end of the text."""

        def holds_in(dialect: Dialect) -> bool:
            word = category_ranges("w", dialect)
            word_before, word_after = (bool(side) and contains(word, chr(side[0][0])) for side in (before, after))
            if anchor.kind == "boundary":
                return word_before != word_after
            if not before and not after:
                return dialect == "javascript" or NON_BOUNDARY_MATCHES_EMPTY_TEXT
            return word_before == word_after

        verdicts = map(holds_in, self._anchor_dialects(anchor))
        return any(verdicts) if self.is_wide else all(verdicts)

    def _anchor_dialects(self, anchor: Anchor) -> tuple[Dialect, ...]:
        return dialects_in(anchor.mode, ("python", "javascript") if self.is_schema else ("python",))

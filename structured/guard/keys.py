"""An object shape's keys, indexed so that no question about them takes a pass over them all.

A key is its JSON text, quotes included. A set of named keys is an int, whose bit i stands for `shape.named[i]`.
"""

import sys
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from operator import or_
from typing import NamedTuple

from surefoot.structured.guard.matches import is_free_text, short_matches
from surefoot.structured.json_schema.shapes import ObjectShape, PropertyShape
from surefoot.structured.regex.regex import Regex, intersection

_LAST_CHAR = chr(sys.maxunicode)


class AdditionalKeys(NamedTuple):
    """One class of additional keys: those that `rest` matches after the opening quote, less the `excluded` ones.

    The two are kept apart since `rest` is the same for most objects, so its derivatives are already known.
    """

    rest: Regex
    excluded: frozenset[str]
    node: int
    unnamed_excluded: frozenset[str]  # the excluded keys that the shape does not name

    def unused(self, prefix: str, rest: Regex, used: frozenset[str]) -> Iterator[str]:
        """The keys that start with `prefix` and are not in `used`, short ones first. `rest` is for what follows it."""
        keys = (prefix + ending for ending in short_matches(rest))
        return (key for key in keys if key not in used and key not in self.excluded)


class KeyTable:
    def __init__(self, shape: ObjectShape) -> None:
        self.shape = shape
        self.texts = [prop.key.shortest_match or "" for prop in shape.named]  # empty if `propertyNames` forbids it
        self.index_of = {text: index for index, text in enumerate(self.texts) if text}
        self.all_bits = (1 << len(shape.named)) - 1
        self.required_bits = sum(1 << index for index, prop in enumerate(shape.named) if prop.required)
        self.additional = tuple(self._split(prop) for prop in shape.additional)
        self.has_free_keys = any(is_free_text(keys.rest) for keys in self.additional)
        self.is_guarded = shape.guarded_keyword is not None
        self.max_count = max(1, shape.min_properties, shape.max_properties or 0)
        """Counting properties beyond this would change nothing."""
        self._sorted_texts = sorted(self.index_of)
        self._bits_before = [0, *accumulate((1 << self.index_of[text] for text in self._sorted_texts), or_)]

    def _split(self, prop: PropertyShape) -> AdditionalKeys:
        included = []
        excluded: set[str] = set()
        for part in prop.key.parts if prop.key.kind == "intersection" else (prop.key,):
            if part.kind == "complement" and part.parts[0].is_literal_set:
                excluded.update(literal.args[0] for literal in part.parts[0].alternatives)
            else:
                included.append(part)
        rest = intersection(*included).derivative('"')
        return AdditionalKeys(rest, frozenset(excluded), prop.node, frozenset(excluded.difference(self.index_of)))

    def with_prefix(self, prefix: str) -> int:
        """The named keys that start with `prefix`, which has no closing quote."""
        first = bisect_left(self._sorted_texts, prefix)
        stop = bisect_left(self._sorted_texts, prefix + _LAST_CHAR + _LAST_CHAR, first)
        return self._bits_before[stop] ^ self._bits_before[first]


def indices(bits: int) -> Iterator[int]:
    """The members of a set of named keys, in order."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest

"""Sets of characters, as ranges of code points."""

import bisect
import string
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice

Ranges = tuple[tuple[int, int], ...]
"""Sorted and disjoint (low, high) code points, both ends included."""

SURROGATES = (0xD800, 0xDFFF)
ALPHABET: Ranges = ((0, 0xD7FF), (0xE000, sys.maxunicode))
"""Every code point that UTF-8 can encode, which is all but the surrogates."""

_PREFERRED_FILLER = string.ascii_lowercase + string.digits + string.ascii_uppercase + "_-. "


def contains(ranges: Ranges, char: str) -> bool:
    index = bisect.bisect_right(ranges, (ord(char), sys.maxunicode))
    return index > 0 and ord(char) <= ranges[index - 1][1]


def sample_chars(ranges: Ranges, count: int = 128) -> Iterator[str]:
    """Up to `count` characters of the set, starting with those that look best as filler in a reply."""
    preferred = (char for char in _PREFERRED_FILLER if contains(ranges, char))
    others = (chr(code) for low, high in ranges for code in range(low, high + 1) if chr(code) not in _PREFERRED_FILLER)
    return islice(chain(preferred, others), count)


def merge(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Sorts the ranges, and joins those that overlap or touch."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def clip(ranges: Ranges, low: int, high: int) -> Ranges:
    """The part of the set from `low` to `high`."""
    first = max(0, bisect.bisect_left(ranges, (low, 0)) - 1)
    stop = bisect.bisect_right(ranges, (high, sys.maxunicode))
    return tuple((max(start, low), min(end, high)) for start, end in ranges[first:stop] if end >= low)


def subtract(ranges: Ranges, removed: Iterable[tuple[int, int]]) -> Ranges:
    gaps = merge(removed)
    kept = []
    for start, end in ranges:
        first_gap = max(0, bisect.bisect_right(gaps, (start, sys.maxunicode)) - 1)
        for low, high in islice(gaps, first_gap, None):
            if low > end:
                break
            if start < low:
                kept.append((start, low - 1))
            start = max(start, high + 1)
        if start <= end:
            kept.append((start, end))
    return tuple(kept)


def intersect(ranges: Ranges, other: Ranges) -> Ranges:
    return subtract(ranges, subtract(ranges, other))

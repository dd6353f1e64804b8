"""Sorts a vocabulary into classes that a cursor cannot tell apart, so that the guard tries one token of each."""

import codecs
import functools
import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from surefoot.structured.regex.regex import Regex, partition
from surefoot.structured.tokens.bitmask import packed

Labels = NDArray[np.int32]


def _numbered(keys: Iterable[Hashable]) -> Labels:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int32)


def _split(spelling: bytes) -> tuple[str, bytes]:
    """The whole characters before any quote, and the rest."""
    try:
        head, used = codecs.utf_8_decode(spelling.partition(b'"')[0], "strict", False)
    except UnicodeDecodeError:
        return "", spelling
    return head, spelling[used:]


def _bytes_owed(tail: bytes) -> int:
    """For the start of one character, how many bytes it lacks; else 0."""
    if not re.fullmatch(rb"[\xc2-\xf4][\x80-\xbf]*", tail) or _split(tail) != ("", tail):
        return 0
    try:
        codecs.utf_8_decode(tail, "strict", False)
    except UnicodeDecodeError:
        return 0
    return (2 if tail[0] < 0xE0 else 3 if tail[0] < 0xF0 else 4) - len(tail)


class TokenClasses:
    def __init__(self, spellings: Sequence[bytes]) -> None:
        heads, tails = zip(*map(_split, spellings), strict=True)
        self.outside_quotes = _numbered(re.sub(rb"^[ \t\r\n]+", b" ", spelling) for spelling in spellings)
        self.owed = np.array([_bytes_owed(tail) if tail else 0 for tail in tails])
        self._tails = _numbered(tails)
        self._tails_by_size = _numbered(owed or tail for owed, tail in zip(self.owed.tolist(), tails, strict=True))
        self.by_head: dict[str, list[int]] = {}
        for token in np.flatnonzero(self.owed == 0).tolist():
            self.by_head.setdefault(heads[token], []).append(token)

        # Tokens that go on into an array or an object, from outside a string and from inside one.
        self.entering = [
            packed(np.array([re.search(pattern, spelling, re.DOTALL) is not None for spelling in spellings]))
            for pattern in (rb"[\[{]\s*\S", rb'".*[\[{]\s*\S')
        ]

        # Column j has character j of every head that long. With the longest heads first, it is a prefix of the order.
        self.longest_first = np.argsort([-len(head) for head in heads], kind="stable")
        ordered = [heads[token] for token in self.longest_first]
        lengths = np.array(list(map(len, ordered)))
        codes = np.frombuffer("".join(ordered).encode("utf-32-le"), np.uint32)
        self._alphabet, symbols = np.unique(codes, return_inverse=True)
        starts = np.cumsum(lengths) - lengths
        self._columns = [symbols[starts[lengths > column] + column] for column in range(lengths[0])]
        self.longest_head = len(self._columns)
        self._classes_of_symbols = functools.lru_cache(256)(self._symbol_classes)
        self.inside_quotes = functools.lru_cache(64)(self._inside_quotes)

    def _inside_quotes(self, regexes: tuple[Regex, ...]) -> Labels:
        """Tokens share a label if their heads lead each expression to one state, and their tails are alike."""
        states = {regexes: 0}
        table = np.full((16, len(self._alphabet)), -1, np.int32)
        current, filled = np.zeros(len(self._tails), np.int32), set[int]()
        for column in self._columns:
            active, known = current[: len(column)], list(states)
            for state in set(np.flatnonzero(np.bincount(active)).tolist()) - filled:
                filled.add(state)
                if state >= len(table):
                    table = np.resize(table, (2 * state, len(self._alphabet)))
                table[state] = self._row(known[state], states)
            active[:] = table[active, column]
        ends = np.empty_like(current)
        ends[self.longest_first] = current
        is_uniform = np.array([all(map(_takes_all_or_no_non_ascii, state)) for state in states])
        tails = np.where(is_uniform[ends], self._tails_by_size, self._tails)
        return np.unique(ends.astype(np.int64) * len(tails) + tails, return_inverse=True)[1].astype(np.int32)

    def _row(self, state: tuple[Regex, ...], states: dict[tuple[Regex, ...], int]) -> Labels:
        sets = frozenset().union(*(regex.first_sets for regex in state))
        targets = (tuple(regex.after(chr(ranges[0][0])) for regex in state) for ranges in partition(sets))
        numbers = np.array([states.setdefault(target, len(states)) for target in targets], np.int32)
        return numbers[self._classes_of_symbols(sets)]

    def _symbol_classes(self, sets: frozenset[Regex]) -> Labels:
        starts = np.array(sorted((low, at) for at, ranges in enumerate(partition(sets)) for low, _ in ranges), np.int32)
        return starts[:, 1].take(np.searchsorted(starts[:, 0], self._alphabet, side="right") - 1)


def _takes_all_or_no_non_ascii(regex: Regex) -> bool:
    return len({regex.after(chr(ranges[0][0])) for ranges in partition(regex.first_sets) if ranges[-1][1] > 0x7F}) == 1

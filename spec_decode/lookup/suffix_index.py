"""Finds earlier matches of a suffix in a text, and counts the tokens that followed them.

A text is held as a string with one character for each token, so that searching and comparing run in C.
"""

import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

MAX_MATCH_LENGTH = 24
_NGRAM_SIZES = (8, 3, 1)  # several, so that the many matches of a short suffix cannot hide a long match
_MAX_OCCURRENCES = 8  # of an n-gram that one search looks at, from the latest backwards
_MIN_VOTING_LENGTH = 0.8  # as a share of the longest match; shorter matches have no vote
_BOUNDARY = chr(0x10FFFF)  # no token has this id


def as_text(tokens: Sequence[int]) -> str:
    """Gives each token the character whose code point is its id."""
    return struct.pack(f"<{len(tokens)}I", *tokens).decode("utf-32-le", "surrogatepass")


class Continuation(NamedTuple):
    """The token that most often followed the longest matches of a suffix."""

    token: int
    match_length: int  # of the longest match that this token followed
    votes: int  # the voting matches that this token followed
    total_votes: int


class Matches(NamedTuple):
    """Where a suffix has occurred in a text."""

    text: str
    found: list[tuple[int, int]]  # each match's length and the position after it; the longest first, then the latest

    @property
    def longest(self) -> int:
        return self.found[0][0] if self.found else 0

    def continuations(self) -> Iterator[Continuation]:
        """Yields the likeliest next token, then the likeliest after that among the matches that agree, and so on."""
        text, found = self
        while found:
            min_length = _MIN_VOTING_LENGTH * found[0][0]
            votes = [text[end] for length, end in found if length >= min_length]
            winner = votes[0] if len(votes) == 1 else max(votes, key=votes.count)  # a tie goes to the first
            found = [(length + 1, end + 1) for length, end in found if text[end] == winner]
            yield Continuation(ord(winner), found[0][0] - 1, votes.count(winner), len(votes))
            found = [(length, end) for length, end in found if end < len(text) and text[end] != _BOUNDARY]


def _measure(text: str, suffix: str, ends: Iterable[int], min_length: int) -> list[tuple[int, int]]:
    """Measures how much of `suffix` lies before each of `ends`. Keeps the matches that some token follows."""
    found = []
    for end in ends:
        length = len(suffix)
        if not text.endswith(suffix, 0, end):
            length = 0
            while length < end and text[end - 1 - length] == suffix[-1 - length]:
                length += 1
        if length >= min_length and text[end] != _BOUNDARY:
            found.append((length, end))
    found.sort(reverse=True)
    return found


def search(text: str, suffix: str) -> Matches:
    """Scans a text for the matches of a suffix. It needs no index, and suits a text no longer than a context."""
    for size in _NGRAM_SIZES:
        ngram = suffix[-size:]
        ends: list[int] = []
        end = len(text)
        while len(ngram) == size and len(ends) < _MAX_OCCURRENCES and (start := text.rfind(ngram, 0, end - 1)) >= 0:
            end = start + size
            ends.append(end)
        if ends:
            return Matches(text, _measure(text, suffix, ends, size))
    return Matches(text, [])


class SuffixIndex:
    """An n-gram index by hash chains, as in LZ77: each position links to the previous one that follows the same n-gram.

    A search takes constant time. Texts are found only under the cache salt that they were added with.
    """

    def __init__(self) -> None:
        self._text = _BOUNDARY * MAX_MATCH_LENGTH  # so that every position follows an n-gram, and 0 can mean "none"
        # For each salt, from the hash of an n-gram to the latest position that follows the n-gram.
        self._latest: dict[bytes, dict[int, int]] = {}
        # For each n-gram size, from a position to the previous one in its chain.
        self._previous = {size: array("i", [0] * MAX_MATCH_LENGTH) for size in _NGRAM_SIZES}

    def __len__(self) -> int:
        return len(self._text) - MAX_MATCH_LENGTH

    def add_text(self, new_text: str, salt: bytes = b"") -> None:
        """Adds a separate text. No match spans two texts."""
        start = len(self._text)
        text = self._text = self._text + (_BOUNDARY + new_text)
        latest = self._latest.setdefault(salt, {})
        for size, previous in self._previous.items():
            for position in range(start, len(text)):
                key = hash(text[position - size : position])
                previous.append(latest.get(key, 0))
                latest[key] = position

    def search(self, suffix: str, salt: bytes = b"") -> Matches:
        latest = self._latest.get(salt, {})
        for size in _NGRAM_SIZES:
            ends: list[int] = []
            end = latest.get(hash(suffix[-size:]), 0)
            while end and len(ends) < _MAX_OCCURRENCES:
                ends.append(end)
                end = self._previous[size][end]
            if ends and (found := _measure(self._text, suffix, ends, size)):  # hashes may collide
                return Matches(self._text, found)
        return Matches(self._text, [])


class History:
    """A bounded index of earlier replies.

    An index cannot drop single texts, so there are two generations of half the capacity. When the newer is full, the
    older is dropped whole.
    """

    def __init__(self, max_tokens: int) -> None:
        self._generation_size = max_tokens // 2
        self._newer = SuffixIndex()
        self._older = SuffixIndex()

    def __len__(self) -> int:
        return len(self._newer) + len(self._older)

    def add(self, text: str, salt: bytes) -> None:
        """Adds a reply, or as much of its start as fits in one generation."""
        text = text[: max(0, self._generation_size - 1)]  # the boundary takes one place
        if not text:
            return
        if len(self._newer) + len(text) >= self._generation_size:
            self._older = self._newer
            self._newer = SuffixIndex()
        self._newer.add_text(text, salt)

    def search(self, suffix: str, salt: bytes) -> Matches:
        """Returns the matches of the generation that has the longest, or of the newer in a tie."""
        newer = self._newer.search(suffix, salt)
        if not len(self._older):
            return newer
        older = self._older.search(suffix, salt)
        return older if older.longest > newer.longest else newer

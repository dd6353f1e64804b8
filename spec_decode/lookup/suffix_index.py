"""Finds earlier matches of a suffix in a list of tokens, and counts the tokens that followed them."""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

MAX_MATCH_LENGTH = 24
_NGRAM_SIZES = (8, 3, 1)  # several, so that the many matches of a short suffix cannot hide a long match
_MAX_CHAIN_STEPS = 8  # occurrences of an n-gram that one search looks at, from the latest backwards
_MIN_VOTING_LENGTH = 0.8  # as a share of the longest match; shorter matches have no vote
_BOUNDARY = -1  # a token that matches nothing


class Continuation(NamedTuple):
    """The token that most often followed the longest matches of a suffix."""

    token: int
    match_length: int  # of the longest match that this token followed
    votes: int  # the voting matches that this token followed
    total_votes: int


class SuffixIndex:
    """An n-gram index by hash chains, as in LZ77: each position links to the previous one that follows the same n-gram.

    Time and memory are constant for each token. Tokens are found only under the cache salt that they were added with.
    """

    def __init__(self) -> None:
        # The padding ends any match before the start of the list, and lets position 0 mean "none".
        self._tokens = [_BOUNDARY] * MAX_MATCH_LENGTH
        self._salts = [b""] * MAX_MATCH_LENGTH
        # From the hash of a salt and an n-gram to the latest position that follows the n-gram.
        self._latest: dict[int, int] = {}
        # For each n-gram size, from a position to the previous one in its chain.
        self._previous = {size: array("i", [0] * MAX_MATCH_LENGTH) for size in _NGRAM_SIZES}

    def __len__(self) -> int:
        return len(self._tokens) - MAX_MATCH_LENGTH

    def extend(self, new_tokens: Sequence[int], salt: bytes = b"") -> None:
        """Continues the current text."""
        tokens = self._tokens
        latest = self._latest
        start = len(tokens)
        tokens += new_tokens
        self._salts += [salt] * len(new_tokens)
        for size, previous in self._previous.items():
            for position in range(start, len(tokens)):
                key = hash((salt, *tokens[position - size : position]))
                previous.append(latest.get(key, 0))
                latest[key] = position

    def add_text(self, tokens: Sequence[int], salt: bytes = b"") -> None:
        """Adds a separate text. No match spans two texts."""
        self.extend([_BOUNDARY, *tokens], salt)

    def find(self, suffix: Sequence[int], salt: bytes = b"") -> Continuation | None:
        """Returns the likeliest token to follow `suffix`, which has at most MAX_MATCH_LENGTH tokens."""
        for size in _NGRAM_SIZES:
            matches = list(self._matches(suffix, size, salt))
            if matches:
                return _vote(matches)
        return None

    def _matches(self, suffix: Sequence[int], ngram_size: int, salt: bytes) -> Iterator[tuple[int, int]]:
        """Yields the length and the next token of each match of at least `ngram_size` tokens, the latest first."""
        if len(suffix) < ngram_size:
            return
        tokens = self._tokens
        position = self._latest.get(hash((salt, *suffix[-ngram_size:])), 0)
        for _ in range(_MAX_CHAIN_STEPS):
            if not position:
                return
            length = 0
            while length < len(suffix) and tokens[position - 1 - length] == suffix[-1 - length]:
                length += 1
            # Hashes may collide, so the length and the salt are checked.
            if length >= ngram_size and tokens[position] != _BOUNDARY and self._salts[position] == salt:
                yield length, tokens[position]
            position = self._previous[ngram_size][position]


def _vote(matches: list[tuple[int, int]]) -> Continuation:
    """Lets the longest matches vote for their next token. A tie goes to the longer match, and then to the later."""
    matches = sorted(matches, key=lambda match: -match[0])
    longest, _ = matches[0]
    votes = [token for length, token in matches if length >= _MIN_VOTING_LENGTH * longest]
    winner = max(votes, key=votes.count)
    match_length = next(length for length, token in matches if token == winner)
    return Continuation(winner, match_length, votes.count(winner), len(votes))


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

    def add(self, tokens: Sequence[int], salt: bytes) -> None:
        """Adds a reply, or as much of its start as fits in one generation."""
        tokens = tokens[: max(0, self._generation_size - 1)]  # the boundary takes one place
        if not tokens:
            return
        if len(self._newer) + len(tokens) >= self._generation_size:
            self._older = self._newer
            self._newer = SuffixIndex()
        self._newer.add_text(tokens, salt)

    def find(self, suffix: Sequence[int], salt: bytes) -> Continuation | None:
        """Returns the continuation from the generation with the longer match, or from the newer in a tie."""
        found = (index.find(suffix, salt) for index in (self._newer, self._older) if len(index))
        return max(filter(None, found), key=lambda continuation: continuation.match_length, default=None)

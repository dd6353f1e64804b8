"""Finds earlier copies of a text's ending, and counts what followed them."""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

LONGEST_MATCH = 24
_ORDERS = (8, 3, 1)  # several, so that the many copies of a short ending cannot hide a long one
_MOST_COPIES = 8
_BOUNDARY = -1


class Sequel(NamedTuple):
    token: int
    length: int  # of the longest copy that it followed
    votes: int  # the copies about as long that it followed
    total: int  # all those copies


class SuffixIndex:
    """Hash chains, as in LZ77: each position links to the one before it that follows the same few tokens. Time and
    memory are constant for each token. A text is found only from its own scope."""

    def __init__(self) -> None:
        self._tokens = [_BOUNDARY] * LONGEST_MATCH
        self._scopes = [b""] * LONGEST_MATCH
        self._latest: dict[int, int] = {}
        self._earlier = {order: array("i", [0] * LONGEST_MATCH) for order in _ORDERS}

    def __len__(self) -> int:
        return len(self._tokens) - LONGEST_MATCH

    def extend(self, tokens: Sequence[int], scope: bytes = b"") -> None:
        own, latest, first = self._tokens, self._latest, len(self._tokens)
        own += tokens
        self._scopes += [scope] * len(tokens)
        for order, earlier in self._earlier.items():
            for at in range(first, len(own)):
                key = hash((scope, *own[at - order : at]))
                earlier.append(latest.get(key, 0))
                latest[key] = at

    def add_text(self, tokens: Sequence[int], scope: bytes = b"") -> None:
        """No match reaches from it into the text before."""
        self.extend([_BOUNDARY, *tokens], scope)

    def sequel(self, ending: Sequence[int], scope: bytes = b"") -> Sequel | None:
        """`ending` is at most LONGEST_MATCH tokens. A tie goes to the longer copy, and then to the later."""
        for order in _ORDERS:
            if copies := list(self._copies(ending, order, scope)):
                longest = max(length for length, _ in copies)
                copies.sort(key=lambda copy: -copy[0])
                tokens = [token for length, token in copies if length >= 0.8 * longest]
                token = max(tokens, key=tokens.count)
                length = next(length for length, other in copies if other == token)
                return Sequel(token, length, tokens.count(token), len(tokens))
        return None

    def _copies(self, ending: Sequence[int], order: int, scope: bytes) -> Iterator[tuple[int, int]]:
        tokens, at = self._tokens, self._latest.get(hash((scope, *ending[-order:])), 0)
        for _ in range(_MOST_COPIES if order <= len(ending) else 0):
            if not at:
                return
            length = 0
            while length < len(ending) and tokens[at - 1 - length] == ending[-1 - length]:
                length += 1
            if length >= order and tokens[at] != _BOUNDARY and self._scopes[at] == scope:  # hashes may collide
                yield length, tokens[at]
            at = self._earlier[order][at]


class History:
    """Earlier replies, in two generations. The older is dropped whole, so at most `capacity` tokens are held."""

    def __init__(self, capacity: int) -> None:
        self._half = capacity // 2
        self._newer, self._older = SuffixIndex(), SuffixIndex()

    def __len__(self) -> int:
        return len(self._newer) + len(self._older)

    def add(self, tokens: Sequence[int], scope: bytes) -> None:
        if tokens := tokens[: max(0, self._half - 1)]:
            if len(self._newer) + len(tokens) >= self._half:
                self._newer, self._older = SuffixIndex(), self._newer
            self._newer.add_text(tokens, scope)

    def sequel(self, ending: Sequence[int], scope: bytes) -> Sequel | None:
        sequels = (index.sequel(ending, scope) for index in (self._newer, self._older) if len(index))
        return max(filter(None, sequels), key=lambda sequel: sequel.length, default=None)

"""Finds the tokens that go on along a source, and those that may end a quote."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

_USUAL_TOKEN_BYTES = 24


class TokensAlong(NamedTuple):
    """The tokens that fit the start of some texts."""

    inside: list[int]  # those that a text starts with
    stems: list[bytes]  # the starts of a text, if some token has a quotation mark after them


class TokenTable:
    """Every start of a token, for one vocabulary."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self.widths = (_USUAL_TOKEN_BYTES, max(map(len, token_bytes)) + 1)
        """The lengths of text to try in turn, until `along` can decide. The last is always enough."""
        self.closing: dict[bytes, list[tuple[int, bytes]]] = {}
        """By the text before a quotation mark: each token that has one there, with its text after it."""
        self._by_start: dict[bytes, tuple[int, ...]] = {}
        for token, data in enumerate(token_bytes):
            if data:
                self._by_start[data] = (*self._by_start.get(data, ()), token)
            for end in range(len(data) - 1, 0, -1):
                if data[:end] in self._by_start:
                    break
                self._by_start[data[:end]] = ()
            mark = data.find(b'"')
            while mark >= 0:
                self.closing.setdefault(data[:mark], []).append((token, data[mark + 1 :]))
                mark = data.find(b'"', mark + 1)

    def along(self, texts: Iterable[bytes], width: int) -> TokensAlong | None:
        """The tokens for texts that were cut at `width` bytes. None if a token may reach past such a cut."""
        by_start = self._by_start
        found: dict[bytes, tuple[int, ...]] = {b"": ()}
        for text in texts:
            for end in range(1, len(text) + 1):
                start = text[:end]
                tokens = by_start.get(start)
                if tokens is None:
                    break
                if end == width:
                    return None
                found[start] = tokens
        inside = [token for tokens in found.values() for token in tokens]
        return TokensAlong(inside, [start for start in found if start in self.closing])

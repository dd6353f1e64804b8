"""Finds tokens by their text, or by how it starts."""

import functools
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from surefoot.structured.tokens.bitmask import Mask, packed

_CACHED_PATTERNS = 64


class TokenIndex:
    """A vocabulary's texts in sorted order, which can be walked like a trie. Several tokens may have one text."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes
        self._ids: defaultdict[bytes, list[int]] = defaultdict(list)
        for token, raw in enumerate(token_bytes):
            if raw:
                self._ids[raw].append(token)
        self._texts = sorted(self._ids)
        self.containing = functools.lru_cache(_CACHED_PATTERNS)(self._containing)

    def with_text(self, text: bytes) -> Sequence[int]:
        return self._ids.get(text, ())

    def any_starts_with(self, start: bytes) -> bool:
        index = bisect_left(self._texts, start)
        return index < len(self._texts) and self._texts[index].startswith(start)

    def starting_with(self, start: bytes) -> Iterator[int]:
        texts = self._texts
        index = bisect_left(texts, start)
        while index < len(texts) and texts[index].startswith(start):
            yield from self._ids[texts[index]]
            index += 1

    def along(self, text: bytes) -> Iterator[int]:
        """The tokens that the text starts with, and those that start with the text."""
        for end in range(1, len(text)):
            yield from self.with_text(text[:end])
        yield from self.starting_with(text)

    def extensions(self, start: bytes) -> Iterator[bytes]:
        """The texts of one byte more than `start` that some token starts with."""
        texts = self._texts
        index = bisect_left(texts, start + b"\x00")
        while index < len(texts) and texts[index].startswith(start):
            longer = texts[index][: len(start) + 1]
            yield longer
            if longer[-1] == 0xFF:
                return
            index = bisect_left(texts, start + bytes([longer[-1] + 1]), index)

    def matching(self, pattern: bytes) -> Mask:
        """The tokens whose text starts with a match."""
        match = re.compile(pattern, re.DOTALL).match
        return packed(np.array([match(raw) is not None for raw in self._token_bytes]))

    def _containing(self, pattern: re.Pattern[bytes]) -> list[int]:
        return [token for text in filter(pattern.search, self._texts) for token in self._ids[text]]

"""Spells text in as few tokens as it can."""

import functools
from collections.abc import Mapping

_CHUNK = 128
_LONGEST_TOKEN = 32  # longer ones are rare, and are done without


class MinimalTokenizer:
    """Text is cut into chunks from its end. That bounds the work, and what is left after a spelling's first token
    still takes one token fewer."""

    def __init__(self, ids: Mapping[bytes, int], banned: frozenset[int], allowed: frozenset[int] | None) -> None:
        self._ids, self._banned, self._allowed = ids, banned, allowed
        self._single_bytes = bytes(byte for byte in range(256) if self._id(bytes([byte])) is not None)
        self._chunk = functools.lru_cache(16384)(self._fewest)

    def _id(self, spelling: bytes) -> int | None:
        token = self._ids.get(spelling)
        return None if token in self._banned or (self._allowed is not None and token not in self._allowed) else token

    def tokens(self, text: bytes) -> list[int] | None:
        """None if no tokens spell it."""
        tokens: list[int] = []
        for end in range((len(text) - 1) % _CHUNK + 1, len(text) + 1, _CHUNK):
            if (chunk := self._chunk(text[max(0, end - _CHUNK) : end])) is None:
                return None
            tokens += chunk
        return tokens

    def fits(self, text: bytes, count: int) -> bool:
        if len(text) <= count and not text.translate(None, self._single_bytes):
            return True
        return (
            len(text) <= count * _LONGEST_TOKEN and (tokens := self.tokens(text)) is not None and len(tokens) <= count
        )

    def _fewest(self, text: bytes) -> tuple[int, ...] | None:
        """What follows the first token has mostly been spelt before, as endings differ only near their start."""
        best: tuple[int, ...] | None = None if text else ()
        for end in range(min(len(text), _LONGEST_TOKEN), 0, -1):
            if (token := self._id(text[:end])) is not None and (rest := self._chunk(text[end:])) is not None:
                best = (token, *rest) if best is None or len(rest) + 1 < len(best) else best
        return best

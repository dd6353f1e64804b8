"""Encodes text in as few tokens as possible, whatever the model's own tokenizer would do."""

import functools
from collections.abc import Mapping

from surefoot.structured.work_limit import checkpoint

_CHUNK_BYTES = 128
_MAX_TOKEN_BYTES = 32  # longer tokens are rare, and are not used
_CACHED_CHUNKS = 16384


class MinimalTokenizer:
    """Finds the shortest encoding of a text, using only tokens that are allowed and not banned.

    A long text is encoded in chunks, which bounds the work. The chunks are counted from the end of the text, so that
    what is left after an encoding's first token still takes exactly one token fewer.
    """

    def __init__(self, token_ids: Mapping[bytes, int], banned: frozenset[int], allowed: frozenset[int] | None) -> None:
        self._token_ids = token_ids
        self._banned = banned
        self._allowed = allowed
        self._bytes_with_a_token = bytes(byte for byte in range(256) if self._usable_token(bytes([byte])) is not None)
        self._encode_chunk = functools.lru_cache(_CACHED_CHUNKS)(self._shortest_encoding)

    def encode(self, text: bytes) -> list[int] | None:
        """Returns None if the usable tokens cannot spell the text."""
        tokens: list[int] = []
        first_chunk_end = (len(text) - 1) % _CHUNK_BYTES + 1
        for end in range(first_chunk_end, len(text) + 1, _CHUNK_BYTES):
            chunk_tokens = self._encode_chunk(text[max(0, end - _CHUNK_BYTES) : end])
            if chunk_tokens is None:
                return None
            tokens += chunk_tokens
        return tokens

    def fits(self, text: bytes, max_tokens: int) -> bool:
        """Whether the text can be encoded in at most `max_tokens` tokens."""
        if len(text) <= max_tokens and not text.translate(None, self._bytes_with_a_token):
            return True  # even at one token for each byte
        if len(text) > max_tokens * _MAX_TOKEN_BYTES:
            return False
        tokens = self.encode(text)
        return tokens is not None and len(tokens) <= max_tokens

    def _usable_token(self, text: bytes) -> int | None:
        token = self._token_ids.get(text)
        if token in self._banned or (self._allowed is not None and token not in self._allowed):
            return None
        return token

    def _shortest_encoding(self, text: bytes) -> tuple[int, ...] | None:
        """Tries each first token, and encodes the rest through the cache.

        The rest is usually cached already: the texts that close a reply differ only near their start.
        """
        if not text:
            return ()
        checkpoint()
        best: tuple[int, ...] | None = None
        for end in range(min(len(text), _MAX_TOKEN_BYTES), 0, -1):
            token = self._usable_token(text[:end])
            if token is None:
                continue
            rest = self._encode_chunk(text[end:])
            if rest is not None and (best is None or len(rest) + 1 < len(best)):
                best = (token, *rest)
        return best

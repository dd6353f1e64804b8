"""Encodes text in as few tokens as possible, whatever the model's own tokenizer would do."""

import functools
import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence

from surefoot.structured.work_limit import checkpoint

_CHUNK_BYTES = 128
_MAX_TOKEN_BYTES = 32  # longer tokens are rare, and are not used
_FIRST_WINDOW_BYTES = 4  # which doubles up to `_MAX_TOKEN_BYTES` while some token starts with it
_CACHED_CHUNKS = 16384


class MinimalTokenizer:
    """Finds the shortest encoding of a text, using only tokens that are allowed and not banned.

    A long text is encoded in chunks, which bounds the work. The chunks are counted from the end of the text, so that
    what is left after an encoding's first token still takes exactly one token fewer.
    """

    def __init__(
        self,
        token_ids: Mapping[bytes, int],
        sorted_tokens: Callable[[], Sequence[bytes]],
        banned: frozenset[int],
        allowed: frozenset[int] | None,
    ) -> None:
        """`sorted_tokens` gives the keys of `token_ids` in order. Most requests never need them."""
        self._token_ids = token_ids
        self._sorted_tokens = sorted_tokens
        self._banned = banned
        self._allowed = allowed
        self._bytes_with_a_token = bytes(byte for byte in range(256) if self._usable_token(bytes([byte])) is not None)
        self._encode_chunk = functools.lru_cache(_CACHED_CHUNKS)(self._shortest_encoding)
        self._count_chunk = functools.lru_cache(_CACHED_CHUNKS)(self._count_tokens)
        self._tokens_in = functools.lru_cache(_CACHED_CHUNKS)(self._compute_tokens_in)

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
        head_end = (len(text) - 1) % _CHUNK_BYTES + 1
        head = self._encode_chunk(text[:head_end])
        chunks = [text[start : start + _CHUNK_BYTES] for start in range(head_end, len(text), _CHUNK_BYTES)]
        return head is not None and len(head) + sum(map(self._count_chunk, chunks)) <= max_tokens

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
        for length, token in self._first_tokens(text, 0):
            rest = self._encode_chunk(text[length:])
            if rest is not None and (best is None or len(rest) < len(best)):  # a tie goes to the longer token
                best = (token, *rest)
        return best

    def _count_tokens(self, chunk: bytes) -> float:
        """The length of the chunk's shortest encoding, or infinity. It leaves no suffixes in a cache.

        A text that has lost a part in its middle has all new chunks before there, and they share no suffix.
        """
        checkpoint()
        counts = [math.inf] * len(chunk) + [0]  # by the position where the rest starts
        for start in reversed(range(len(chunk))):
            for length, _ in self._first_tokens(chunk, start):
                if counts[start + length] < counts[start]:
                    counts[start] = counts[start + length] + 1
        return counts[0]

    def _first_tokens(self, text: bytes, start: int) -> Sequence[tuple[int, int]]:
        """The length and id of each usable token that fits the text at `start`, shortest first."""
        width = _FIRST_WINDOW_BYTES
        while True:
            tokens, may_go_on = self._tokens_in(text[start : start + width])
            if not may_go_on or width >= _MAX_TOKEN_BYTES or start + width >= len(text):
                return tokens
            width *= 2

    def _compute_tokens_in(self, window: bytes) -> tuple[Sequence[tuple[int, int]], bool]:
        """The usable tokens that the window starts with, and whether any token starts with the whole window."""
        heads = ((length, self._usable_token(window[:length])) for length in range(1, len(window) + 1))
        sorted_tokens = self._sorted_tokens()
        index = bisect_right(sorted_tokens, window)
        may_go_on = index < len(sorted_tokens) and sorted_tokens[index].startswith(window)
        return [(length, token) for length, token in heads if token is not None], may_go_on

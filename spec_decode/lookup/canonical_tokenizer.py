"""Tokenizes text as the model would write it.

A text has many tokenizations, and a model nearly always writes the canonical one, which its tokenizer gives. A draft
with the right text in other tokens is rejected.
"""

import functools
from collections.abc import Callable, Sequence

from surefoot.structured.tokens.vocabulary import Vocabulary

# Some tokenizers put a space before a text. This prefix takes that space, and merges with nothing after it.
_DUMMY_PREFIX = "\x01"
_FIRST_TOKEN_CACHE_SIZE = 8192


class CanonicalTokenizer:
    """Wraps the model's tokenizer, to tokenize bytes that lie in the middle of a text."""

    def __init__(self, encode: Callable[[str], Sequence[int]], vocabulary: Vocabulary) -> None:
        self._encode = encode
        self._vocabulary = vocabulary
        self.token_bytes = vocabulary.token_bytes
        self.first_token = functools.lru_cache(_FIRST_TOKEN_CACHE_SIZE)(self._first_token)

    def tokens(self, text: bytes) -> Sequence[int]:
        """Returns tokens whose bytes are exactly `text`.

        Where the tokenizer's tokens have other bytes, falls back on the fewest tokens that fit, and then on none.
        """
        tokens = self._encode(_DUMMY_PREFIX + text.decode(errors="ignore"))
        token_bytes = self.token_bytes
        # Leave out the prefix's tokens, by taking tokens from the end until they cover the text.
        start = len(tokens)
        uncovered = len(text)
        while start and uncovered > 0 and tokens[start - 1] < len(token_bytes):
            start -= 1
            uncovered -= len(token_bytes[tokens[start]])
        if b"".join(token_bytes[token] for token in tokens[start:]) == text:
            return tokens[start:]
        return self._vocabulary.minimal_tokenizer().encode(text) or ()

    def _first_token(self, text: bytes) -> int | None:
        return next(iter(self.tokens(text)), None)

"""Tokenizes text as the model would write it.

A text has many tokenizations, and a model nearly always writes the canonical one, which its tokenizer gives. A draft
with the right text in other tokens is rejected.
"""

import functools
from collections.abc import Callable, Sequence

from surefoot.structured.tokens.vocabulary import Vocabulary

# Some tokenizers put a space before a text. This prefix takes that space, and merges with nothing after it.
_DUMMY_PREFIX = "\x01"
_CACHED_TEXTS = 8192
_MAX_CACHED_BYTES = 256


class CanonicalTokenizer:
    """Wraps the model's tokenizer, to tokenize bytes that lie in the middle of a text."""

    def __init__(self, encode: Callable[[str], Sequence[int]], vocabulary: Vocabulary) -> None:
        self._encode = encode
        self.vocabulary = vocabulary
        self.token_bytes = vocabulary.token_bytes
        self._cached_tokens = functools.lru_cache(_CACHED_TEXTS)(self._tokenize)

    def tokens(self, text: bytes) -> Sequence[int]:
        """Returns tokens whose bytes are exactly `text`.

        Where the tokenizer's tokens have other bytes, falls back on the fewest tokens that fit, and then on none.
        """
        return self._cached_tokens(text) if len(text) <= _MAX_CACHED_BYTES else self._tokenize(text)

    def first_token(self, text: bytes) -> int | None:
        return next(iter(self.tokens(text)), None)

    def _tokenize(self, text: bytes) -> Sequence[int]:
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
        return self.vocabulary.minimal_tokenizer().encode(text) or ()

"""Text has many tokenisations, and a model nearly always writes the one that its tokenizer gives."""

import functools
from collections.abc import Callable, Sequence

from surefoot.structured.tokens.vocabulary import Vocabulary

# Some tokenizers put a space before a text. This takes it, and merges with nothing.
_LEAD = "\x01"


class CanonicalTokenizer:
    def __init__(self, encode: Callable[[str], Sequence[int]], vocabulary: Vocabulary) -> None:
        self._encode, self._vocabulary = encode, vocabulary
        self.token_bytes = vocabulary.token_bytes
        self.first_token = functools.lru_cache(8192)(self._first_token)

    def tokens(self, text: bytes) -> Sequence[int]:
        """As they would be in mid-text. Where the tokenizer's own do not spell it, the fewest that do, or none."""
        tokens, spellings = self._encode(_LEAD + text.decode(errors="ignore")), self.token_bytes
        first, left = len(tokens), len(text)
        while first and left > 0 and tokens[first - 1] < len(spellings):
            first -= 1
            left -= len(spellings[tokens[first]])
        if b"".join(spellings[token] for token in tokens[first:]) == text:
            return tokens[first:]
        return self._vocabulary.minimal_tokenizer().tokens(text) or ()

    def _first_token(self, text: bytes) -> int | None:
        return next(iter(self.tokens(text)), None)

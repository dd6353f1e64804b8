"""The bytes that each token stands for. Grammars and output text both read them here, so they cannot disagree."""

import functools
import hashlib
import json
import pickle
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

from surefoot.structured.guard.tokens import TokenClasses
from surefoot.structured.roles import role_masks
from surefoot.structured.tokens.bitmask import Mask
from surefoot.structured.tokens.minimal_tokenizer import MinimalTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Vocabulary:
    def __init__(self, token_bytes: Sequence[bytes], special_ids: frozenset[int] = frozenset()) -> None:
        self.size = len(token_bytes)
        self.token_bytes, self.special_ids = token_bytes, special_ids
        self._variant = functools.lru_cache(4)(functools.partial(Vocabulary, token_bytes))
        self._spellers: dict[tuple[frozenset[int], frozenset[int] | None], MinimalTokenizer] = {}

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase", size: int) -> Self:
        """`size` is the width of the logits. An id below it that has no token has no bytes."""
        import xgrammar  # which imports torch, and a worker process should not have to

        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=size, stop_token_ids=[0])
        token_bytes = list(info.decoded_vocab)
        if info.vocab_type == xgrammar.VocabType.RAW:
            token_bytes = [_as_decoded(tokenizer, token) if raw else b"" for token, raw in enumerate(token_bytes)]
        added = tokenizer.added_tokens_decoder
        for token, entry in added.items():
            if token < size:
                token_bytes[token] = entry.content.encode()
        return cls(token_bytes, frozenset(tokenizer.all_special_ids) | {t for t in added if added[t].special})

    @classmethod
    def of_bytes(cls) -> Self:
        """For checking a constraint with no model at hand."""
        return cls([bytes([byte]) for byte in range(256)])

    def revealing(self, tag: str) -> "Vocabulary":
        """In which the special tokens that a structural tag's JSON text names are ordinary."""
        names = {
            t: json.dumps(self.token_bytes[t].decode(errors="replace"))[1:-1] for t in self.special_ids if t < self.size
        }
        named = {token for token, name in names.items() if name in tag}
        return self._variant(self.special_ids - named) if named else self

    @cached_property
    def spellings(self) -> list[bytes]:
        """As grammars see them. A token without bytes is never allowed, which keeps special tokens out."""
        return [b"" if token in self.special_ids else raw for token, raw in enumerate(self.token_bytes)]

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(pickle.dumps(self.spellings)).digest()

    @cached_property
    def classes(self) -> TokenClasses:
        return TokenClasses(self.spellings)

    @cached_property
    def role_masks(self) -> Mask:
        return role_masks(self.spellings)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {spelling: token for token, spelling in enumerate(self.spellings) if spelling}

    def minimal_tokenizer(
        self, banned: frozenset[int] = frozenset(), allowed: frozenset[int] | None = None
    ) -> MinimalTokenizer:
        key = banned, allowed
        if (minimal_tokenizer := self._spellers.get(key)) is None:
            if len(self._spellers) >= 8:
                self._spellers.clear()
            minimal_tokenizer = self._spellers[key] = MinimalTokenizer(self._ids, banned, allowed)
        return minimal_tokenizer


def _as_decoded(tokenizer: "PreTrainedTokenizerBase", token: int) -> bytes:
    """What a token adds in mid-text, for tokenizers whose entries are not spelt in bytes."""
    once, twice = (str(tokenizer.decode([token] * count, clean_up_tokenization_spaces=False)) for count in (1, 2))
    return twice[len(once) :].encode()

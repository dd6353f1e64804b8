"""The bytes that each token stands for. Grammars and the detokenizer both read them here, so they cannot disagree."""

import functools
import hashlib
import json
import pickle
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

from surefoot.structured.guard.token_classes import TokenClasses
from surefoot.structured.matching.roles import role_masks
from surefoot.structured.quotes.token_table import TokenTable
from surefoot.structured.tokens.bitmask import Mask
from surefoot.structured.tokens.minimal_tokenizer import MinimalTokenizer
from surefoot.structured.tokens.spaced_tokens import SpacedTokens
from surefoot.structured.tokens.token_index import TokenIndex

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CACHED_VARIANTS = 4
_CACHED_MINIMAL_TOKENIZERS = 8


class Vocabulary:
    """A model's tokens as bytes, with the tables that are derived from them on first use."""

    def __init__(
        self, token_bytes: Sequence[bytes], special_ids: frozenset[int] = frozenset(), adds_leading_space: bool = False
    ) -> None:
        """`adds_leading_space` is for a tokenizer that puts a space before a text, as SentencePiece does."""
        self.size = len(token_bytes)
        self.token_bytes = token_bytes
        self.special_ids = special_ids
        self.adds_leading_space = adds_leading_space
        variant = functools.partial(Vocabulary, token_bytes, adds_leading_space=adds_leading_space)
        self._with_special_ids = functools.lru_cache(_CACHED_VARIANTS)(variant)
        self._minimal_tokenizers: dict[tuple[frozenset[int], frozenset[int] | None], MinimalTokenizer] = {}

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase", size: int) -> Self:
        """Reads a tokenizer's vocabulary. `size` is the width of the logits; an id with no token gets no bytes."""
        import xgrammar  # not at the top: it imports torch, which a compile worker should not have to

        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=size, stop_token_ids=[0])
        token_bytes = list(info.decoded_vocab)
        if info.vocab_type == xgrammar.VocabType.RAW:
            token_bytes = [_decoded_bytes(tokenizer, token) if raw else b"" for token, raw in enumerate(token_bytes)]
        special_ids = set(tokenizer.all_special_ids)
        for token, added in tokenizer.added_tokens_decoder.items():
            if token < size:
                token_bytes[token] = added.content.encode()
            if added.special:
                special_ids.add(token)
        return cls(token_bytes, frozenset(special_ids), _adds_leading_space(tokenizer, token_bytes))

    @classmethod
    def of_single_bytes(cls) -> Self:
        """One token for each byte, for checking a constraint without a model."""
        return cls([bytes([byte]) for byte in range(256)])

    def with_special_tokens_in(self, json_text: str) -> "Vocabulary":
        """This vocabulary, with the special tokens that occur in `json_text` made ordinary so that a grammar can
        allow them. The text is that of a structural tag or a tool call format."""
        named = set()
        for token in self.special_ids:
            if token < self.size:
                escaped = json.dumps(self.token_bytes[token].decode(errors="replace"))[1:-1]
                if escaped in json_text:
                    named.add(token)
        return self._with_special_ids(self.special_ids - named) if named else self

    @cached_property
    def grammar_bytes(self) -> list[bytes]:
        """`token_bytes` as grammars see it: special tokens are empty, and an empty token is never allowed."""
        return [b"" if token in self.special_ids else raw for token, raw in enumerate(self.token_bytes)]

    @cached_property
    def digest(self) -> bytes:
        """Identifies `grammar_bytes`, which is all that a backend knows of the vocabulary."""
        return hashlib.sha256(pickle.dumps(self.grammar_bytes)).digest()

    @cached_property
    def classes(self) -> TokenClasses:
        """The groups of tokens that the guard treats alike."""
        return TokenClasses(self.grammar_bytes)

    @cached_property
    def token_table(self) -> TokenTable:
        """Finds the tokens that go on with a quote."""
        return TokenTable(self.grammar_bytes)

    @cached_property
    def role_masks(self) -> Mask:
        """[roles, words]: for each `Role`, the tokens that penalties apply to."""
        return role_masks(self.grammar_bytes)

    @cached_property
    def _token_ids(self) -> dict[bytes, int]:
        return {raw: token for token, raw in enumerate(self.grammar_bytes) if raw}

    @cached_property
    def _sorted_tokens(self) -> list[bytes]:
        return sorted(self._token_ids)

    @cached_property
    def index(self) -> TokenIndex:
        """Finds tokens by their text, special ones included."""
        return TokenIndex(self.token_bytes)

    @cached_property
    def spaced_tokens(self) -> SpacedTokens:
        """The tokens that start with a space."""
        return SpacedTokens.of(self.grammar_bytes, self._token_ids)

    def minimal_tokenizer(
        self, banned: frozenset[int] = frozenset(), allowed: frozenset[int] | None = None
    ) -> MinimalTokenizer:
        """The tokenizer for these limits. It is shared, so that requests with the same limits share its cache."""
        tokenizer = self._minimal_tokenizers.get((banned, allowed))
        if tokenizer is None:
            if len(self._minimal_tokenizers) >= _CACHED_MINIMAL_TOKENIZERS:
                self._minimal_tokenizers.clear()
            tokenizer = MinimalTokenizer(self._token_ids, lambda: self._sorted_tokens, banned, allowed)
            self._minimal_tokenizers[banned, allowed] = tokenizer
        return tokenizer


def _adds_leading_space(tokenizer: "PreTrainedTokenizerBase", token_bytes: Sequence[bytes]) -> bool:
    """Whether the tokenizer puts a space before a text as it encodes, or takes one off as it decodes."""
    for text in ("a", " a"):
        tokens = tokenizer.encode(text, add_special_tokens=False)
        spelt = b"".join(token_bytes[token] for token in tokens if token < len(token_bytes))
        decoded = str(tokenizer.decode(tokens))
        if spelt.startswith(b" ") and not (text.startswith(" ") and decoded.startswith(" ")):
            return True
    return False


def _decoded_bytes(tokenizer: "PreTrainedTokenizerBase", token: int) -> bytes:
    """What a token adds in the middle of a text, for tokenizers whose entries are not stored as bytes."""
    once = str(tokenizer.decode([token], clean_up_tokenization_spaces=False))
    twice = str(tokenizer.decode([token, token], clean_up_tokenization_spaces=False))
    return twice[len(once) :].encode()

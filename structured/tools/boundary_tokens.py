"""Finds the few tokens that cross from one phase of a reply with tool calls into the next."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from surefoot.structured.matching.roles import JsonScanner
from surefoot.structured.tokens.bitmask import Mask, allowed_tokens, packed
from surefoot.structured.tokens.marker import Marker
from surefoot.structured.tokens.token_index import TokenIndex
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.tools.fixed_text import ID_BYTES, MAX_ID_BYTES, Position
from surefoot.structured.tools.formats import CallFormat, mention_pattern

_CACHED_JSON_POSITIONS = 256
_ID_BYTE = b"[%s]" % re.escape(ID_BYTES)


class Candidate(NamedTuple):
    """Stands for the tokens with a text, which a mask must try."""

    text: bytes
    with_longer: bool  # it also stands for those that start with the text


class BoundaryTokens:
    """Indexes of a vocabulary for `CallRecognizer`. Requests with the same vocabulary and format share them.

    `markup_tokens` are the model's special tokens that the format uses, and that are ordinary in `vocabulary`.
    """

    def __init__(self, vocabulary: Vocabulary, call_format: CallFormat, markup_tokens: frozenset[int]) -> None:
        token_bytes = vocabulary.grammar_bytes
        trigger = (call_format.trigger or "").encode()
        self.vocabulary = vocabulary
        self.markup_tokens = markup_tokens
        self.index = TokenIndex(token_bytes)
        self.free_text_mask = self.index.matching(b".")
        self.any_token_mask = packed(np.array([bool(raw) for raw in vocabulary.token_bytes]))
        self._trigger = Marker(trigger, token_bytes) if trigger else None
        self.has_special_trigger = not markup_tokens.isdisjoint(self.index.with_text(trigger))
        self.mention_masks = {
            b"": self.index.matching(mention_pattern(call_format).pattern),
            b" ": self.index.matching(b"[A-Za-z]"),
        }
        """By the whitespace after the trigger: the tokens that make it a mention."""
        self.past_arguments = functools.lru_cache(_CACHED_JSON_POSITIONS)(self._past_arguments)
        self._with_inner_brace = {token: raw for token, raw in enumerate(token_bytes) if b"}" in raw[:-1]}

    def along_fixed_text(self, position: Position, written: bytes = b"") -> Iterator[Candidate]:
        """The texts that go on with the fixed text, up to any place past which only the reader can judge."""
        if position.node.has_id and not written:
            yield from self.whole_texts(self._leaving_an_id)
        for byte, following in position.steps():
            text = written + bytes([byte])
            if self.index.any_starts_with(text):
                node = following.node
                commits = (node.is_optional, node.is_sure) != (position.node.is_optional, position.node.is_sure)
                is_boundary = commits or node.ends_prefix or node.has_id
                yield Candidate(text, is_boundary)
                if not is_boundary:
                    yield from self.along_fixed_text(following, text)

    def past_trigger(self, partial: bytes) -> Iterator[Candidate]:
        """The tokens that complete the trigger and go on. `partial` is its start, which the text so far ends with."""
        return self.whole_texts(() if self._trigger is None else self._trigger.crossing_tokens(partial))

    def ending_trigger(self, trigger: bytes) -> Iterator[Candidate]:
        """The tokens that may end just where the trigger does."""
        yield from (Candidate(trigger[start:], False) for start in range(1, len(trigger)))
        yield from self.whole_texts(self.index.containing(re.compile(re.escape(trigger) + rb"\Z")))

    def whole_texts(self, tokens: Iterable[int]) -> Iterator[Candidate]:
        return (Candidate(self.vocabulary.grammar_bytes[token], False) for token in tokens)

    def within_id(self, position: Position) -> Mask:
        """The tokens that fit wholly in the rest of a call's id."""
        return packed(self._id_lengths <= MAX_ID_BYTES - position.id_length)

    @functools.cached_property
    def _id_lengths(self) -> np.ndarray:
        """[vocab]: the length of each token that is all id bytes, and infinity for the others."""
        is_id = re.compile(_ID_BYTE + b"+").fullmatch
        return np.array([len(raw) if is_id(raw) else np.inf for raw in self.vocabulary.grammar_bytes])

    @functools.cached_property
    def _leaving_an_id(self) -> list[int]:
        return allowed_tokens(self.index.matching(_ID_BYTE + rb"++[\x00-\x7f]"))

    def _past_arguments(self, json: JsonScanner) -> tuple[Mask, dict[bytes, list[int]]]:
        """The tokens that close the outermost object and go on: as a mask, and grouped by the bytes that follow."""
        flags = np.zeros(self.vocabulary.size, np.bool_)
        by_rest = defaultdict(list)
        for token, raw in self._with_inner_brace.items():
            if raw.count(b"}") + raw.count(b"]") < len(json.brackets):
                continue
            _, num_read = json.until_closed(raw)
            if num_read < len(raw):
                flags[token] = True
                by_rest[raw[num_read:]].append(token)
        return packed(flags), by_rest

"""Finds the few tokens that cross from one phase of a reply with tool calls into the next."""

import functools
from collections import defaultdict

import numpy as np

from surefoot.structured.matching.roles import JsonScanner
from surefoot.structured.tokens.bitmask import Mask, packed
from surefoot.structured.tokens.marker import Marker
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.tools.reader import CallReader
from surefoot.structured.tools.syntax import starting_with

_CACHED_JSON_POSITIONS = 256


class BoundaryTokens:
    """Indexes of a vocabulary for `CallRecognizer`. Requests with the same vocabulary and trigger share them."""

    def __init__(self, vocabulary: Vocabulary, trigger: bytes) -> None:
        token_bytes = vocabulary.grammar_bytes
        self.vocabulary = vocabulary
        self.free_text_mask = packed(np.array([bool(raw) for raw in token_bytes]))
        self.trigger = Marker(trigger, token_bytes) if trigger else None
        self.past_arguments = functools.lru_cache(_CACHED_JSON_POSITIONS)(self._past_arguments)
        self._token_ids: defaultdict[bytes, list[int]] = defaultdict(list)
        for token, raw in enumerate(token_bytes):
            self._token_ids[raw].append(token)
        self._sorted_bytes = sorted(self._token_ids)
        self._max_token_bytes = max(map(len, token_bytes))
        self._with_inner_brace = {token: raw for token, raw in enumerate(token_bytes) if b"}" in raw[:-1]}

    def along_fixed_text(self, reader: CallReader) -> set[int]:
        """The tokens that continue one of the fixed texts that the reader expects, or that finish it and go on."""
        start = len(reader.partial)
        fixed_texts = starting_with(reader.partial, reader.expected.sorted)
        rests = {text[start : start + self._max_token_bytes] for text in fixed_texts} - {b""}
        texts = {rest[:end] for rest in rests for end in range(1, len(rest))}
        texts.update(text for rest in rests for text in starting_with(rest, self._sorted_bytes))
        return {token for text in texts for token in self._token_ids.get(text, ())}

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

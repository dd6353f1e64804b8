"""Finds the few tokens that cross from one part of a reply with tool calls into the next."""

import functools
from collections import defaultdict

import numpy as np

from surefoot.structured.reasoning_end import ReasoningEnd
from surefoot.structured.roles import Scanner
from surefoot.structured.tokens.bitmask import Mask, packed
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.tools.reader import CallReader, starting_with


class CallTokens:
    def __init__(self, vocabulary: Vocabulary, trigger: bytes) -> None:
        spellings = vocabulary.grammar_bytes
        self.vocabulary = vocabulary
        self.text = packed(np.array([bool(spelling) for spelling in spellings]))
        self.trigger = ReasoningEnd(trigger, spellings, ()) if trigger else None
        self._ids: defaultdict[bytes, list[int]] = defaultdict(list)
        for token, spelling in enumerate(spellings):
            self._ids[spelling].append(token)
        self._ordered, self._longest = sorted(self._ids), max(map(len, spellings))
        self._braced = {token: spelling for token, spelling in enumerate(spellings) if b"}" in spelling[:-1]}
        self.past_arguments = functools.lru_cache(256)(self._past_arguments)

    def along_heads(self, reader: CallReader) -> set[int]:
        """Those that spell more of a head, or all the rest of it and more."""
        held = reader.held
        rests = {head[len(held) :][: self._longest] for head in starting_with(held, reader.heads.ordered)} - {b""}
        texts = {rest[:end] for rest in rests for end in range(1, len(rest))}
        texts.update(text for rest in rests for text in starting_with(rest, self._ordered))
        return {token for text in texts for token in self._ids.get(text, ())}

    def _past_arguments(self, json: Scanner) -> tuple[Mask, dict[bytes, list[int]]]:
        """Those that close the outermost object and go on: as a mask, and by what they go on with."""
        flags, by_rest = np.zeros(self.vocabulary.size, np.bool_), defaultdict(list)
        for token, spelling in self._braced.items():
            if spelling.count(b"}") + spelling.count(b"]") >= len(json.brackets):
                _, end = json.until_closed(spelling)
                if end < len(spelling):
                    flags[token] = True
                    by_rest[spelling[end:]].append(token)
        return packed(flags), by_rest

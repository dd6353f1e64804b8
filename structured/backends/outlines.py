"""outlines-core. It tabulates every state's tokens up front: the dearest compile, and only for regular grammars."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import outlines_core

from surefoot.structured.backends.interface import ROOT, DeclinedError, Recognizer, Rules, Source
from surefoot.structured.backends.notation import rust_leaf, written
from surefoot.structured.regex.regex import Regex
from surefoot.structured.tokens.bitmask import Mask, mask_words


class _Recognizer:
    def __init__(self, index: Any, opener: int) -> None:
        self._guide = outlines_core.Guide(index, max_rollback=1 << 16)
        self._guide.advance(opener, return_tokens=False)
        self._words = mask_words(opener + 1)

    def mask(self) -> Mask:
        words = np.zeros(self._words, np.uint32)
        self._guide.write_mask_into(words.ctypes.data, words.size, words.itemsize)
        return words

    def consume_token(self, token: int) -> bool:
        if not self._guide.accepts_tokens([token]):
            return False
        self._guide.advance(token, return_tokens=False)
        return True

    def rollback(self, count: int) -> None:
        self._guide.rollback_state(count)


class Outlines:
    def __init__(self, spellings: Sequence[bytes]) -> None:
        self._spellings = spellings
        self._opener = len(spellings) + 1  # a token for the byte that every regex is given to start with

    @functools.cached_property
    def _vocabulary(self) -> Any:
        ids = {b"\0": [self._opener]}
        for token, spelling in enumerate(self._spellings):
            if spelling:
                ids.setdefault(spelling, []).append(token)
        return outlines_core.Vocabulary(len(self._spellings), ids)

    def compile(self, source: Source) -> Any:
        if not isinstance(source, Rules):
            raise DeclinedError("it takes only what a regular expression can say")
        try:
            # It also builds an automaton that searches for the regex, which explodes unless matches start with a rare
            # byte. And without the anchor it stops at the first match, so that `a|ab` would lose `ab`.
            return outlines_core.Index(rf"\x00{_inlined(source, ROOT, ())}$", self._vocabulary)
        except ValueError as error:
            raise DeclinedError(error) from None

    def load(self, compiled: Any) -> Callable[[], Recognizer]:
        return functools.partial(_Recognizer, compiled, self._opener)


def _inlined(grammar: Rules, name: str, within: tuple[str, ...]) -> str:
    if name in within:
        raise DeclinedError("the grammar is recursive, as any value that a schema leaves free is")

    def leaf(regex: Regex) -> str | None:
        if not regex.is_plain:
            raise DeclinedError(
                "it cannot combine or negate rules on a string, a key or a number", grammar.terminals[name]
            )
        return _inlined(grammar, regex.args[0], (*within, name)) if regex.op == "name" else rust_leaf(regex)

    return "(?:" + written(grammar.rules.get(name) or grammar.terminals[name], leaf, gap="", group="(?:") + ")"

"""The outlines-core backend.

It tabulates the allowed tokens of every state up front, so it compiles slowest, and takes only regular grammars.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import outlines_core

from surefoot.structured.backends.interface import (
    ROOT,
    DeclinedError,
    Ebnf,
    GrammarSource,
    Recognizer,
    Rules,
    one_terminal,
)
from surefoot.structured.backends.notation import render_rust, rust_leaf
from surefoot.structured.regex.regex import Regex
from surefoot.structured.tokens.bitmask import Mask, empty_mask, mask_words

_MAX_ROLLBACK = 1 << 16


class _Recognizer:
    def __init__(self, index: Any, start_token: int) -> None:
        self._guide = outlines_core.Guide(index, max_rollback=_MAX_ROLLBACK)
        self._guide.advance(start_token, return_tokens=False)
        self._num_words = mask_words(start_token + 1)

    def compute_mask(self) -> Mask:
        mask = empty_mask(self._num_words)
        self._guide.write_mask_into(mask.ctypes.data, mask.size, mask.itemsize)
        return mask

    def consume_token(self, token: int) -> bool:
        if not self._guide.accepts_tokens([token]):
            return False
        self._guide.advance(token, return_tokens=False)
        return True

    def rollback(self, num_tokens: int) -> None:
        self._guide.rollback_state(num_tokens)


class OutlinesBackend:
    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes
        self._end_token = len(token_bytes)
        self._start_token = len(token_bytes) + 1  # spells the NUL that `compile` puts before every regex

    @functools.cached_property
    def _vocabulary(self) -> Any:
        token_ids = {b"\0": [self._start_token]}
        for token, raw in enumerate(self._token_bytes):
            if raw:
                token_ids.setdefault(raw, []).append(token)
        return outlines_core.Vocabulary(self._end_token, token_ids)

    def compile(self, source: GrammarSource) -> Any:
        if isinstance(source, Ebnf) and source.regex is not None:
            source = one_terminal(source.regex)
        if not isinstance(source, Rules):
            raise DeclinedError("it takes only what a regular expression can express")
        try:
            # The NUL: the library also builds an automaton that searches for the regex, which explodes unless matches
            # start with a rare byte. The anchor: without it matching stops at the first match, so `a|ab` loses `ab`.
            return outlines_core.Index(rf"\x00{_inline_rule(source, ROOT, ())}$", self._vocabulary)
        except ValueError as error:
            raise DeclinedError(error) from None

    def load(self, compiled: Any) -> Callable[[], Recognizer]:
        return functools.partial(_Recognizer, compiled, self._start_token)


def _inline_rule(grammar: Rules, name: str, enclosing: tuple[str, ...]) -> str:
    """Renders a rule or terminal as one regex, with every name in it expanded. `enclosing` are the rules above it."""
    if name in enclosing:
        raise DeclinedError("the grammar is recursive, as it is for any value that a schema leaves free")

    def render_leaf(regex: Regex) -> str | None:
        if not regex.is_classical:
            reason = "it cannot combine or negate rules on a string, a key or a number"
            raise DeclinedError(reason, grammar.terminals[name])
        if regex.kind == "rule_ref":
            return _inline_rule(grammar, regex.args[0], (*enclosing, name))
        return rust_leaf(regex)

    body = grammar.rules.get(name) or grammar.terminals[name]
    return f"(?:{render_rust(body, render_leaf)})"

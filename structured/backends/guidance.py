"""llguidance. It builds its automata as it goes, so it compiles at once, and it has intersection and complement."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import gbnf_to_lark

from surefoot.structured.backends.interface import ROOT, DeclinedError, Ebnf, Lark, Recognizer, Rules, Source
from surefoot.structured.backends.notation import rust_leaf, written
from surefoot.structured.regex.regex import EMPTY, Regex, name
from surefoot.structured.tokens.bitmask import Mask, allows, set_bit

# Forcing would allow one tokenisation of text that has many, and so change the distribution.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_SMALL = 30_000  # characters
_REHEARSED_BYTES = 3
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=50_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=2_000_000,
    step_max_items=1_000_000,
    max_grammar_size=5_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)


class _Tokens:
    """A tokenizer as llguidance asks for one. It is never asked to encode, since nothing is forced."""

    bos_token_id = None

    def __init__(self, spellings: Sequence[bytes]) -> None:
        self.tokens = [b"" if raw[:1] == b"\xff" else raw for raw in spellings] + [b"<end>"]  # FF marks special ones
        self.eos_token_id = len(spellings)
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return []


def _error_of(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().replace("<non-verbose/>", "")


class _Recognizer:
    """llguidance never leaves an error state. But the error may lie past a draft that will be rejected, so a matcher
    that has one is replaced."""

    def __init__(self, template: llguidance.LLMatcher, end: int) -> None:
        self._template, self._end = template, end
        self._matcher = template.deep_copy()
        self._tokens: list[int] = []

    def mask(self) -> Mask:
        words = np.frombuffer(bytearray(self._matcher.compute_bitmask()), np.uint32)
        if self._matcher.is_error():  # its mask then allows the end alone, which would pass for a normal stop
            error = _error_of(self._matcher)
            self._rebuild()
            if not error.startswith("NoExtension"):
                raise RuntimeError(error)
            words[:] = 0  # no token spells what must come next
        elif allows(words, self._end) and not self._matcher.is_accepting():  # Lark has ways to ask for any token
            set_bit(words, self._end, False)
        return words

    def consume_token(self, token: int) -> bool:
        if is_allowed := self._matcher.try_consume_tokens([token]) == 1:
            self._tokens.append(token)
        return is_allowed

    def rollback(self, count: int) -> None:
        del self._tokens[len(self._tokens) - count :]
        if not self._matcher.rollback(count):  # some Lark options rule it out
            self._rebuild()

    def _rebuild(self) -> None:
        self._matcher = self._template.deep_copy()
        self._matcher.consume_tokens(self._tokens)


class Guidance:
    def __init__(self, spellings: Sequence[bytes]) -> None:
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens(spellings)))
        self._byte_ids = {raw[0]: token for token, raw in enumerate(spellings) if len(raw) == 1}

    def compile(self, source: Source) -> str:
        """A matcher cannot be pickled, so this is a rehearsal, which shows that `load` is quick and safe. A small
        grammar made only of our own stock parts needs none."""
        if not isinstance(source, Rules):
            return self._rehearsed(llguidance.LLMatcher.grammar_from_lark(f"{_given_lark(source)}\n{_NO_FORCING}"))
        grammar = _lark(source)
        # Its lexer is lazy, so an intersection that is too much for it would otherwise fail in mid-reply.
        for regex in source.terminals.values():
            if _is_intricate(regex):
                self._rehearsed(_lark(Rules({ROOT: name("TEXT")}, {"TEXT": regex})), regex)
        return self._rehearsed(grammar) if source.has_patterns or len(grammar) > _SMALL else grammar

    def _rehearsed(self, grammar: str, terminal: Regex | None = None) -> str:
        """With `terminal`, the grammar is that alone, and its masks are tried a little way in."""
        sample = (terminal and terminal.shortest) or ""
        try:
            recognizer = self.load(grammar)()
            recognizer.mask()
            for byte in sample.encode()[:_REHEARSED_BYTES]:
                recognizer.consume_token(self._byte_ids.get(byte, 0))
                recognizer.mask()
        except RuntimeError as error:
            raise DeclinedError(error, terminal) from None
        return grammar

    def load(self, compiled: Any) -> Callable[[], Recognizer]:
        template = llguidance.LLMatcher(self._tokenizer, compiled, log_level=0, limits=_LIMITS)
        if template.is_error():
            raise RuntimeError(_error_of(template))
        return functools.partial(_Recognizer, template, self._tokenizer.eos_token)


def _given_lark(source: Source) -> str:
    if isinstance(source, Lark):
        return source.text
    if not isinstance(source, Ebnf):
        raise DeclinedError("it does not take structural tags")
    try:
        return gbnf_to_lark(source.text)
    except Exception as error:
        raise DeclinedError(error) from None


def _is_intricate(regex: Regex) -> bool:
    """Whether it intersects anything but one expression with some texts left out."""
    if regex.op != "both":
        return not regex.is_plain and any(map(_is_intricate, regex.parts))
    left_out = [part.parts[0] for part in regex.parts if part.op == "not"]
    is_stock = len(regex.parts) - len(left_out) == 1 and all(part.is_literals for part in left_out)
    return not is_stock or any(map(_is_intricate, regex.parts))


def _name(regex: Regex) -> str | None:
    return str(regex.args[0]) if regex.op == "name" else '""' if regex is EMPTY else None


@functools.lru_cache(4096)
def _terminal(regex: Regex) -> str:
    def leaf(part: Regex) -> str | None:
        if part.op == "text":
            return json.dumps(part.args[0], ensure_ascii=False).replace("\x7f", r"\u007f")
        is_regex = part.is_plain and not part.is_literals
        return f"/{written(part, rust_leaf, gap='', group='(?:')}/" if is_regex else None

    return written(regex, leaf)


def _lark(grammar: Rules) -> str:
    """Reading regexes is most of llguidance's compile, so a part that terminals share is written once."""
    joints = {"seq": " ", "both": " & "}
    uses = Counter(part for regex in grammar.terminals.values() if regex.op in joints for part in regex.parts)
    shared = {part: f"S{at}" for at, part in enumerate(uses) if uses[part] > 1 and part.op in ("either", "seq")}
    lines = [_NO_FORCING, *(f"{label}: {written(body, _name)}" for label, body in grammar.rules.items())]
    for label, regex in grammar.terminals.items():
        parts = regex.parts if regex.op in joints and not shared.keys().isdisjoint(regex.parts) else [regex]
        pieces = (shared.get(part) or _terminal(part) for part in parts)
        lines.append(f"{label}: {joints.get(regex.op, '').join(pieces)}")
    return "\n".join([*lines, *(f"{label}: {_terminal(part)}" for part, label in shared.items())])

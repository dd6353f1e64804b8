"""The xgrammar backend.

It parses character by character, so it takes EBNF exactly as written, and it alone has structural tags. Its own readers
of schemas and patterns ignore what they do not support, so schemas and patterns reach it only as EBNF.
"""

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xgrammar
from pydantic import ValidationError

from surefoot.structured.backends.interface import ROOT, DeclinedError, Ebnf, GrammarSource, Lark, Recognizer, Rules
from surefoot.structured.backends.notation import render
from surefoot.structured.regex.char_ranges import Ranges
from surefoot.structured.regex.regex import EPSILON, Regex
from surefoot.structured.tokens.bitmask import Mask, mask_words

_MAX_AUTOMATON_STATES = 1000
_LOG_PREFIX = re.compile(r"^\[[\d:]+\] \S+ ")  # the time and source line that xgrammar's errors start with


class _Recognizer:
    def __init__(self, compiled: xgrammar.CompiledGrammar, num_words: int) -> None:
        self._matcher = xgrammar.GrammarMatcher(compiled)
        self._num_words = num_words

    def compute_mask(self) -> Mask:
        mask = np.empty(self._num_words, np.uint32)
        self._matcher.fill_next_token_bitmask(mask.view(np.int32))
        return mask

    def consume_token(self, token: int) -> bool:
        return bool(self._matcher.accept_token(token))

    def rollback(self, num_tokens: int) -> None:
        self._matcher.rollback(num_tokens)


class XGrammarBackend:
    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        end_token = len(token_bytes)
        self._tokenizer_info = xgrammar.TokenizerInfo([*token_bytes, b""], stop_token_ids=[end_token])
        self._num_words = mask_words(end_token + 1)

    def compile(self, source: GrammarSource) -> str:
        if isinstance(source, Lark):
            raise DeclinedError("only guidance reads Lark grammars")
        compiler = xgrammar.GrammarCompiler(self._tokenizer_info, max_threads=2, cache_enabled=False)
        try:
            if isinstance(source, Ebnf):
                compiled = compiler.compile_grammar(source.text)
            elif isinstance(source, Rules):
                compiled = compiler.compile_grammar(_EbnfWriter(source).text)
            else:
                tag = xgrammar.StructuralTag.model_validate({"format": _rules_to_ebnf(source.format)}, extra="forbid")
                compiled = compiler.compile_structural_tag(tag)
        except (RuntimeError, TypeError, UnicodeError, ValidationError) as error:
            raise DeclinedError(_LOG_PREFIX.sub("", str(error))) from None
        return str(compiled.serialize_json())

    def load(self, compiled: Any) -> Callable[[], Recognizer]:
        grammar = xgrammar.CompiledGrammar.deserialize_json(compiled, self._tokenizer_info)
        return functools.partial(_Recognizer, grammar, self._num_words)


def _rules_to_ebnf(node: Any) -> Any:
    """Copies a structural tag's format, with an EBNF grammar in place of each `Rules`."""
    if isinstance(node, Rules):
        return {"type": "grammar", "grammar": _EbnfWriter(node).text}
    if isinstance(node, dict):
        return {key: _rules_to_ebnf(child) for key, child in node.items()}
    if isinstance(node, list):
        return [_rules_to_ebnf(child) for child in node]
    return node


def _char_class(ranges: Ranges) -> str:
    return "[" + "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges) + "]"


class _EbnfWriter:
    """Renders `Rules` as EBNF, into `text`."""

    def __init__(self, grammar: Rules) -> None:
        self._state_names: dict[Regex, str] = {}
        self._lines = [f"root ::= {ROOT}"]
        for name, body in (*grammar.rules.items(), *grammar.terminals.items()):
            self._current_body = body  # to blame if there are too many states
            self._lines.append(f"{name} ::= {render(body, self._render_leaf)}")
        self.text = "\n".join(self._lines)

    def _render_leaf(self, regex: Regex) -> str | None:
        match regex.kind:
            case "rule_ref":
                return str(regex.args[0])
            case "char_class":
                return _char_class(regex.args)
            case "literal":
                nul = _char_class(((0, 0),))
                literals = (json.dumps(piece, ensure_ascii=False) for piece in regex.args[0].split("\0"))
                return f" {nul} ".join(literals)
        if regex.is_classical or regex.kind == "union":
            return None
        return self._add_automaton(regex)

    def _add_automaton(self, start: Regex) -> str:
        """Adds a rule for each state of the expression's automaton, and returns the name of the first.

        This is how intersections and complements are written, since EBNF has neither.
        """
        queue: list[Regex] = []

        def name_of(state: Regex) -> str:
            if state not in self._state_names:
                self._state_names[state] = f"state_{len(self._state_names)}"
                queue.append(state)
            return self._state_names[state]

        start_name = name_of(start)
        for state in queue:  # `name_of` extends the queue
            if len(self._state_names) > _MAX_AUTOMATON_STATES:
                reason = f"combined rules on strings need over {_MAX_AUTOMATON_STATES} states"
                raise DeclinedError(reason, self._current_body)
            alternatives = [render(EPSILON, self._render_leaf)] if state.is_nullable else []
            for next_state, ranges in state.transitions.items():
                if next_state.shortest_match is not None:
                    alternatives.append(f"{_char_class(ranges)} {name_of(next_state)}")
            self._lines.append(f"{name_of(state)} ::= {' | '.join(alternatives)}")
        return start_name

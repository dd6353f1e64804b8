"""xgrammar. It parses by character, so it takes EBNF exactly as written, and it alone has structural tags.

Its own readers of schemas and patterns pass over what they do not support, so it is only ever given EBNF.
"""

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xgrammar
from pydantic import ValidationError

from surefoot.structured.backends.interface import ROOT, DeclinedError, Ebnf, Lark, Recognizer, Rules, Source
from surefoot.structured.backends.notation import written
from surefoot.structured.regex.regex import EMPTY, Ranges, Regex
from surefoot.structured.tokens.bitmask import Mask, mask_words

_MOST_STATES = 1000


class _Recognizer:
    def __init__(self, compiled: xgrammar.CompiledGrammar, words: int) -> None:
        self._matcher = xgrammar.GrammarMatcher(compiled)
        self._words = words

    def mask(self) -> Mask:
        words = np.empty(self._words, np.uint32)
        self._matcher.fill_next_token_bitmask(words.view(np.int32))
        return words

    def consume_token(self, token: int) -> bool:
        return bool(self._matcher.accept_token(token))

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)


class XGrammar:
    def __init__(self, spellings: Sequence[bytes]) -> None:
        self._info = xgrammar.TokenizerInfo([*spellings, b""], stop_token_ids=[len(spellings)])
        self._words = mask_words(len(spellings) + 1)

    def compile(self, source: Source) -> str:
        if isinstance(source, Lark):
            raise DeclinedError("Lark grammars are read by guidance")
        compiler = xgrammar.GrammarCompiler(self._info, max_threads=2, cache_enabled=False)
        try:
            if isinstance(source, Ebnf | Rules):
                compiled = compiler.compile_grammar(source.text if isinstance(source, Ebnf) else _Ebnf(source).text)
            else:
                compiled = compiler.compile_structural_tag(_structural_tag(source.format))
        except (RuntimeError, TypeError, UnicodeError, ValidationError) as error:
            raise DeclinedError(re.sub(r"^\[[\d:]+\] \S+ ", "", str(error))) from None  # less its time and source line
        return str(compiled.serialize_json())

    def load(self, compiled: Any) -> Callable[[], Recognizer]:
        return functools.partial(
            _Recognizer, xgrammar.CompiledGrammar.deserialize_json(compiled, self._info), self._words
        )


def _structural_tag(given: Any) -> xgrammar.StructuralTag:
    def with_ebnf(part: Any) -> Any:
        if isinstance(part, Rules):
            return {"type": "grammar", "grammar": _Ebnf(part).text}
        if isinstance(part, dict):
            return {key: with_ebnf(inner) for key, inner in part.items()}
        return list(map(with_ebnf, part)) if isinstance(part, list) else part

    return xgrammar.StructuralTag.model_validate({"format": with_ebnf(given)}, extra="forbid")


def _class(ranges: Ranges) -> str:
    return "[" + "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges) + "]"


class _Ebnf:
    def __init__(self, grammar: Rules) -> None:
        self._states: dict[Regex, str] = {}
        self._lines = [f"root ::= {ROOT}"]
        for name, body in (*grammar.rules.items(), *grammar.terminals.items()):
            self._current = body
            self._lines.append(f"{name} ::= {written(body, self._leaf)}")
        self.text = "\n".join(self._lines)

    def _leaf(self, regex: Regex) -> str | None:
        match regex.op:
            case "name":
                return str(regex.args[0])
            case "chars":
                return _class(regex.args)
            case "text":
                pieces = (json.dumps(piece, ensure_ascii=False) for piece in regex.args[0].split("\0"))
                return f" {_class(((0, 0),))} ".join(pieces)
        return None if regex.is_plain or regex.op == "either" else self._automaton(regex)

    def _automaton(self, start: Regex) -> str:
        """EBNF has no intersection or complement, so such an expression becomes a rule for each of its states."""
        queue = [] if start in self._states else [start]
        self._states.setdefault(start, f"state_{len(self._states)}")
        for state in queue:  # grows as it goes
            if len(self._states) > _MOST_STATES:
                raise DeclinedError(f"combined rules on strings need over {_MOST_STATES} states", self._current)
            options = [written(EMPTY, self._leaf)] if state.is_complete else []
            for rest, ranges in state.edges.items():
                if rest.shortest is not None:
                    queue += [] if rest in self._states else [rest]
                    options.append(f"{_class(ranges)} {self._states.setdefault(rest, f'state_{len(self._states)}')}")
            self._lines.append(f"{self._states[state]} ::= {' | '.join(options)}")
        return self._states[start]

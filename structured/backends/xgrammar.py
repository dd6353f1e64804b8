"""The xgrammar backend.

It parses character by character, so it takes a recursive GBNF grammar exactly, and it alone has structural tags. Its
own readers ignore or misread some of their input, so schemas, patterns and grammars reach it only as EBNF of ours.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xgrammar
from pydantic import ValidationError

from surefoot.structured.backends.interface import DeclinedError, Ebnf, GrammarSource, Lark, Recognizer, Rules
from surefoot.structured.backends.xgrammar_notation import render_ebnf, render_lark
from surefoot.structured.tokens.bitmask import Mask, mask_words
from surefoot.structured.work_limit import require_outside_step

_LOG_PREFIX = re.compile(r"^\[[\d:]+\] \S+ ")  # the time and source line that xgrammar's errors start with
# A serialized grammar has a copy of its whole automaton for each rule: 900 rules take hundreds of megabytes.
_MAX_SERIALIZED_RULES = 100


class _CheckedSource(NamedTuple):
    """A grammar that the worker has compiled as a trial, and that `load` compiles again."""

    source: str | xgrammar.StructuralTag
    padding: bytes  # as large as the loaded grammar, since the cache counts an entry by its stored size


class _Recognizer:
    def __init__(self, compiled: xgrammar.CompiledGrammar, num_words: int) -> None:
        self._matcher = xgrammar.GrammarMatcher(compiled)
        self._num_words = num_words

    def compute_mask(self) -> Mask:
        require_outside_step()  # the library has no limit on its work
        mask = np.empty(self._num_words, np.uint32)
        self._matcher.fill_next_token_bitmask(mask.view(np.int32))
        return mask

    def consume_token(self, token: int) -> bool:
        return bool(self._matcher.accept_token(token))

    def rollback(self, num_tokens: int) -> None:
        self._matcher.rollback(num_tokens)


class XGrammarBackend:
    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes
        end_token = len(token_bytes)
        self._tokenizer_info = xgrammar.TokenizerInfo([*token_bytes, b""], stop_token_ids=[end_token])
        self._num_words = mask_words(end_token + 1)

    def compile(self, source: GrammarSource) -> str | _CheckedSource:
        if isinstance(source, Lark):
            raise DeclinedError("only guidance reads Lark grammars")
        rendered: str | xgrammar.StructuralTag
        try:
            if isinstance(source, Rules | Ebnf):
                rendered = render_ebnf(source, self._token_bytes)
            else:
                tag_format = self._with_grammars(source.format)
                rendered = xgrammar.StructuralTag.model_validate({"format": tag_format}, extra="forbid")
            compiled = self._compile(rendered, max_threads=2)
        except (RuntimeError, TypeError, UnicodeError, ValidationError) as error:
            raise DeclinedError(_LOG_PREFIX.sub("", str(error))) from None
        if str(compiled.grammar).count("\n") > _MAX_SERIALIZED_RULES:
            return _CheckedSource(rendered, bytes(compiled.memory_size_bytes))
        return str(compiled.serialize_json())

    def load(self, compiled: Any) -> Callable[[], Recognizer]:
        if isinstance(compiled, _CheckedSource):
            grammar = self._compile(compiled.source, max_threads=1)  # beside the engine's forward pass
        else:
            grammar = xgrammar.CompiledGrammar.deserialize_json(compiled, self._tokenizer_info)
        return functools.partial(_Recognizer, grammar, self._num_words)

    def _compile(self, source: str | xgrammar.StructuralTag, max_threads: int) -> xgrammar.CompiledGrammar:
        compiler = xgrammar.GrammarCompiler(self._tokenizer_info, max_threads=max_threads, cache_enabled=False)
        return compiler.compile_grammar(source) if isinstance(source, str) else compiler.compile_structural_tag(source)

    def _with_grammars(self, node: Any) -> Any:
        """Copies a structural tag's format, with a grammar's text in place of each `Rules`, `Ebnf` and `Lark`."""
        if isinstance(node, Rules | Ebnf):
            return {"type": "grammar", "grammar": render_ebnf(node, self._token_bytes, may_follow_text=True)}
        if isinstance(node, Lark):
            return {"type": "grammar", "syntax": "lark", "grammar": render_lark(node)}
        if isinstance(node, dict):
            return {key: self._with_grammars(child) for key, child in node.items()}
        if isinstance(node, list):
            return [self._with_grammars(child) for child in node]
        return node

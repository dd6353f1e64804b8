"""Compiling a constraint by itself, with no model."""

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from surefoot.errors import GrammarError, OptionError
from surefoot.structured.compile.compiled import CompiledGrammar
from surefoot.structured.compile.compiler import GrammarCompiler
from surefoot.structured.constraint import MAX_COMPILE_SECONDS, read_constraint
from surefoot.structured.matcher import MatcherOptions
from surefoot.structured.notes import SchemaNote
from surefoot.structured.tokens.bitmask import allows
from surefoot.structured.tokens.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Grammar:
    """What `compile_grammar` returns."""

    def __init__(self, compiled: CompiledGrammar) -> None:
        self._compiled = compiled

    @property
    def backend(self) -> str:
        return self._compiled.backend

    @property
    def notes(self) -> list[SchemaNote]:
        """What was narrowed, dropped or taken as an annotation, and where."""
        return list(self._compiled.notes)

    def admits(self, text: str) -> bool:
        """Whether the engine could generate exactly this text and stop, given room enough."""
        minimal_tokenizer = self._compiled.vocabulary.minimal_tokenizer()
        if (tokens := minimal_tokenizer.tokens(text.encode(errors="surrogatepass"))) is None:
            return False
        matcher = self._compiled.matcher(MatcherOptions(stop_ids=(), minimal_tokenizer=minimal_tokenizer))
        is_admitted = all(
            allows(matcher.compute_mask().mask, token) and matcher.consume_token(token) for token in tokens
        )
        is_admitted = is_admitted and matcher.compute_mask().may_stop
        if matcher.failure is not None:
            raise GrammarError(f"the grammar library gave up ({matcher.failure}); simplify the constraint")
        return is_admitted


_COMPILERS: weakref.WeakKeyDictionary[Any, tuple[int, GrammarCompiler]] = weakref.WeakKeyDictionary()
_NO_TOKENIZER = Vocabulary.of_bytes()


def compile_grammar(
    structured_outputs: Mapping[str, Any],
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    *,
    max_compile_seconds: float = MAX_COMPILE_SECONDS,
) -> Grammar:
    """Compiles a constraint as the engine would, or raises `GrammarError`. With no tokenizer, each byte is a token."""
    job = read_constraint(structured_outputs).job
    if not 0 < max_compile_seconds <= 3600:
        raise OptionError(f"max_compile_seconds cannot be {max_compile_seconds!r}; give a number above 0, up to 3600")
    return Grammar(compiler_for(tokenizer).submit(job, max_compile_seconds).result())


def compiler_for(tokenizer: "PreTrainedTokenizerBase | None") -> GrammarCompiler:
    """One for each tokenizer, for as long as that lives and gains no tokens."""
    if tokenizer is not None and not hasattr(tokenizer, "added_tokens_decoder"):
        raise OptionError(f"tokenizer is a {type(tokenizer).__name__}; give one from AutoTokenizer.from_pretrained")
    key, added = (_NO_TOKENIZER, 0) if tokenizer is None else (tokenizer, len(tokenizer.added_tokens_decoder))
    if key not in _COMPILERS or _COMPILERS[key][0] != added:
        vocabulary = (
            _NO_TOKENIZER if tokenizer is None else Vocabulary.of(tokenizer, max(tokenizer.get_vocab().values()) + 1)
        )
        _COMPILERS[key] = added, GrammarCompiler(vocabulary)
    return _COMPILERS[key][1]

"""The public `compile_grammar`: compiles a constraint and checks texts against it, without a model."""

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from surefoot.errors import GrammarError, OptionError
from surefoot.structured.compile.compiled import CompiledGrammar
from surefoot.structured.compile.compiler import GrammarCompiler
from surefoot.structured.constraint import MAX_COMPILE_SECONDS, read_constraint
from surefoot.structured.gbnf.tokens import admits_some_tokens
from surefoot.structured.matching.grammar_matcher import GrammarMatcher
from surefoot.structured.notes import SchemaNote
from surefoot.structured.quotes.source import Source
from surefoot.structured.tokens.bitmask import allows
from surefoot.structured.tokens.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_COMPILE_SECONDS_LIMIT = 3600


class Grammar:
    """A compiled constraint, as `compile_grammar` returns it."""

    def __init__(self, compiled: CompiledGrammar) -> None:
        self._compiled = compiled

    @property
    def backend(self) -> str:
        """The name of the grammar library that enforces the constraint."""
        return self._compiled.backend

    @property
    def notes(self) -> list[SchemaNote]:
        """What was narrowed, dropped or taken as an annotation, and where."""
        return list(self._compiled.notes)

    def admits(self, text: str) -> bool:
        """Whether the engine could generate exactly this text and stop, given enough tokens."""
        if self._compiled.has_quotes and self._compiled.quotes is None:
            raise OptionError("the schema has x-quote, so what it admits depends on the text to quote; give source")
        data = text.encode(errors="surrogatepass")
        if self._compiled.token_choices:
            return admits_some_tokens(self._compiled.recognizer(), data, self._compiled.vocabulary.grammar_bytes)
        tokens = self._compiled.vocabulary.minimal_tokenizer().encode(data)
        if tokens is None:
            return False
        matcher = self._compiled.grammar_matcher()
        is_admitted = _can_generate(matcher, tokens)
        if matcher.failure is not None:
            raise GrammarError(f"the grammar library gave up ({matcher.failure}); simplify the constraint")
        return is_admitted

    def admitted_length(self, text: str) -> int:
        """How many of the text's characters the engine could generate before it would have to depart from it."""
        matcher = self._compiled.grammar_matcher()
        refused = (
            index for index, char in enumerate(text) if not matcher.consume_bytes(char.encode(errors="surrogatepass"))
        )
        return next(refused, len(text))

    def find_problem(self, text: str) -> str | None:
        """Where and why a JSON Schema validator rejects the text. None if it does not, or there is no schema."""
        validator = self._compiled.validator
        return None if validator is None else validator.validate(text)


def _can_generate(matcher: GrammarMatcher, tokens: list[int]) -> bool:
    for token in tokens:
        if not allows(matcher.compute_mask().mask, token):
            return False
        if not matcher.consume_token(token):
            return False
    return matcher.compute_mask().may_stop


class _CachedCompiler(NamedTuple):
    compiler: GrammarCompiler
    num_added_tokens: int


_COMPILERS: weakref.WeakKeyDictionary[Any, _CachedCompiler] = weakref.WeakKeyDictionary()  # by tokenizer
_BYTE_VOCABULARY = Vocabulary.of_single_bytes()


def compile_grammar(
    structured_outputs: Mapping[str, Any],
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    *,
    max_compile_seconds: float = MAX_COMPILE_SECONDS,
) -> Grammar:
    """Compiles a constraint as the engine would, or raises `GrammarError`. With no tokenizer, each byte is a token."""
    constraint = read_constraint(structured_outputs)
    job = constraint.job
    if not 0 < max_compile_seconds <= _COMPILE_SECONDS_LIMIT:
        raise OptionError(
            f"max_compile_seconds cannot be {max_compile_seconds!r}; "
            f"give a number above 0, up to {_COMPILE_SECONDS_LIMIT}"
        )
    compiled = compiler_for(tokenizer).submit(job, max_compile_seconds).result()
    if constraint.source is not None:
        compiled = compiled.with_source(Source(constraint.source), max_compile_seconds)
    return Grammar(compiled)


def compiler_for(tokenizer: "PreTrainedTokenizerBase | None") -> GrammarCompiler:
    """The compiler for a tokenizer. It is kept for as long as the tokenizer lives and gains no tokens."""
    if tokenizer is not None and not isinstance(getattr(tokenizer, "added_tokens_decoder", None), Mapping):
        raise OptionError(
            f"tokenizer is a {type(tokenizer).__name__}; give one from AutoTokenizer.from_pretrained, "
            "with mistral_format=False for a Mistral model"
        )
    key = _BYTE_VOCABULARY if tokenizer is None else tokenizer  # None cannot be a weak key
    num_added_tokens = 0 if tokenizer is None else len(tokenizer.added_tokens_decoder)
    if key not in _COMPILERS or _COMPILERS[key].num_added_tokens != num_added_tokens:
        _COMPILERS[key] = _CachedCompiler(GrammarCompiler(_vocabulary_of(tokenizer)), num_added_tokens)
    return _COMPILERS[key].compiler


def _vocabulary_of(tokenizer: "PreTrainedTokenizerBase | None") -> Vocabulary:
    if tokenizer is None:
        return _BYTE_VOCABULARY
    return Vocabulary.of(tokenizer, size=max(tokenizer.get_vocab().values()) + 1)

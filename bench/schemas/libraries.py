"""One small interface over Surefoot and each grammar library alone. All allow extra keys, and use one thread."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import llguidance
import llguidance.hf
import numpy as np
import outlines_core
import xgrammar

from surefoot.structured.constraint import Constraint
from surefoot.structured.grammar import compiler_for
from surefoot.structured.matcher import MatcherOptions
from surefoot.structured.tokens.bitmask import Mask, mask_words
from surefoot.structured.tokens.vocabulary import Vocabulary


class Limits(NamedTuple):
    seconds: float  # for each schema
    closing_budget: int  # tokens, for `on_length: "close"`


class LibraryMatcher(NamedTuple):
    """A library's matcher for one sequence."""

    compute_mask: Callable[[], Mask]
    consume_token: Callable[[int], object]


MatcherFactory = Callable[[], LibraryMatcher]
SchemaCompiler = Callable[[Any], MatcherFactory]  # raises if the library refuses the schema


def _surefoot(tokenizer: Any, limits: Limits, **options: str) -> SchemaCompiler:
    compiler = compiler_for(tokenizer)

    def compile_schema(schema: Any) -> MatcherFactory:
        job = Constraint(**{"json": schema, "disable_additional_properties": False, **options}).job
        compiled = compiler.submit(job, seconds=limits.seconds).result()

        def new_matcher() -> LibraryMatcher:
            budget = limits.closing_budget if job.closes else None
            matcher_options = MatcherOptions([tokenizer.eos_token_id], compiled.vocabulary.minimal_tokenizer(), budget)
            matcher = compiled.matcher(matcher_options)
            return LibraryMatcher(lambda: matcher.compute_mask().mask, matcher.consume_token)

        return new_matcher

    return compile_schema


def _xgrammar(tokenizer: Any, _: Limits) -> SchemaCompiler:
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
    bitmask = np.empty(mask_words(info.vocab_size), np.uint32)

    def compile_schema(schema: Any) -> MatcherFactory:
        compiled = compiler.compile_json_schema(json.dumps(schema), strict_mode=False)

        def new_matcher() -> LibraryMatcher:
            matcher = xgrammar.GrammarMatcher(compiled)

            def compute_mask() -> Mask:
                matcher.fill_next_token_bitmask(bitmask.view(np.int32))
                return bitmask

            return LibraryMatcher(compute_mask, matcher.accept_token)

        return new_matcher

    return compile_schema


def _llguidance(tokenizer: Any, _: Limits) -> SchemaCompiler:
    ll_tokenizer = llguidance.hf.from_tokenizer(tokenizer)

    def compile_schema(schema: Any) -> MatcherFactory:
        grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema))
        prototype = llguidance.LLMatcher(ll_tokenizer, grammar, log_level=0)
        if prototype.is_error():
            raise ValueError(prototype.get_error())

        def new_matcher() -> LibraryMatcher:
            matcher = prototype.deep_copy()
            return LibraryMatcher(lambda: np.frombuffer(matcher.compute_bitmask(), np.uint32), matcher.consume_token)

        return new_matcher

    return compile_schema


def _outlines(tokenizer: Any, _: Limits) -> SchemaCompiler:
    tokens_by_bytes: dict[bytes, list[int]] = {}
    for token, token_bytes in enumerate(Vocabulary.of(tokenizer, len(tokenizer)).grammar_bytes):
        if token_bytes:
            tokens_by_bytes.setdefault(token_bytes, []).append(token)
    vocabulary = outlines_core.Vocabulary(tokenizer.eos_token_id, tokens_by_bytes)
    bitmask = np.empty(mask_words(len(tokenizer)), np.uint32)

    def compile_schema(schema: Any) -> MatcherFactory:
        index = outlines_core.Index(outlines_core.json_schema.build_regex_from_schema(json.dumps(schema)), vocabulary)

        def new_matcher() -> LibraryMatcher:
            guide = outlines_core.Guide(index)

            def compute_mask() -> Mask:
                guide.write_mask_into(bitmask.ctypes.data, bitmask.size, bitmask.itemsize)
                return bitmask

            return LibraryMatcher(compute_mask, lambda token: guide.advance(token, return_tokens=False))

        return new_matcher

    return compile_schema


# Each takes a tokenizer and the limits.
LIBRARIES: dict[str, Callable[[Any, Limits], SchemaCompiler]] = {
    "surefoot": _surefoot,
    "xgrammar": _xgrammar,
    "llguidance": _llguidance,
    "outlines-core": _outlines,
    "surefoot-on-xgrammar": partial(_surefoot, backend="xgrammar"),
    "surefoot-on-outlines": partial(_surefoot, backend="outlines"),
    "surefoot-any-order": partial(_surefoot, key_order="any"),
    "surefoot-closing": partial(_surefoot, on_length="close"),
}
DEFAULT_LIBRARIES = ["surefoot", "xgrammar", "llguidance", "outlines-core"]

"""Surefoot and each grammar library alone, as the schema benchmark drives them: extra keys allowed, one thread."""

import json
from collections.abc import Callable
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


class Stepper(NamedTuple):
    mask: Callable[[], Mask]
    advance: Callable[[int], object]


Compiler = Callable[[Any], Callable[[], Stepper]]
"""Takes a schema and raises if it is refused. The result starts a reply."""


def surefoot(tokenizer: Any, **options: str) -> Compiler:
    compiler = compiler_for(tokenizer)

    def compile_(schema: Any) -> Callable[[], Stepper]:
        job = Constraint(**{"json": schema, "disable_additional_properties": False, **options}).job
        compiled = compiler.submit(job, seconds=5).result()

        def start() -> Stepper:
            budget = 8192 if job.closes else None
            matcher = compiled.matcher(
                MatcherOptions([tokenizer.eos_token_id], compiled.vocabulary.minimal_tokenizer(), budget)
            )
            return Stepper(lambda: matcher.compute_mask().mask, matcher.consume_token)

        return start

    return compile_


def xgrammar_alone(tokenizer: Any) -> Compiler:
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
    words = np.empty(mask_words(info.vocab_size), np.uint32)

    def compile_(schema: Any) -> Callable[[], Stepper]:
        compiled = compiler.compile_json_schema(json.dumps(schema), strict_mode=False)

        def start() -> Stepper:
            matcher = xgrammar.GrammarMatcher(compiled)
            return Stepper(
                lambda: (matcher.fill_next_token_bitmask(words.view(np.int32)), words)[1], matcher.accept_token
            )

        return start

    return compile_


def llguidance_alone(tokenizer: Any) -> Compiler:
    tokens = llguidance.hf.from_tokenizer(tokenizer)

    def compile_(schema: Any) -> Callable[[], Stepper]:
        first = llguidance.LLMatcher(
            tokens, llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema)), log_level=0
        )
        if first.is_error():
            raise ValueError(first.get_error())

        def start() -> Stepper:
            matcher = first.deep_copy()
            return Stepper(lambda: np.frombuffer(matcher.compute_bitmask(), np.uint32), matcher.consume_token)

        return start

    return compile_


def outlines_alone(tokenizer: Any) -> Compiler:
    ids: dict[bytes, list[int]] = {}
    for token, spelling in enumerate(Vocabulary.of(tokenizer, len(tokenizer)).spellings):
        ids.setdefault(spelling, []).append(token)
    vocabulary = outlines_core.Vocabulary(tokenizer.eos_token_id, {raw: own for raw, own in ids.items() if raw})
    words = np.empty(mask_words(len(tokenizer)), np.uint32)

    def compile_(schema: Any) -> Callable[[], Stepper]:
        index = outlines_core.Index(outlines_core.json_schema.build_regex_from_schema(json.dumps(schema)), vocabulary)

        def start() -> Stepper:
            guide = outlines_core.Guide(index)
            return Stepper(
                lambda: (guide.write_mask_into(words.ctypes.data, words.size, words.itemsize), words)[1],
                lambda token: guide.advance(token, return_tokens=False),
            )

        return start

    return compile_


LIBRARIES: dict[str, Callable[[Any], Compiler]] = {
    "surefoot": surefoot,
    "xgrammar": xgrammar_alone,
    "llguidance": llguidance_alone,
    "outlines-core": outlines_alone,
    "surefoot-on-xgrammar": lambda tokenizer: surefoot(tokenizer, backend="xgrammar"),
    "surefoot-on-outlines": lambda tokenizer: surefoot(tokenizer, backend="outlines"),
    "surefoot-any-order": lambda tokenizer: surefoot(tokenizer, key_order="any"),
    "surefoot-closing": lambda tokenizer: surefoot(tokenizer, on_length="close"),
}

"""Checks the masks of a reply with tool calls against a matcher that takes one byte at a time."""

import random

from surefoot.structured.compile.compiler import GrammarCompiler
from surefoot.structured.matcher import MatcherOptions
from surefoot.structured.tokens.bitmask import unpacked
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.tools.reader import CallPhase

STOP = 0


def compilers_for(texts, longest=24):
    """One compiler for single bytes, and one whose tokens are also cut from the texts at any place."""
    rng = random.Random(0)
    cuts = {
        text[start : start + rng.randint(2, longest)] for text in map(str.encode, texts) for start in range(len(text))
    }
    single_bytes = [b"", *(bytes([byte]) for byte in range(1, 128))]  # the empty one is STOP
    with_cuts = single_bytes + sorted(cuts - set(single_bytes))
    return GrammarCompiler(Vocabulary(single_bytes)), GrammarCompiler(Vocabulary(with_cuts))


def new_matcher(compiler, tools, answer_job=None):
    compiled = compiler.submit_tools(tools, answer_job, seconds=60).result()
    return compiled.matcher(MatcherOptions([STOP], compiled.vocabulary.minimal_tokenizer()))


def _allowed_byte_by_byte(byte_matcher, texts, depth=0):
    """Those of the texts, which share their first `depth` bytes, that the matcher allows. It has read these bytes."""
    allowed = {text for text in texts if len(text) == depth}
    by_next_byte = {}
    for text in texts:
        if len(text) > depth:
            by_next_byte.setdefault(text[depth], []).append(text)
    for byte, longer in by_next_byte.items():
        if byte_matcher.consume_token(byte):
            allowed |= _allowed_byte_by_byte(byte_matcher, longer, depth + 1)
            byte_matcher.rollback(1)
    return allowed


def checked_allowed_tokens(matcher, byte_matcher, text):
    """The tokens in the matcher's mask, having checked them against the byte matcher."""
    token_bytes = matcher.vocabulary.grammar_bytes
    allowed = unpacked(matcher.compute_mask().mask, len(token_bytes)).nonzero()[0].tolist()
    has_ended = byte_matcher._calls.reader.phase is CallPhase.ENDED  # by a token that may have had any length
    expected = set() if has_ended else _allowed_byte_by_byte(byte_matcher, token_bytes[1:])
    if byte_matcher.compute_mask().may_stop:
        expected.add(b"")
    assert {token_bytes[token] for token in allowed} == expected, text
    for token in allowed:
        if token != STOP:
            assert matcher.consume_token(token)
            matcher.rollback(1)
    return allowed

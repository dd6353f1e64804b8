"""A step's masks, filled in one parallel call, against a matcher that computes them one at a time."""

import random

import numpy as np
import pytest

from surefoot.structured.compile.compiler import GrammarCompiler
from surefoot.structured.constraint import Constraint
from surefoot.structured.masks import StepMasks
from surefoot.structured.matcher import MatcherOptions
from surefoot.structured.tokens.bitmask import allowed_tokens
from surefoot.structured.tokens.vocabulary import Vocabulary

VOCABULARY = Vocabulary([b"", *(bytes([byte]) for byte in range(1, 128)), b'{"', b'":', b"true", b"ab"])
STOP_IDS = [0, ord("b")]  # the second has text, which the grammars would allow
CONSTRAINTS = [
    {"json": {"type": "object", "properties": {"a": {"type": "boolean"}}, "additionalProperties": False}},
    {"json": {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True}},
    {"regex": "a[a-c]{0,3}"},
    {"choice": ["ac", "acc"]},
]


@pytest.fixture(scope="module")
def grammars():
    compiler = GrammarCompiler(VOCABULARY)
    return [compiler.submit(Constraint(**each).job, seconds=60).result() for each in CONSTRAINTS]


def tokens_in(mask):
    return [token for token in allowed_tokens(mask) if token < VOCABULARY.size]


def walk(matcher, rng, num_tokens, mistake_share):
    """Returns random tokens, and the tokens that are allowed before each and after the last."""
    tokens, allowed = [], [tokens_in(matcher.compute_mask().mask)]
    for _ in range(num_tokens):
        is_mistake = not allowed[-1] or rng.random() < mistake_share
        token = rng.randrange(VOCABULARY.size) if is_mistake else rng.choice(allowed[-1])
        goes_on = token in allowed[-1] and token not in STOP_IDS and matcher.consume_token(token)
        tokens.append(token)
        allowed.append(tokens_in(matcher.compute_mask().mask) if goes_on else [])
    return tokens, allowed


@pytest.mark.parametrize("seed", range(20))
def test_masks_in_one_call_are_those_computed_singly(grammars, seed):
    rng = random.Random(seed)
    options = MatcherOptions(STOP_IDS, VOCABULARY.minimal_tokenizer())
    chosen = rng.choices(grammars, k=12)
    step = StepMasks([grammar.matcher(options) for grammar in chosen], VOCABULARY.size)
    rows, expected = [], []
    for seq_idx, grammar in enumerate(chosen):
        draft, allowed = walk(grammar.matcher(options), rng, rng.randint(0, 8), mistake_share=0.1)
        step.seqs[seq_idx].draft += draft
        rows += [(seq_idx, offset) for offset in range(len(allowed))]
        expected += allowed
    masks = step.batch_masks(rows)
    words = masks.words.numpy().view(np.uint32)
    assert [tokens_in(words[index]) for index in masks.rows.tolist()] == expected

    step.rollback()
    for (seq_idx, offset), allowed in zip(rows, expected, strict=True):
        assert offset or tokens_in(step.seqs[seq_idx].matcher.compute_mask().mask) == allowed

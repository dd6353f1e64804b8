"""Random schemas against `jsonschema`: whatever the masks allow is valid, and they never lead to a dead end."""

import json
import random
from collections import Counter

import jsonschema
import numpy as np
import pytest

from surefoot import GrammarError, compile_grammar
from surefoot.structured.matcher import MatcherOptions
from surefoot.structured.tokens.bitmask import unpacked
from tests.helpers import random_schemas, tiny

CORPUS = [
    '{"a":["a","b"],"b":{"ab":[1,1],"é":[[],[]]}} ["",""] [{}] [0,0] {"a": "ab", "b": [true, null]}',
    'é猫 ab abc "a\\"b\\n" 12 17 1.5 -3 a@b.c"},{" 2024-02-29"]}',
]


@pytest.fixture(scope="module")
def merging():
    """Its tokens straddle values and brackets, as real ones do."""
    return tiny.byte_tokenizer(420, CORPUS * 2, split=False)


def walk(rng, grammar, budget, end):
    """The text, or None if it goes on too long. Some tokens are taken back, as rejected drafts are."""
    compiled = grammar._compiled
    spellings = compiled.vocabulary.spellings
    matcher = compiled.matcher(
        MatcherOptions([end], compiled.vocabulary.minimal_tokenizer(frozenset([end])), close_within=budget)
    )
    matcher.begin("")
    tokens = []
    while len(tokens) < (budget or 80):
        allowed = np.flatnonzero(unpacked(matcher.compute_mask().mask, len(spellings)))
        text = b"".join(spellings[token] for token in tokens)
        assert len(allowed), f"dead end after {text}: {matcher.failure}"
        some = [int(allowed[rng.randrange(len(allowed))]) for _ in range(rng.choice([1, 30]))]
        token = max(some, key=lambda token: rng.random() + any(mark in spellings[token] for mark in b'"]},1a'))
        if end in allowed and (token == end or rng.random() < 0.5):
            return text.decode()
        assert matcher.consume_token(token), (text, spellings[token])
        if rng.random() < 0.1:
            matcher.rollback(1)
        else:
            tokens.append(token)
    return b"".join(spellings[token] for token in tokens).decode() if budget else None


def check_schema(seed, tokenizer, seen):
    rng = random.Random(seed)
    schema = random_schemas.schema(rng, rng.randint(1, 3))
    oracle = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    constraint = {
        "json": schema,
        "disable_additional_properties": rng.random() < 0.5,
        "key_order": rng.choice(["schema", "schema", "any"]),
        "on_length": rng.choice(["truncate", "close"]),
        "max_whitespace": rng.choice([0, 2]),
    }
    try:
        grammar = compile_grammar(constraint, tokenizer)
    except GrammarError as refusal:
        assert "no value fits" in str(refusal), constraint  # noqa: PT017
        seen["unsatisfiable"] += 1
        if not constraint["disable_additional_properties"]:
            seen["wrongly refused"] += any(oracle.is_valid(random_schemas.value(rng)) for _ in range(50))
        return
    for _ in range(6):
        budget = rng.choice([4, 12, 30]) if constraint["on_length"] == "close" else None
        try:
            text = walk(rng, grammar, budget, tokenizer.eos_token_id)
        except GrammarError:
            continue  # the budget is too small
        if text is not None:
            assert oracle.is_valid(json.loads(text)), (constraint, text)
            seen["closed" if budget else "finished"] += 1
    for value in (random_schemas.value(rng) for _ in range(20)):
        is_admitted = grammar.admits(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
        assert oracle.is_valid(value) or not is_admitted, (constraint, value)
        if (
            oracle.is_valid(value)
            and constraint["key_order"] == "any"
            and not constraint["disable_additional_properties"]
        ):
            seen["admitted" if is_admitted else "narrowed"] += 1


def test_every_walk_ends_in_a_valid_value(merging):
    seen = Counter()
    for seed in range(500):
        check_schema(seed, merging, seen)
    assert min(seen["finished"], seen["closed"]) > 700, seen
    assert seen["unsatisfiable"] < 200, seen
    assert seen["wrongly refused"] < 3, seen  # narrowing may leave nothing, but hardly ever
    assert seen["admitted"] > 20 * seen["narrowed"], seen

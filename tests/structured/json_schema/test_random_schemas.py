"""Random schemas against `jsonschema`: whatever the masks allow is valid, and they never lead to a dead end."""

import functools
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

SEEDS = range(500)
MAX_TOKENS = 80  # of a walk with no budget
PREFERRED_BYTES = b'"]},1a'  # they end values or repeat them, which is where the guard has work to do
CORPUS = [
    '{"a":["a","b"],"b":{"ab":[1,1],"é":[[],[]]}} ["",""] [{}] [0,0] {"a": "ab", "b": [true, null]}',
    'é猫 ab abc "a\\"b\\n" 12 17 1.5 -3 a@b.c"},{" 2024-02-29"]}',
]


@pytest.fixture(scope="module")
def outcomes_of():
    """`check_seed`, run at most once for each seed. Its tokens straddle values and brackets, as real ones do."""
    tokenizer = tiny.byte_tokenizer(420, CORPUS * 2, split=False)
    return functools.cache(functools.partial(check_seed, tokenizer))


def pick_token(rng, allowed, token_bytes):
    """Half the time any allowed token, and otherwise the best of 30 by `PREFERRED_BYTES`."""

    def rank(token):
        return any(byte in token_bytes[token] for byte in PREFERRED_BYTES), rng.random()

    candidates = [int(allowed[rng.randrange(len(allowed))]) for _ in range(rng.choice([1, 30]))]
    return max(candidates, key=rank)


def random_walk(rng, grammar, budget, eos):
    """Generates a text from the masks, or None if it goes on too long. Some tokens are rolled back, as drafts are."""
    compiled = grammar._compiled
    token_bytes = compiled.vocabulary.grammar_bytes
    minimal_tokenizer = compiled.vocabulary.minimal_tokenizer(frozenset([eos]))
    matcher = compiled.matcher(MatcherOptions([eos], minimal_tokenizer, close_within=budget))
    matcher.begin("")
    text = b""
    num_tokens = 0
    while num_tokens < (budget or MAX_TOKENS):
        allowed = np.flatnonzero(unpacked(matcher.compute_mask().mask, len(token_bytes)))
        assert len(allowed), f"dead end after {text}: {matcher.failure}"
        token = pick_token(rng, allowed, token_bytes)
        if eos in allowed and (token == eos or rng.random() < 0.5):
            return text.decode()
        assert matcher.consume_token(token), (text, token_bytes[token])
        if rng.random() < 0.1:
            matcher.rollback(1)
        else:
            text += token_bytes[token]
            num_tokens += 1
    return text.decode() if budget else None


def check_seed(tokenizer, seed):
    """Checks one random schema, and returns counts of what happened."""
    rng = random.Random(seed)
    schema = random_schemas.schema(rng, rng.randint(1, 3))
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    declared_only = rng.random() < 0.5
    constraint = {
        "json": schema,
        "disable_additional_properties": declared_only,
        "key_order": rng.choice(["schema", "schema", "any"]),
        "on_length": rng.choice(["truncate", "close"]),
        "max_whitespace": rng.choice([0, 2]),
    }
    outcomes = Counter()
    try:
        grammar = compile_grammar(constraint, tokenizer)
    except GrammarError as refusal:
        assert "no value fits" in str(refusal), constraint  # noqa: PT017
        outcomes["unsatisfiable"] += 1
        if not declared_only and any(validator.is_valid(random_schemas.value(rng)) for _ in range(50)):
            outcomes["wrongly refused"] += 1
        return outcomes

    for _ in range(6):
        budget = rng.choice([4, 12, 30]) if constraint["on_length"] == "close" else None
        try:
            text = random_walk(rng, grammar, budget, tokenizer.eos_token_id)
        except GrammarError:
            continue  # the budget is too small
        if text is not None:
            assert validator.is_valid(json.loads(text)), (constraint, text)
            outcomes["closed" if budget else "finished"] += 1

    for _ in range(20):
        value = random_schemas.value(rng)
        is_admitted = grammar.admits(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
        is_valid = validator.is_valid(value)
        assert is_valid or not is_admitted, (constraint, value)
        if is_valid and constraint["key_order"] == "any" and not declared_only:
            outcomes["admitted" if is_admitted else "narrowed"] += 1
    return outcomes


@pytest.mark.parametrize("seed", SEEDS)
def test_every_walk_ends_in_a_valid_value(outcomes_of, seed):
    outcomes_of(seed)


def test_the_seeds_together_cover_enough(outcomes_of):
    outcomes = sum(map(outcomes_of, SEEDS), Counter())
    assert min(outcomes["finished"], outcomes["closed"]) > 700, outcomes
    assert outcomes["unsatisfiable"] < 200, outcomes
    assert outcomes["wrongly refused"] < 3, outcomes  # narrowing may leave nothing, but hardly ever
    assert outcomes["admitted"] > 20 * outcomes["narrowed"], outcomes

"""The guard tries few tokens, and skips a budget that is far away. Its masks must be those of trying every token."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations, product

import jsonschema
import pytest

from surefoot import GrammarError, compile_grammar
from surefoot.structured.matcher import MatcherOptions
from surefoot.structured.tokens.bitmask import allowed_tokens
from tests.helpers import random_schemas, tiny

CORPUS = [
    '{"a":["a","b"],"b":{"ab":[1,1],"é":[[],[]]}} ["",""] [{}] [0,0] {"a": "ab", "b": [true, null]}',
    'é猫 ab abc "a\\"b\\n" "\\\\" 12 17 1.5 -3 a@b.c"},{" 2024-02-29"]} ["a","a"] {"ab":1,"ab":2} "\\u00e9"',
]
pytestmark = pytest.mark.slow

BIT = {"enum": [0, 1]}
KEYS = {"a": BIT, "ab": BIT, "é": BIT, 'a"': BIT}


def closed(properties, **keywords):
    return {"type": "object", "properties": properties, "additionalProperties": False, **keywords}


def unique(items, **keywords):
    return {"type": "array", "items": items, "uniqueItems": True, **keywords}


def objects(keys, values):
    orders = (order for size in range(len(keys) + 1) for order in permutations(keys, size))
    return [dict(zip(order, row, strict=True)) for order in orders for row in product(values, repeat=len(order))]


def arrays(values, max_items):
    return [list(row) for size in range(max_items + 1) for row in product(values, repeat=size)]


SHORT = {"type": "string", "pattern": "^[aé]{0,2}$"}
SHORT_STRINGS = ["", "a", "é", "aa", "aé", "éa", "éé"]
DIGIT = {"type": "integer", "minimum": 1, "maximum": 2}
DIGITS = dict.fromkeys(KEYS, DIGIT)
# Each schema, with a list that has all its instances.
FINITE = [
    (closed(DIGITS, required=["ab"]), objects(KEYS, [1, 2])),
    (closed(DIGITS, required=["é"], minProperties=2, maxProperties=2), objects(KEYS, [1, 2])),
    (
        {"anyOf": [closed(DIGITS, required=["a"], maxProperties=2), closed({"ab": {"const": "a"}, "é": DIGIT})]},
        objects(KEYS, [1, 2, "a"]),
    ),
    (
        {"type": "object", "propertyNames": SHORT, "additionalProperties": {"const": None}, "maxProperties": 3},
        [dict.fromkeys(order) for size in range(4) for order in permutations(SHORT_STRINGS, size)],
    ),
    (unique(SHORT, minItems=2, maxItems=4), arrays(SHORT_STRINGS, 4)),
    (unique({"enum": ["a", "ab", 'a"', "\\"]}), arrays(["a", "ab", 'a"', "\\"], 4)),
    (unique(closed({"a": DIGIT, "ab": DIGIT}, minProperties=1), maxItems=3), arrays(objects(["a", "ab"], [1, 2]), 3)),
    (unique({"type": "integer", "multipleOf": 3, "minimum": 11, "maximum": 21}), arrays([12, 15, 18, 21], 4)),
    (unique({"type": "integer", "multipleOf": 3, "minimum": 9, "maximum": 10}), arrays([9], 1)),
    (unique(unique(DIGIT), minItems=3, maxItems=4), arrays(arrays([1, 2], 2), 4)),
    (unique(SHORT, prefixItems=[SHORT, {"const": "a"}], minItems=2, maxItems=3), arrays(SHORT_STRINGS, 3)),
]
OPEN_ENDED = [
    {"type": "object", "properties": KEYS, "required": ["é"], "minProperties": 6},
    {"type": "object", "minProperties": 3},
    closed(KEYS, minProperties=3),
    closed(KEYS, patternProperties={"^a+b$": {"type": "string"}, "^b": BIT}, minProperties=5),
    {"type": "object", "properties": KEYS, "required": ["ab"], "maxProperties": 2},
    unique({"type": "string"}, minItems=5),
    unique({"type": "string", "maxLength": 1}, minItems=4),
    unique({"type": "integer"}, minItems=12),
    unique({"type": "integer", "multipleOf": 17, "minimum": 1, "maximum": 999}, minItems=2),
    unique({"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}, minItems=3),
    unique({"type": "string", "minLength": 3, "maxLength": 9, "pattern": "^(ab|é)+c?$"}, minItems=2),
    {"type": "array", "items": {"anyOf": [closed({"a": {"format": "date", "type": "string"}}), closed(KEYS)]}},
]


@pytest.fixture(scope="module")
def straddling():
    """A tokenizer whose tokens straddle values and brackets."""
    return tiny.byte_tokenizer(440, CORPUS * 2, split=False)


def new_matcher(tokenizer, constraint, budget=None):
    compiled = compile_grammar({"disable_additional_properties": False, **constraint}, tokenizer)._compiled
    options = MatcherOptions([tokenizer.eos_token_id], compiled.vocabulary.minimal_tokenizer(), budget)
    matcher = compiled.matcher(options)
    matcher.begin("")
    return matcher


def text_tokens(mask, token_bytes):
    return [token for token in allowed_tokens(mask) if token < len(token_bytes) and token_bytes[token]]


def walk(rng, matcher, max_tokens):
    """Yields each text with its allowed tokens. It favours tokens that repeat a value or end one."""
    token_bytes = matcher.vocabulary.grammar_bytes
    text = b""
    for _ in range(max_tokens):
        allowed = text_tokens(matcher.compute_mask().mask, token_bytes)
        yield text, allowed
        if not allowed:
            assert matcher.compute_mask().may_stop, (text, matcher.failure)
            return
        favoured = [token for token in allowed if not token_bytes[token].strip('ab1é",:\\[{'.encode())]
        token = rng.choice(favoured if favoured and rng.random() < 0.8 else allowed)
        assert matcher.consume_token(token), (text, token_bytes[token])
        text += token_bytes[token]


@pytest.mark.parametrize(("schema", "values"), FINITE, ids=range(len(FINITE)))
def test_a_mask_allows_exactly_the_prefixes_of_valid_instances(straddling, schema, values):
    valid = filter(jsonschema.Draft202012Validator(schema).is_valid, values)
    texts = [json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode() for value in valid]
    prefixes = {text[:end] for text in texts for end in range(len(text) + 1)}
    rng = random.Random(0)
    for _ in range(25):
        matcher = new_matcher(straddling, {"json": schema, "key_order": "any", "max_whitespace": 0})
        token_bytes = matcher.vocabulary.grammar_bytes
        for text, allowed in walk(rng, matcher, 80):
            assert allowed == [token for token, data in enumerate(token_bytes) if data and text + data in prefixes], (
                text
            )


def check_against_every_token(tokenizer, rng, constraint, budget):
    """Walks once, and compares each mask with a search for a completion after each token that the grammar allows."""
    matcher = new_matcher(tokenizer, {**constraint, "on_length": "close"}, budget)
    validator = jsonschema.Draft202012Validator(constraint["json"])
    inner = matcher._grammar
    guard = inner._guard
    token_bytes = matcher.vocabulary.grammar_bytes
    fits = matcher.options.minimal_tokenizer.fits
    for num_tokens, (text, allowed) in enumerate(walk(rng, matcher, min(budget, 30))):
        parser_state, finder, *_ = inner._states[-1].progress.settled()
        reserve = guard._reserve.after_any_token(parser_state.level)
        known = inner.closing_text
        assert validator.is_valid(json.loads(text + known))
        mask, without_closing, _ = matcher.compute_mask()
        valid = set(allowed_tokens(mask if without_closing is None else without_closing))
        room = budget - num_tokens - 1
        for token in text_tokens(inner.recognizer.compute_mask(), token_bytes):
            data = token_bytes[token]
            after = finder.parser.consume_bytes(parser_state, data)
            completion = after and finder.shortest_completion(after)
            context = constraint, budget, text, data, completion
            assert (token in valid) == (completion is not None), context
            if completion is None:
                continue
            assert len(completion) <= reserve, context
            if token in allowed:
                assert fits(completion, room) or (known.startswith(data) and fits(known[len(data) :], room)), context
            else:
                assert len(completion) + 3 > room, context  # an unfinished character is charged for its bytes


@pytest.mark.parametrize("key_order", ["schema", "any"])
@pytest.mark.parametrize("schema", OPEN_ENDED, ids=range(len(OPEN_ENDED)))
def test_masks_are_those_of_trying_every_token(straddling, schema, key_order):
    constraint = {"json": schema, "key_order": key_order, "max_whitespace": 1}
    matcher = new_matcher(straddling, {**constraint, "on_length": "close"}, 5000)
    shortest = len(matcher.options.minimal_tokenizer.encode(matcher._grammar.closing_text))
    for budget in (shortest + 1, shortest + 8, 5000):
        check_against_every_token(straddling, random.Random(budget), constraint, budget)


def test_masks_of_random_schemas_are_those_of_trying_every_token(straddling):
    num_checked = 0
    for seed in range(25):
        rng = random.Random(seed)
        constraint = {"json": random_schemas.schema(rng, 2), "key_order": "any", "max_whitespace": 1}
        try:
            check_against_every_token(straddling, rng, constraint, rng.choice([12, 5000]))
        except GrammarError:
            continue  # it has no instance, or none within the budget
        num_checked += 1
    assert num_checked > 14


def test_masks_do_not_depend_on_what_other_threads_have_cached(straddling):
    def masks_of(seed, title):
        constraint = {"json": {**OPEN_ENDED[0], "title": title}, "key_order": "any", "on_length": "close"}
        return list(walk(random.Random(seed), new_matcher(straddling, constraint, 40), 40))

    alone = [masks_of(seed, title=f"only for seed {seed}") for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(masks_of, range(4), ["shared"] * 4)) == alone

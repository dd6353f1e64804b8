"""The last check keeps to its time limit in every keyword, and agrees with jsonschema where that finishes."""

import json
import random
import re
import sys

import jsonschema
import pytest

from surefoot import compile_grammar
from surefoot.structured.json_schema.check_budget import MAX_SECONDS, CheckBudget
from surefoot.structured.json_schema.validator import BoundedValidators, SchemaValidator
from tests.helpers import random_schemas

SLOW_PATTERN = "^([a-z]+_?)+$"
SLOW_KEY = "customer_shipping_address_postcode_of_the_second_line2"
CALLS_IN_THE_LIMIT = 40_000


class CallClock:
    """Counts the calls of Python and C functions while it is entered, and tells the time by them."""

    def __init__(self):
        self.num_calls = 0

    def __call__(self):
        return self.num_calls * MAX_SECONDS / CALLS_IN_THE_LIMIT

    def _count(self, _frame, event, function):
        self.num_calls += event in ("call", "c_call")
        owner = getattr(function, "__self__", None)
        # A match is one call however long it takes, so the user's pattern must never get there.
        if event == "c_call" and isinstance(owner, re.Pattern) and SLOW_PATTERN in owner.pattern:
            pytest.fail("the pattern was given to re")

    def __enter__(self):
        sys.setprofile(self._count)
        return self

    def __exit__(self, *_):
        sys.setprofile(None)


def check_counting(schema, *values):
    """The verdicts on values that are checked one after the other, and the calls that they took in all."""
    validator = SchemaValidator(schema, "2020-12")
    clock = CallClock()
    validators = BoundedValidators(CheckBudget(clock))
    validators.make("2020-12", True, None)  # builds the class
    with clock:
        verdicts = [validator.validate(json.dumps(value), validators) for value in values]
    return verdicts, clock.num_calls


def nested(keyword, depth, **beside):
    schema = {"properties": {"a": {"type": "integer"}}}
    for _ in range(depth):
        schema = {keyword: [schema], **beside}
    return schema


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
BY_PATTERN = {"patternProperties": {SLOW_PATTERN: {"type": "string"}}}
OBJECTS = [{"n": n} for n in range(300)]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (BY_PATTERN | {"additionalProperties": {"type": "integer"}}, {SLOW_KEY: 7}, {SLOW_KEY: ""}),
        ({"allOf": [BY_PATTERN], "unevaluatedProperties": {"type": "integer"}}, {SLOW_KEY: 7}, {SLOW_KEY: ""}),
        ({"items": DRAFT_7 | BY_PATTERN}, [{SLOW_KEY: 7}], [{SLOW_KEY[:-1]: 7}]),
        ({"propertyNames": {"not": {"pattern": SLOW_PATTERN}}}, {SLOW_KEY: 7}, {SLOW_KEY[:-1]: 7}),
        ({"pattern": "^(a|a?)+$"}, "a" * 80, "a" * 80 + "!"),
        (nested("allOf", 20, unevaluatedProperties=False), {"a": 1}, {"a": 1, "b": 2}),
        (nested("allOf", 20, unevaluatedItems=False), [], [1]),
        ({"uniqueItems": True}, OBJECTS, [*OBJECTS, {"n": 299.0}]),
        ({"format": "regex"}, "[ -\uffff]" * 5000, "("),
        ({"format": "time"}, "20:56:38Z", "noon"),
    ],
)
def test_what_was_slow_is_decided_within_the_limit(schema, valid, invalid):
    verdicts, num_calls = check_counting(schema, valid, invalid)
    assert [verdict is None for verdict in verdicts] == [True, False]
    assert num_calls < CALLS_IN_THE_LIMIT


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (BY_PATTERN | {"properties": {SLOW_KEY: {}}, "required": [SLOW_KEY]}, {SLOW_KEY: 7}),
        (nested("allOf", 20, unevaluatedProperties=False), {"a": 1}),
    ],
)
def test_those_schemas_compile_too(schema, value):
    assert compile_grammar({"json": schema}).admits(json.dumps(value))


ENDLESS = [
    (nested("anyOf", 30, unevaluatedProperties=False), {"a": 1}),
    (nested("oneOf", 30, unevaluatedItems=False), []),
    (
        {
            "items": {"$schema": "https://json-schema.org/draft/2020-12/schema"}
            | nested("anyOf", 30, unevaluatedItems=False)
        },
        [[]],
    ),
    ({"$dynamicAnchor": "a", "items": {"allOf": [{"$dynamicRef": "#a"}] * 4}}, json.loads("[" * 30 + "]" * 30)),
    ({"anyOf": [False] * 100_000}, 1),
    ({"oneOf": [True] * 100_000}, 1),
    ({"contains": True}, [0] * 100_000),
    ({"enum": [[n] for n in range(100_000)]}, [-1]),
    ({"anyOf": [{"required": list(map(str, range(100_000)))}]}, {}),
    ({"uniqueItems": True}, [[n] for n in range(100_000)]),
    ({"patternProperties": {f"^{n}$": {} for n in range(300)}}, dict.fromkeys(map(str, range(300)))),
    ({"pattern": "^(?:(?:(?:ab)*c?)*d?)*$"}, "ab" * 50_000),
    ({"pattern": "|".join(map(str, range(100_000)))}, "x"),
]


@pytest.mark.parametrize(("schema", "value"), ENDLESS, ids=range(len(ENDLESS)))
def test_a_check_that_cannot_finish_gives_up_at_the_limit(schema, value):
    verdicts, num_calls = check_counting(schema, value)
    assert verdicts == [None]
    assert num_calls < 1.1 * CALLS_IN_THE_LIMIT


def test_replies_that_end_together_share_the_limit_and_small_ones_are_still_checked():
    schema = {"type": "object"} | nested("anyOf", 30, unevaluatedProperties=False)
    verdicts, num_calls = check_counting(schema, *[{"a": 1}] * 8, "no object")
    assert verdicts == [None] * 8 + ["'no object' is not of type 'object' at #"]
    assert num_calls < 2.5 * CALLS_IN_THE_LIMIT


def test_the_budget_comes_back_with_time():
    clock = CallClock()
    validators = BoundedValidators(CheckBudget(clock))
    validator = SchemaValidator({"items": {"type": "integer"}}, "2020-12")
    with clock:
        assert validator.validate(json.dumps([0] * 100_000 + [""]), validators) is None
        assert validator.validate(json.dumps([0] * 300 + [""]), validators) is None
        clock.num_calls += 5 * CALLS_IN_THE_LIMIT
        assert validator.validate(json.dumps([0] * 300 + [""]), validators) is not None


@pytest.mark.slow
def test_the_replaced_keywords_agree_with_jsonschema():
    validators = BoundedValidators(CheckBudget(lambda: 0.0))
    num_valid = 0
    for seed in range(600):
        rng = random.Random(seed)
        schema = random_schemas.schema(rng, rng.randint(1, 3))
        oracle = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        validator = SchemaValidator(schema, "2020-12")
        for value in (random_schemas.value(rng) for _ in range(15)):
            is_valid = oracle.is_valid(value)
            assert (validator.validate(json.dumps(value), validators) is None) == is_valid, (schema, value)
            num_valid += is_valid
    assert 1000 < num_valid < 8000

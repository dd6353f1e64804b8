"""Fuzzes the pattern translator and the schema layer: every input compiles or gets a `GrammarError` that explains.

Each input is compiled in a worker, under its caps on memory and time. With SUREFOOT_FUZZ_SECONDS set, each test goes on
with further seeds for that long.
"""

import os
import re
import time
from collections import Counter
from itertools import chain, count

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from surefoot import GrammarError, compile_grammar

pytestmark = pytest.mark.slow

FUZZ_SECONDS = float(os.environ.get("SUREFOOT_FUZZ_SECONDS", "0"))
EXAMPLES_PER_SEED = 120
MAX_COMPILE_SECONDS = 5
# The worker turns any exception into a GrammarError, so that only its message tells a bug from a refusal.
BUG = re.compile(r"does not compile \(\w*(Error|Exception|StopIteration)\b|crashed")
AT_A_CAP = re.compile("did not compile within|GB to compile")

PATTERN_ATOMS = st.sampled_from(
    [
        *"ab1 é猫😀.-\0\n\ud800",
        *(r"\w", r"\W", r"\d", r"\S", r"\pL", r"\P{Lu}", r"\u{1F600}", r"\ud83d\ude00", r"\x00", r"\cA", r"\Qa.\E"),
        *("[a-z]", "[^]", "[]", "[^]a]", "[[:alpha:]]", "[^[:^space:]]", r"[\w-.]", r"[\0-\U0010ffff]", r"[^\s\S]"),
    ]
)
PATTERN_ANCHORS = st.sampled_from(["^", "$", r"\b", r"\B", r"\A", r"\z", ""])
PATTERN_SCRAPS = st.sampled_from(
    [
        *"()[]{}|*+?\\^-:#,0",
        *(
            "(?",
            "(?i)",
            "(?x)",
            "(?u)",
            "(?a)",
            "(?L)",
            "(?m)",
            "(?#",
            "(?P<a>",
            "(?<a>",
            "(?<=",
            "(?>",
            "(?(1)",
            "[:",
            ":]",
        ),
        *(r"\1", r"\k", r"\p", r"\p{", r"\p{a=}", r"\u{", r"\N{", r"\Q", r"\U99999999", "{99999999999}", "{2,1}"),
    ]
)
QUANTIFIERS = st.sampled_from(
    ["", "?", "*", "+", "*?", "{0}", "{2}", "{,3}", "{2,}", "{1,40}", "{300}", "{0,4000000000}"]
)
GROUPS = st.sampled_from(["(", "(?:", "(?=", "(?!", "(?i:", "(?u:", "(?a:", "(?s:"])
WELL_FORMED_PATTERNS = st.recursive(
    st.tuples(PATTERN_ATOMS, QUANTIFIERS).map("".join) | PATTERN_ANCHORS,
    lambda inner: st.one_of(
        st.lists(inner, min_size=2, max_size=4).map("".join),
        st.tuples(GROUPS, st.lists(inner, min_size=1, max_size=3).map("|".join), st.just(")"), QUANTIFIERS).map(
            "".join
        ),
    ),
    max_leaves=10,
)
PATTERNS = st.one_of(
    WELL_FORMED_PATTERNS,
    st.lists(WELL_FORMED_PATTERNS | PATTERN_SCRAPS | st.characters(), min_size=1, max_size=5).map("".join),
)
PATTERN_CONSTRAINTS = st.builds(
    lambda pattern, place: place(pattern),
    PATTERNS,
    st.sampled_from(
        [
            lambda pattern: {"regex": pattern},
            lambda pattern: {"json": {"type": "string", "pattern": f"^{pattern}$"}},
            lambda pattern: {"json": {"type": "string", "pattern": pattern, "maxLength": 9}},
            lambda pattern: {"json": {"type": "string", "not": {"pattern": pattern}}},
            lambda pattern: {"json": {"enum": ["a", "ab é"], "pattern": pattern}},
            lambda pattern: {"json": {"properties": {"a": {}}, "patternProperties": {pattern: {"type": "null"}}}},
        ]
    ),
)

KEYS = st.sampled_from(["a", "b", "kind", "", "a/~%", "é", "\ud800", "$ref", "type"])
NUMBERS = st.sampled_from([0, 1, 2, 3, -1, 0.5, 0.1, 2.0, 1e-320, 1e308, -1e308, 2**63, 10**400])
COUNTS = st.sampled_from([0, 1, 1, 2, 2, 3, 3, 2.0, 40, 10**9, 1e30])
SCALARS = st.none() | st.booleans() | NUMBERS | KEYS
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2), max_leaves=3
)
TYPES = st.sampled_from(["object", "array", "string", "integer", "number", "boolean", "null"])
REFERENCES = st.sampled_from(
    [
        *("#", "#/$defs/a", "#/$defs/b", "#/components/schemas/a", "#/components/schemas/b"),
        *(
            "#/$defs",
            "#/properties/a",
            "#/allOf/0",
            "#/oneOf/-1",
            "#/enum/0",
            "#/type",
            "#a",
            "a",
            "",
            "http://[",
            "urn:a",
        ),
    ]
)
DRAFTS = st.sampled_from(["draft-04", "draft-06", "draft-07", "draft/2019-09", "draft/2020-12"])
DISCRIMINATORS = st.fixed_dictionaries(
    {"propertyName": KEYS}, optional={"mapping": st.dictionaries(KEYS, REFERENCES, max_size=2)}
)


def keyword(names, arguments):
    return st.tuples(st.sampled_from(names.split()), arguments)


ASSERTIONS = st.one_of(
    keyword("type", TYPES | st.lists(TYPES, min_size=1, max_size=3, unique=True)),
    keyword("minimum maximum exclusiveMinimum exclusiveMaximum multipleOf", NUMBERS),
    keyword("minLength maxLength minItems maxItems minProperties maxProperties minContains maxContains", COUNTS),
    keyword("uniqueItems nullable $recursiveAnchor exclusiveMinimum", st.booleans()),
    keyword("required", st.lists(KEYS, max_size=2, unique=True)),
    keyword("dependentRequired dependencies", st.dictionaries(KEYS, st.lists(KEYS, max_size=1), max_size=2)),
    keyword("enum", st.lists(VALUES, max_size=3)),
    keyword("const default minimun", VALUES),
    keyword("pattern", st.sampled_from(["^a", r"\bb$", "(", r"(a)\1", "^(?!a)"])),
    keyword("format", st.sampled_from(["date", "uuid", "hostname", "int32"])),
    keyword("$ref $ref $ref $dynamicRef $recursiveRef $id id", REFERENCES),
    keyword("$anchor $dynamicAnchor", st.just("a")),
    keyword("$schema", DRAFTS.map("http://json-schema.org/{}/schema#".format)),
    keyword("discriminator", DISCRIMINATORS),
    keyword("type required properties items allOf oneOf if not format $ref $id discriminator components", VALUES),
)


def schemas_around(inner):
    applicators = st.one_of(
        keyword("not if then else items additionalItems unevaluatedItems contains", inner),
        keyword("additionalProperties unevaluatedProperties propertyNames", inner),
        keyword("allOf anyOf oneOf oneOf prefixItems items", st.lists(inner, min_size=1, max_size=3)),
        keyword(
            "properties properties patternProperties dependentSchemas dependencies",
            st.dictionaries(KEYS, inner, max_size=2),
        ),
    )
    return st.builds(
        lambda *lists: dict(chain(*lists)),
        st.lists(applicators, min_size=1, max_size=2),
        st.lists(ASSERTIONS, max_size=2),
    )


LEAVES = st.lists(ASSERTIONS, max_size=3).map(dict) | st.booleans() | REFERENCES.map(lambda target: {"$ref": target})
SUBSCHEMAS = LEAVES | schemas_around(LEAVES)
DEFINITIONS = st.fixed_dictionaries({"a": SUBSCHEMAS, "b": SUBSCHEMAS})
SCHEMA_CONSTRAINTS = st.fixed_dictionaries(
    {
        "json": st.builds(
            lambda root, definitions, is_openapi: (
                root | ({"components": {"schemas": definitions}} if is_openapi else {"$defs": definitions})
            ),
            schemas_around(SUBSCHEMAS) | st.lists(ASSERTIONS, max_size=4).map(dict),
            DEFINITIONS,
            st.booleans(),
        ),
        "strict": st.booleans(),
        "disable_additional_properties": st.booleans(),
    }
)


def outcome_of(constraint):
    try:
        compile_grammar(constraint, max_compile_seconds=MAX_COMPILE_SECONDS)
    except GrammarError as error:
        message = str(error)
    else:
        return "compiled"
    for outcome, sign in (("bug", BUG), ("stopped at a cap", AT_A_CAP)):
        if sign.search(message):
            print(f"{outcome}: {message}: {constraint!a}", flush=True)
            return outcome
    return "refused"


@pytest.mark.parametrize("constraints", [PATTERN_CONSTRAINTS, SCHEMA_CONSTRAINTS], ids=["patterns", "schemas"])
def test_every_input_compiles_or_is_refused(constraints):
    outcomes = Counter()
    deadline = time.monotonic() + FUZZ_SECONDS
    for number in count():

        @seed(number)
        @settings(
            max_examples=EXAMPLES_PER_SEED,
            phases=[Phase.generate],
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(constraints)
        def run(constraint):
            outcomes[outcome_of(constraint)] += 1

        run()
        if time.monotonic() > deadline:
            break
    print(dict(outcomes))
    assert outcomes["bug"] == 0, outcomes
    assert min(outcomes["compiled"], outcomes["refused"]) > outcomes.total() / 10, outcomes
    assert outcomes["stopped at a cap"] < outcomes.total() / 20, outcomes


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"if": [{}], "else": {}}, "'if' at # cannot be enforced (it is malformed)"),
        ({"$recursiveRef": "#"}, "reference at # leads back to itself"),
        ({"type": "string", "minLength": 10**9}, "its 'minLength' is above the limit of 1,000,000"),
        ({"type": "object", "minProperties": 1e30}, "its 'minProperties' is above the limit"),
        ({"type": "number", "minimum": 10**400}, "its 'minimum' is above the limit"),
    ],
)
def test_what_fuzzing_found_is_refused_with_its_cause(schema, message):
    with pytest.raises(GrammarError, match=re.escape(message)):
        compile_grammar({"json": schema})

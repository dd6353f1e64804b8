"""Quote masks against a list of every valid reply, over awkward sources and tokens that cross every boundary."""

import functools
import json
import random
import re
from bisect import bisect_left
from itertools import permutations, product

import pytest

from surefoot import GrammarError
from surefoot.structured.compile.compiler import GrammarCompiler
from surefoot.structured.constraint import Constraint
from surefoot.structured.matcher import MatcherOptions
from surefoot.structured.quotes.source import Source
from surefoot.structured.tokens.bitmask import allowed_tokens
from surefoot.structured.tokens.vocabulary import Vocabulary
from tests.helpers.quotes import PIECES, QUOTE, all_spans, compact, or_null, random_source, record

STOP = 0
NUM_SOURCES = 12
DIGITS = {**QUOTE, "pattern": "^[0-9]+$"}
SHORT = {**QUOTE, "maxLength": 2}


def matching(pattern, spans):
    return [span for span in spans if re.search(pattern, span)]


def digits(spans):
    return matching(r"\A[0-9]+\Z", spans)


def short(spans):
    return [span for span in spans if len(span) <= 2]


def unique(items, *sizes):
    return [list(each) for size in sizes for each in permutations(items, size)]


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


# Each has a schema, and a function from a source's spans to all its instances.
CASES = {
    "alone": (QUOTE, list),
    "lengths": ({**QUOTE, "minLength": 3, "maxLength": 5}, lambda spans: [s for s in spans if 3 <= len(s) <= 5]),
    "pattern": (
        or_null({**QUOTE, "pattern": "[a北😀]", "minLength": 2, "maxLength": 6}),
        lambda spans: [None, *(s for s in matching("[a北😀]", spans) if 2 <= len(s) <= 6)],
    ),
    "pairs of characters": (
        {**QUOTE, "pattern": r"^([\s\S]{2})+$"},
        lambda spans: [s for s in spans if len(s) % 2 == 0],
    ),
    "enum": (
        {**QUOTE, "enum": ["a", "ab", "北", '"', "b"]},
        lambda spans: [s for s in spans if s in ("a", "ab", "北", '"', "b")],
    ),
    "fields": (
        record(a=SHORT, b=or_null(DIGITS)),
        lambda spans: [{"a": a, "b": b} for a in short(spans) for b in [None, *digits(spans)]],
    ),
    "optional": (
        record(optional="ac", a=DIGITS, b={"enum": ["x", True]}, c=array(DIGITS, minItems=1, maxItems=1)),
        lambda spans: [
            {**a, "b": b, **c}
            for a in [{}, *({"a": s} for s in digits(spans))]
            for b in ("x", True)
            for c in [{}, *({"c": [s]} for s in digits(spans))]
        ],
    ),
    "or a word": (
        record(a={"anyOf": [QUOTE, DIGITS, {"enum": ["abc", "北方", "1"]}]}),
        lambda spans: [{"a": a} for a in [*spans, "abc", "北方", "1"]],
    ),
    "branches": (
        {"anyOf": [record(a=SHORT, b={"const": True}), record(a={"enum": ["a", "zz"]}, c=DIGITS)]},
        lambda spans: [
            *({"a": a, "b": True} for a in short(spans)),
            *({"a": a, "c": c} for a in ("a", "zz") for c in digits(spans)),
        ],
    ),
    "list": (
        record(a=array(SHORT, maxItems=2), b=array(DIGITS, maxItems=1)),
        lambda spans: [
            {"a": list(a), "b": b}
            for size in range(3)
            for a in product(short(spans), repeat=size)
            for b in unique(digits(spans), 0, 1)
        ],
    ),
    "set": (array(SHORT, uniqueItems=True, minItems=2, maxItems=3), lambda spans: unique(short(spans), 2, 3)),
    "set of any length": (array(QUOTE, uniqueItems=True, maxItems=2), lambda spans: unique(spans, 0, 1, 2)),
    "set of records": (
        array(record(a=SHORT), uniqueItems=True, maxItems=2),
        lambda spans: unique([{"a": a} for a in short(spans)], 0, 1, 2),
    ),
    "contains": (
        array(SHORT, contains={"pattern": "[a-z北]"}, maxItems=2),
        lambda spans: [
            list(items) for size in (1, 2) for items in product(short(spans), repeat=size) if matching("[a-z北]", items)
        ],
    ),
}


@functools.cache
def vocabulary():
    """Every byte, and pieces of JSON that are cut anywhere, even within a character or an escape."""
    rng = random.Random(0)
    tokens = {bytes([byte]) for byte in range(256)}
    while len(tokens) < 2500:
        a, b = ("".join(rng.choices(PIECES, k=rng.randint(1, 2))) for _ in "ab")
        text = compact(rng.choice([[a, b], {"a": a, "b": b}, {"a": [a], "c": None}, [{"a": a}, {"a": b}]]))
        start = rng.randrange(len(text))
        tokens.add(text[start : start + rng.choice([2, 2, 3, 3, 4, 6, 9])])
    return Vocabulary([b"</s>", *sorted(tokens), b"ab " * 8], frozenset([STOP]))


@functools.cache
def compiler():
    return GrammarCompiler(vocabulary())


def bind(schema, source, **options):
    return compiler().submit(Constraint(json=schema, **options).job, 60).result().with_source(Source(source), 60)


def new_matcher(grammar, budget=None):
    return grammar.matcher(MatcherOptions([STOP], vocabulary().minimal_tokenizer(), close_within=budget))


def expected_tokens(replies, text):
    """The tokens after which the text is still the start of one of the sorted replies."""

    def is_start(data):
        index = bisect_left(replies, data)
        return index < len(replies) and replies[index].startswith(data)

    index = vocabulary().index
    tokens = {STOP} if text in replies else set()
    starts = [b""]
    for start in starts:  # the list grows during the loop
        starts += [longer for longer in index.extensions(start) if is_start(text + longer)]
        tokens.update(index.with_text(start))
    return tokens


def walk(matcher, rng, check=lambda text, tokens: None):
    """Writes random allowed tokens until the reply ends. Returns its text and its number of tokens."""
    text = b""
    for count in range(1000):
        tokens = [token for token in allowed_tokens(matcher.compute_mask().mask) if token < vocabulary().size]
        assert tokens, (text, matcher.failure)
        check(text, tokens)
        token = rng.choice(tokens)
        if token == STOP:
            return text, count
        assert matcher.consume_token(token), (text, token)
        text += vocabulary().token_bytes[token]
    raise AssertionError(text)


def strings_in(value, pointer=""):
    if isinstance(value, str):
        yield pointer, value
    elif isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from strings_in(inner, f"{pointer}/{key}")


def sources_with_replies(name, **options):
    """Yields seeded sources, each with its grammar and all its replies. One that has no reply must be refused."""
    schema, instances = CASES[name]
    rng = random.Random(name)
    for _ in range(NUM_SOURCES):
        source = random_source(rng, rng.randint(0, 9))
        replies = sorted(set(map(compact, instances(all_spans(source)))))
        if replies:
            yield rng, source, bind(schema, source, max_whitespace=0, **options), replies
        else:
            with pytest.raises(GrammarError, match="source"):
                bind(schema, source, max_whitespace=0, **options)


@pytest.mark.parametrize("name", CASES)
def test_a_mask_has_exactly_the_tokens_that_lead_to_a_valid_reply(name):
    for rng, source, grammar, replies in sources_with_replies(name):

        def check(text, tokens, source=source, replies=replies):
            assert set(tokens) == expected_tokens(replies, text), (source, text)

        for _ in range(4):
            text, _ = walk(new_matcher(grammar), rng, check)
            assert grammar.validator.validate(text.decode()) is None
            if name not in ("optional", "or a word", "branches"):  # which have other strings too
                spans = all_spans(source)
                expected = {pointer: spans[value] for pointer, value in strings_in(json.loads(text))}
                assert grammar.quotes.spans(text.decode()) == expected


@pytest.mark.parametrize("name", CASES)
def test_a_reply_closes_within_any_budget_that_is_accepted(name):
    for rng, source, grammar, replies in sources_with_replies(name, on_length="close"):
        shortest = len(vocabulary().minimal_tokenizer().encode(new_matcher(grammar)._grammar.closing_text))
        for budget in (shortest, shortest + rng.randint(1, 6)):
            text, num_tokens = walk(new_matcher(grammar, budget), rng)
            assert text in replies, source
            assert num_tokens <= budget, (source, text)


def test_every_span_can_be_written_in_any_tokens():
    rng = random.Random(1)
    for _ in range(NUM_SOURCES):
        source = random_source(rng, 10)
        grammar = bind(record(a=or_null(QUOTE)), source)
        for value in all_spans(source):
            matcher = new_matcher(grammar)
            rest = json.dumps({"a": value}, ensure_ascii=False, indent=rng.choice([None, 1])).encode()
            while rest:
                token = rng.choice(list(vocabulary().classes.prefixes_of(rest)))
                assert token in allowed_tokens(matcher.compute_mask().mask), (source, value, rest)
                assert matcher.consume_token(token)
                rest = rest[len(vocabulary().token_bytes[token]) :]
            assert matcher.compute_mask().may_stop


@pytest.mark.parametrize("name", ["alone", "lengths", "pattern", "set"])
def test_masks_are_exact_where_a_text_occurs_in_many_places(name):
    schema, instances = CASES[name]
    rng = random.Random(name)
    source = "".join(rng.choices(["ab ", "ab ", "ab ", "ab ", 'a"', "北"], k=30)) + "ab " * 130
    grammar = bind(schema, source, max_whitespace=0)
    replies = sorted(map(compact, instances(all_spans(source))))

    def check(text, tokens):
        assert set(tokens) == expected_tokens(replies, text), text

    for _ in range(10):
        walk(new_matcher(grammar), rng, check)


@pytest.mark.parametrize("backend", ["auto", "xgrammar"])
@pytest.mark.parametrize("on_length", ["truncate", "close"])
def test_quotes_beside_free_text_and_whitespace_meet_no_dead_end(backend, on_length):
    free = {"type": "string", "maxLength": 3}
    either = {"anyOf": [record(a=QUOTE, b={"const": True}), record(a=free, c=or_null(DIGITS))]}
    schema = record(optional="c", a=array(either, maxItems=2, uniqueItems=True), b=free, c=DIGITS)
    rng = random.Random(backend)
    for _ in range(5):
        source = random_source(rng, 9)
        grammar = bind(schema, source, key_order="any", max_whitespace=2, backend=backend, on_length=on_length)
        text, num_tokens = walk(new_matcher(grammar, 24 if on_length == "close" else None), rng)
        assert num_tokens <= 24 or on_length == "truncate"
        reply = json.loads(text)
        quoted = [item["a"] if "b" in item else item["c"] for item in reply["a"]]
        assert {*quoted, reply.get("c")} <= {None, *all_spans(source)}


def test_the_index_has_the_spans_of_a_naive_enumeration():
    rng = random.Random(2)
    for _ in range(300):
        text = random_source(rng, 8)
        source = Source(text)
        spans = all_spans(text)
        for value in {text[start:end] for start in range(len(text)) for end in range(len(text) + 1)}:
            assert source.find(value) == spans.get(value), (text, value)

"""What the guard costs, counted in Python calls so that the machine's speed does not matter."""

import json
import math
import random
import sys
from itertools import product

import pytest

from surefoot import compile_grammar
from surefoot.structured.guard.cache import BoundedCache
from surefoot.structured.guard.completion import CompletionFinder
from surefoot.structured.matcher import MatcherOptions
from surefoot.structured.regex.regex import Regex
from surefoot.structured.tokens.bitmask import allows
from surefoot.structured.tokens.vocabulary import Vocabulary
from tests.helpers import tiny

pytestmark = pytest.mark.slow

WORDS = ["".join(syllables) for syllables in product(["ka", "lo", "mi", "nu", "pe", "ro", "su", "ti"], repeat=3)]
random.Random(0).shuffle(WORDS)
STRING = {"type": "string"}
AMPLE_BUDGET = 8192


@pytest.fixture(scope="module")
def word_tokenizer():
    return tiny.byte_tokenizer(400, [json.dumps(WORDS[:40]), json.dumps(dict.fromkeys(WORDS[:40], "lo"))])


def calls_per_token(tokenizer, constraint, text, budget=None):
    """The mean number of Python calls that a mask and its token take, for a text that the constraint must allow."""
    on_length = "truncate" if budget is None else "close"
    compiled = compile_grammar({**constraint, "on_length": on_length}, tokenizer)._compiled
    minimal_tokenizer = compiled.vocabulary.minimal_tokenizer()
    matcher = compiled.matcher(MatcherOptions([tokenizer.eos_token_id], minimal_tokenizer, budget))
    tokens = minimal_tokenizer.encode(text.encode())
    num_calls = 0

    def count(frame, event, argument):
        nonlocal num_calls
        num_calls += event == "call"

    previous = sys.getprofile()
    sys.setprofile(count)
    try:
        for token in tokens:
            assert allows(matcher.compute_mask().mask, token)
            assert matcher.consume_token(token)
    finally:
        sys.setprofile(previous)
    return num_calls / len(tokens)


@pytest.mark.parametrize("budget", [None, AMPLE_BUDGET])
@pytest.mark.parametrize(
    ("items", "values"),
    [(STRING, WORDS), ({**STRING, "maxLength": 12}, WORDS), ({"type": "integer"}, range(400))],
    ids=["strings", "short strings", "integers"],
)
def test_min_items_adds_no_work_to_the_masks_of_unique_items(word_tokenizer, items, values, budget):
    schema = {"type": "array", "items": items, "uniqueItems": True}
    text = json.dumps(list(values[:30]))[:-1]
    without = calls_per_token(word_tokenizer, {"json": schema}, text, budget)
    assert calls_per_token(word_tokenizer, {"json": {**schema, "minItems": 400}}, text, budget) < 1.5 * without


def test_earlier_items_add_no_work_to_the_masks_of_unique_strings(word_tokenizer):
    constraint = {"json": {"type": "array", "items": STRING, "uniqueItems": True, "minItems": 400}}
    early = calls_per_token(word_tokenizer, constraint, json.dumps(WORDS[:20])[:-1])
    assert calls_per_token(word_tokenizer, constraint, json.dumps(WORDS[:400])) < 1.5 * early


@pytest.mark.parametrize("budget", [None, AMPLE_BUDGET])
@pytest.mark.parametrize("declared_only", [True, False])
def test_many_counted_keys_in_any_order_cost_about_what_a_few_do(word_tokenizer, declared_only, budget):
    def calls(num_keys, **keywords):
        schema = {"type": "object", "properties": dict.fromkeys(WORDS[:num_keys], STRING), **keywords}
        constraint = {"json": schema, "key_order": "any", "disable_additional_properties": declared_only}
        return calls_per_token(word_tokenizer, constraint, json.dumps(dict.fromkeys(WORDS[19::-1], "lo")), budget)

    many = calls(200, minProperties=20)
    assert many < 2 * calls(21)
    assert many < 400


def test_no_completion_is_searched_for_until_the_budget_is_near(word_tokenizer, monkeypatch):
    searches = []
    search = CompletionFinder.shortest_completion
    monkeypatch.setattr(CompletionFinder, "shortest_completion", lambda *args: searches.append(1) or search(*args))
    properties = {
        "day": {**STRING, "format": "date"},
        "code": {**STRING, "pattern": "^[a-z]+$", "maxLength": 9},
        "state": {**STRING, "oneOf": [{"pattern": word} for word in ("NEW", "OPEN", "SIGNED", "EXECUTED", "REJECTED")]},
        "tags": {"type": "array", "items": STRING, "uniqueItems": True},
    }
    constraint = {"json": {"type": "object", "properties": properties, "required": ["day"]}, "key_order": "any"}
    text = json.dumps({"tags": WORDS[:3], "code": "kalo", "day": "2024-02-29"})
    calls_per_token(word_tokenizer, constraint, text, AMPLE_BUDGET)
    assert not searches
    calls_per_token(word_tokenizer, constraint, text, budget=len(text))
    assert searches


def test_branches_that_a_string_has_ruled_out_are_not_searched(monkeypatch):
    states = ["NEW", "ON_APPROVAL", "ON_SIGNING", "ON_MODIFICATION", "EXECUTED", "DEPRECATED", "REJECTED"]
    schema = {**STRING, "oneOf": [{"pattern": state} for state in states]}
    guard = compile_grammar({"json": schema, "on_length": "close"})._compiled._guard
    derivatives = []
    compute = Regex._compute_derivative
    monkeypatch.setattr(Regex, "_compute_derivative", lambda *args: derivatives.append(1) or compute(*args))
    assert guard.advance(guard.start, b'"a NEW b', None).completion == b'"'
    assert guard.advance(guard.start, b'"a NEW EXECUTED', None) is None
    assert len(derivatives) < 5000


def test_token_counts_agree_with_a_search_of_all_encodings():
    rng = random.Random(0)
    pieces = sorted({bytes(rng.choices(b"ab", k=rng.choice([1, 2, 3, 4, 5, 9, 17, 32]))) for _ in range(40)})
    vocabulary = Vocabulary(pieces)
    for _ in range(60):
        banned = frozenset(rng.sample(range(len(pieces)), 3))
        usable = [piece for token, piece in enumerate(pieces) if token not in banned]
        text = b"".join(rng.choices(pieces, k=rng.randrange(1, 50)))
        expected = 0
        for end in range(len(text), 0, -128):  # a text is encoded in chunks, which are counted from its end
            rests = {text[max(0, end - 128) : end]}
            while rests and b"" not in rests:
                rests = {rest[len(piece) :] for rest in rests for piece in usable if rest.startswith(piece)}
                expected += 1 if rests else math.inf
        tokenizer = vocabulary.minimal_tokenizer(banned)
        tokens = tokenizer.encode(text)
        if tokens is None:
            assert expected == math.inf
            assert not tokenizer.fits(text, len(text))
        else:
            assert (len(tokens), b"".join(pieces[token] for token in tokens)) == (expected, text)
            assert tokenizer.fits(text, expected)
            assert not tokenizer.fits(text, expected - 1)


def test_a_bounded_cache_keeps_what_is_used_and_drops_the_rest():
    cache = BoundedCache(8)
    for key in range(100):
        cache.put(key, str(key))
        assert cache.get(0) == "0"
    assert sum(key in cache._newer or key in cache._older for key in range(100)) <= 8

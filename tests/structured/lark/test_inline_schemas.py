"""A `%json` inside a Lark grammar has no guard behind it, and its rules enforce all that the released version did."""

import itertools
import json
import re
from decimal import Decimal

import jsonschema
import pytest

from surefoot import GrammarError, compile_grammar

pytestmark = pytest.mark.slow
in_both_places = pytest.mark.parametrize("place", ["grammar", "tag"])


def compile_lark(text, place, **options):
    tag = {"format": {"type": "grammar", "syntax": "lark", "grammar": text}}
    constraint = {"grammar": text} if place == "grammar" else {"structural_tag": tag}
    return compile_grammar({**constraint, **options}, max_compile_seconds=60)


def compile_inline(schema, place, **options):
    return compile_lark(f'start: "<" %json {json.dumps(schema)} ">"\n%ignore "_"', place, **options)


def is_valid(schema, text):
    """Numbers are read as decimals, so that jsonschema divides exactly."""
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(schema), parse_float=Decimal))
    return validator.is_valid(json.loads(text, parse_float=Decimal))


INTEGERS = [*map(str, range(-15, 62)), "86400", "86401", "172800", "259100", "7" * 20, "6" + "0" * 19]
DECIMALS = [*map(str, range(-2, 5)), *(str(Decimal(count) / 20) for count in range(-30, 31)), "19.99", "0.07", "0.251"]


@in_both_places
@pytest.mark.parametrize(
    ("schema", "texts"),
    [
        ({"type": "integer", "multipleOf": 7}, INTEGERS),
        ({"type": "integer", "multipleOf": 5, "exclusiveMinimum": -10, "maximum": 50}, INTEGERS),
        ({"type": "integer", "multipleOf": 86400, "minimum": 0, "maximum": 10**9}, INTEGERS),
        ({"type": "integer", "allOf": [{"multipleOf": 1.5}, {"multipleOf": 4}]}, INTEGERS),
        ({"type": "integer", "anyOf": [{"multipleOf": 3}, {"minimum": 500}]}, INTEGERS),
        ({"type": "number", "multipleOf": 0.25}, DECIMALS),
        ({"type": "number", "multipleOf": 0.15, "minimum": -1, "maximum": 3}, DECIMALS),
        ({"type": "number", "multipleOf": 0.01}, DECIMALS),
    ],
)
def test_exactly_the_multiples_are_admitted(schema, texts, place):
    grammar = compile_inline(schema, place)
    assert [text for text in texts if grammar.admits(f"<{text}>")] == [text for text in texts if is_valid(schema, text)]


def test_multiples_with_too_large_an_automaton_are_narrowed():
    grammar = compile_inline({"type": "integer", "multipleOf": 1_000_003}, "grammar")
    assert [(note.kind, note.keyword) for note in grammar.notes] == [("narrowed", "multipleOf")]
    assert grammar.admits("<-2000006>")
    assert not grammar.admits("<2000007>")


@in_both_places
@pytest.mark.parametrize(
    "keywords",
    [
        {"maxProperties": 2, "additionalProperties": True},
        {"maxProperties": 0},
        {"minProperties": 2},
        {"minProperties": 2, "maxProperties": 2, "required": ["b"]},
        {"minProperties": 2, "maxProperties": 3, "required": ["b"], "additionalProperties": True},
    ],
)
def test_properties_are_counted(keywords, place):
    schema = {"type": "object", "properties": {key: {"const": 1} for key in "abc"}, "additionalProperties": False}
    schema |= keywords
    grammar = compile_inline(schema, place)
    for size in range(6):
        for keys in itertools.combinations("abcxy", size):
            text = json.dumps(dict.fromkeys(keys, 1))
            assert grammar.admits(f"<{text}>") == is_valid(schema, text), text


@in_both_places
@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "object", "minProperties": 2}, "minProperties"),  # one key could come twice
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "contains": {"const": 1}}, "contains"),
        ({"type": "integer", "not": {"multipleOf": 3}}, "multipleOf"),
    ],
)
def test_what_only_the_guard_can_enforce_is_refused(schema, keyword, place):
    with pytest.raises(GrammarError, match=f"'{keyword}' at .* needs the guard"):
        compile_inline(schema, place)


@in_both_places
@pytest.mark.parametrize(
    ("options", "admitted", "rejected"),
    [
        ({}, ['[1, {"é\\n": 2}]'], ["[1,_2]"]),
        ({"item_separator": ";", "key_separator": "="}, ['[1 ; {"a"=2}]'], ["[1,2]", '[{"a":2}]']),
        ({"item_separator": ", ?", "whitespace_flexible": False}, ["[1,2, 3]"], ["[1,  2]", "[ 1]"]),
        ({"whitespace_pattern": r"\n{1,3}"}, ["[\n\n\n1,2\n]"], ["[1, 2]", "[\n\n\n\n]"]),
        ({"json_allowed_escapes": 'n"'}, [r'["é\n\""]'], [r'["\t"]', r'["\u00e9"]', r'[{"\\":1}]', r'["\u0001"]']),
    ],
)
def test_x_guidance_sets_how_the_value_is_written(options, admitted, rejected, place):
    schema = {"type": "array", "x-guidance": options}
    inner = compile_inline(schema, place)
    whole = compile_lark(f"start: %json {json.dumps(schema)}", place)
    for text in admitted + rejected:
        assert inner.admits(f"<{text}>") == whole.admits(text) == (text in admitted), text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"indent": 2}, "'indent', in %json on line 1, is not an option"),
        ({"item_separator": 1}, "give a string"),
        ({"key_separator": "("}, "is not a pattern that can be enforced"),
        ({"whitespace_pattern": r"[^\s\S]"}, "matches no text"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(GrammarError, match=re.escape(message)):
        compile_inline({"x-guidance": options}, "grammar")


@in_both_places
def test_patterns_are_read_by_the_schema_layer(place):
    grammar = compile_inline({"type": "string", "pattern": "^(?!a)[a-cé]+$", "maxLength": 2}, place)
    assert [text for text in ("a", "bé", "ab", "bbb", "d") if grammar.admits(f'<"{text}">')] == ["bé"]


def test_faults_that_change_no_meaning_are_passed_over():
    grammar = compile_inline({"type": ["object", "object"], "title": 3, "required": ["a", "a"]}, "grammar")
    assert grammar.admits('<{"a":1}>')
    assert not grammar.admits("<{}>")
    unknown = compile_inline({"colour": "string"}, "grammar")
    assert [(note.kind, note.keyword) for note in unknown.notes] == [("annotation", "colour")]
    assert unknown.admits("<1>")

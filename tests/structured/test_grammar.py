"""Which texts a compiled grammar admits, on each backend, and which constraints `compile_grammar` refuses."""

import decimal
import json
import math
import re

import pytest
from pydantic import BaseModel, HttpUrl

from surefoot import GrammarError, OptionError, compile_grammar
from tests.helpers import tiny

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
NO_DEFAULTS = {"disable_additional_properties": False}
A_OR_B = {"oneOf": [{"properties": {key: DIGIT}, "required": [key]} for key in "ab"]}
CONDITIONAL = {
    "properties": {"kind": {"enum": ["cat", "dog"]}, "n": DIGIT},
    "required": ["kind", "n"],
    "if": {"properties": {"kind": {"const": "cat"}}},
    "then": {"properties": {"n": {"minimum": 5}}},
}


class Product(BaseModel):
    price: decimal.Decimal
    link: HttpUrl
    most: float = math.inf


def string(**keywords):
    return {"json": {"type": "string", **keywords}}


def unique(items):
    return {"json": {"type": "array", "items": items, "uniqueItems": True}}


# Each is a constraint, a text that it admits, and a similar text that it rejects.
BOUNDARY_CASES = [
    ({"json_object": True}, '{"a": [1, {"b": null}]}', "[1]"),
    ({"json": True}, '"anything"', "anything"),
    ({"json": {}}, "-1.5e-07", "1."),
    ({"json": {"type": "object"}}, '{"free": 1}', '{"free"}'),
    ({"json": json.dumps(DIGIT)}, "9", "10"),
    ({"json": {"type": "json_schema", "json_schema": {"name": "d", "strict": True, "schema": DIGIT}}}, "9", "10"),
    ({"json": {"name": "d", "schema": DIGIT}}, "9", "10"),
    (string(maxLength=6), '"a b"', '"a\tb"'),
    (string(maxLength=3), r'"a\"b"', r'"a\"bc"'),
    (string(maxLength=1), r'"\ud83d\udc08"', r'"\ud83d"'),
    (string(pattern="a+", maxLength=3), '"bab"', '"aaaa"'),
    (string(pattern="^https://"), '"https://a.b"', '"a https://"'),
    (string(pattern="(?i)^a$"), '"A"', '"b"'),
    (string(pattern=r"^\p{Lu}+$"), '"ÉA"', '"é"'),
    (string(format="date"), '"2024-02-29"', '"2023-02-29"'),
    (string(format="date-time"), '"2000-02-29T23:59:01.5+01:00"', '"1900-02-29T00:00:00Z"'),
    (string(format="time"), '"20:56:38.5Z"', '"20:56:385Z"'),
    (string(format="duration"), '"P1DT12H"', '"PT"'),
    (string(format="email"), '"a.b+c@d.org"', '"a..b@d.org"'),
    (string(format="hostname"), '"a-b.example"', '"-a.example"'),
    (string(format="uri"), '"https://a.b:80/c?d=%20#e"', '"/no/scheme"'),
    (string(format="iri"), '"https://é.example/猫"', '"https://a b"'),
    (string(format="uri-template"), '"/a/{b}{?c,d}"', '"/a/{b"'),
    (string(format="json-pointer"), '"/a~1b"', '"/a~2"'),
    (string(format="regex"), '"^(a|[0-9]{2,4})+$"', '"(a"'),
    ({"json": Product}, '{"price":"19.99","link":"https://a.b"}', '{"price":"1","link":"a.b"}'),
    # The pattern that some releases of pydantic give a Decimal.
    (string(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), '"-19.99"', '"+."'),
    ({"json": {"type": "number", "exclusiveMaximum": 1}}, "0.9999999", "0.99999999999999999999"),
    ({"json": {"type": "integer", "minimum": 10**30}}, str(10**30), str(10**30 - 1)),
    ({"json": {"type": "integer"}, "max_digits": 3}, "-999", "1000"),
    ({"json": {"type": "number"}}, "0." + "3" * 20, "0." + "3" * 21),
    ({"json": {"type": "number", "multipleOf": 0.25}}, "-1.75", "1.7"),
    ({"json": {"type": "integer", "multipleOf": 1_000_003}}, "3000009", "3000008"),
    ({"json": tiny.PET}, '{"name":' + " " * 24 + '"x","age":1}', '{"name":' + " " * 25 + '"x","age":1}'),
    ({"json": tiny.PET}, '{\r\n\t"name":"x",\n\n"age":1}', '{\n\n\n"name":"x","age":1}'),
    ({"json": tiny.PET}, '{"name":"","age":1}', '{"age":1,"name":""}'),
    ({"json": tiny.PET, "key_order": "any"}, '{"age":1,"name":""}', '{"age":1,"name":"","age":1}'),
    ({"json": tiny.PET, "key_order": "any"}, '{"name":"","age":1}', '{"age":1}'),
    ({"json": {"properties": {"a": DIGIT}}}, '{"a": 1}', '{"a": 1, "b": 2}'),
    ({"json": {"properties": {"a": DIGIT}}}, "{}", "1"),
    ({"json": {"properties": {"a": DIGIT}}, **NO_DEFAULTS}, '{"b":2,"a":1,"c":3}', '{"a":"x"}'),
    ({"json": {"properties": {"a": DIGIT}}, **NO_DEFAULTS}, "1", r'{"\u0061":"x"}'),
    ({"json": {"properties": {"ñ": DIGIT}, "additionalProperties": True}}, '{"ñ":1,"b":2}', r'{"\u00f1":null}'),
    ({"json": {"patternProperties": {"^a": DIGIT, "b$": {"minimum": 5}}}}, '{"ab":5,"a":1}', '{"ab":4}'),
    ({"json": {"propertyNames": {"maxLength": 1}, "minProperties": 2}}, '{"a":1,"b":2}', '{"a":1,"a":2}'),
    ({"json": {"type": "object", "maxProperties": 1}}, '{"a":1}', '{"a":1,"b":2}'),
    ({"json": A_OR_B, **NO_DEFAULTS}, '{"a":1,"b":"x"}', '{"a":1,"b":2}'),
    ({"json": A_OR_B}, '{"b":1}', '{"a":1,"b":"x"}'),
    # Limiting the inner object to its declared keys before negating it would let the second text through.
    ({"json": {"properties": {"a": {}, "b": {}}, "not": {"properties": {"a": DIGIT}}}}, '{"a":""}', '{"a":1,"b":1}'),
    ({"json": CONDITIONAL}, '{"kind":"dog","n":1}', '{"kind":"cat","n":1}'),
    ({"json": {"properties": {"a": {}, "b": {}}, "dependencies": {"a": ["b"]}}}, '{"b":1}', '{"a":1}'),
    ({"json": {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": DIGIT}}, '{"a":"","b":1}', '{"b":""}'),
    ({"json": {"enum": [{"a": 1}, {"a": 10}], "unevaluatedProperties": DIGIT}}, '{"a":1}', '{"a":10}'),
    ({"json": {"type": "function", "function": {"name": "f", "parameters": DIGIT}}}, "9", "10"),
    ({"json": {"name": "f", "input_schema": DIGIT}}, "9", "10"),
    ({"json": {"type": "object", "not": {"maxProperties": 1}}}, '{"é":1,"e":2}', r'{"é":1,"\u00e9":2}'),
    (
        {
            "json": {
                "properties": {"a": {}},
                "dependencies": {"a": {"properties": {"b": {}}}},
                "unevaluatedProperties": False,
            }
        },
        '{"a":1}',
        '{"a":1,"b":1}',
    ),
    ({"json": {"allOf": [{"$schema": DRAFT_4, "prefixItems": [DIGIT], "items": {"minimum": 5}}]}}, "[5]", "[1]"),
    ({"json": {"$schema": DRAFT_4, "enum": [1], "not": {"not": {"type": "integer"}}}}, "1", "1.0"),
    ({"json": {"items": DIGIT, "maxItems": 2**53}, "backend": "guidance"}, "[1]", "[10]"),
    (string(pattern=r"^[\w-.]+$"), '"a-b.c"', '"a,b"'),
    ({"grammar": 'start: "a" <[*]> "b"'}, "a?b", "a"),
    ({"json": {"$schema": DRAFT_4, "const": "x"}}, '"x"', '"y"'),
    ({"json": {"type": "array", "items": [{"type": "integer"}]}}, '[1,"x"]', '["x"]'),
    ({"json": {"$defs": {"d": {"$anchor": "d", **DIGIT}}, "items": {"$ref": "#d"}}}, "[1]", "[10]"),
    (unique({}), '[1,true,"1",[1]]', "[1,1.0]"),
    (unique({}), '[{"a":1},{"a":2}]', '[{"a":1,"b":2},{ "b":2,"a":1}]'),
    (unique({"type": "string"}), '["é","e"]', r'["é","\u00e9"]'),
    ({"json": {"contains": DIGIT, "maxContains": 1}}, '["x",1]', "[1,2]"),
    ({"json": {"anyOf": [{"items": DIGIT, "uniqueItems": True}, {"items": {"const": ""}}]}}, '["",""]', "[1,1]"),
    ({"grammar": 'root ::= [a-z]+ "b"'}, "abb", "aba"),
    ({"grammar": 'root ::= [a-z]+ "!"', "backend": "llguidance"}, "ab!", "ab"),
    ({"grammar": 'start: WORD ("," WORD)*\nWORD: /[a-z]+/'}, "a,bc", "a,"),
    ({"regex": ""}, "", " "),
    (
        {
            "structural_tag": {
                "format": {
                    "type": "tag",
                    "begin": "<",
                    "content": {"type": "json_schema", "json_schema": DIGIT},
                    "end": ">",
                }
            }
        },
        "<1>",
        "<10>",
    ),
]


@pytest.mark.parametrize(("constraint", "admitted", "rejected"), BOUNDARY_CASES)
def test_the_grammar_admits_one_text_and_rejects_the_other(tokenizer, constraint, admitted, rejected):
    grammar = compile_grammar(constraint, tokenizer)
    assert grammar.admits(admitted)
    assert not grammar.admits(rejected)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "min_compiled"), [("xgrammar", 55), ("outlines", 25)])
def test_another_backend_agrees_or_declines(tokenizer, backend, min_compiled):
    num_compiled = 0
    for constraint, admitted, rejected in (case for case in BOUNDARY_CASES if "backend" not in case[0]):
        try:
            grammar = compile_grammar({**constraint, "backend": backend}, tokenizer)
        except GrammarError as refusal:
            assert backend in str(refusal)  # noqa: PT017
        else:
            assert grammar.backend == backend, constraint
            assert grammar.admits(admitted), constraint
            assert not grammar.admits(rejected), constraint
            num_compiled += 1
    assert num_compiled >= min_compiled


def tagged(*schemas):
    structures = [{"begin": "<f>", "schema": schema, "end": "</f>"} for schema in schemas]
    return {"structural_tag": {"triggers": ["<"], "structures": structures}}


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"json": {"properties": {"a/b": {"pattern": r"(a)\1"}}}}, "'pattern' at #/properties/a~1b"),
        (
            {"json": {"patternProperties": {"(?<=a)b": {}}}},
            "'patternProperties' at # cannot be enforced (it has a look-b",
        ),
        (string(pattern=r"(?>a)"), "an atomic group"),
        (string(pattern="^(ab$"), "missing ), unterminated subpattern"),
        (string(pattern="a^b"), "no value fits"),
        ({**string(pattern="^a+$", maxLength=3), "backend": "outlines"}, "'pattern' at # cannot be enforced (outlines"),
        ({"json_object": True, "backend": "outlines"}, "the grammar is recursive"),
        ({"grammar": "start: x"}, "does not compile"),
        ({"grammar": 'start: "a"', "backend": "xgrammar"}, "set backend to auto"),
        ({"regex": "(?m)^a"}, "the multi-line flag"),
        ({"choice": ["\ud800"]}, "no text matches"),
        (tagged({"items": {"uniqueItems": True}}, {"type": "array"}), "'uniqueItems' at #/items"),
        ({"structural_tag": {"structures": []}}, "is malformed"),
        ({"structural_tag": {"format": {"type": "const_string", "value": "a", "valeu": "b"}}}, "valeu"),
        ({"json": {"enum": [1], "$ref": "#/gone"}}, "points at nothing"),
        ({"json": {"$id": "http://[", "items": {"$id": "a"}}}, "at #/items: its $id, or an enclosing one"),
        ({"json": {"$id": "http://a", "items": {"$id": "http://["}}}, "at #/items: its $id, or an enclosing one"),
        ({"json": {"$schema": DRAFT_4, "$ref": 5}}, "reference 5"),
        ({"json": {"$ref": "https://example.com/pet.json"}}, "'https://example.com/pet.json' is remote"),
        ({"json": {"$ref": "#"}}, "leads back to itself"),
        ({"json": {"$ref": "#/x", "x": {"type": 1}}}, "broken at #/x/type"),
        ({"json": {"properties": {"a": {"type": "strng"}}}}, "broken at #/properties/a/type"),
        ({"json": {"$schema": "http://json-schema.org/draft-03/schema#"}}, "draft 3"),
        ({"json": {"type": "object", "required": ["a"], "additionalProperties": False}}, "requires and forbids 'a'"),
        ({"json": {"required": ["a"], "additionalProperties": False}}, "requires and forbids 'a'"),
        ({"json": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}}, "requires itself"),
        (
            {"json": {**tiny.PET, "properties": {"name": {}, "age": DIGIT | {"minimum": 10}}}},
            "at #/properties/age: it has a minimum greater",
        ),
        (
            {"json": {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3}},
            "'uniqueItems'",
        ),
        (string(enum=[1]), "none of its values"),
        ({"json": '{"type": '}, "not JSON"),
        ({"json": [DIGIT]}, "is a list"),
        ({"json": {"name": "string", "age": "integer"}}, "'name' is not a keyword"),
        ({"json": False}, "no value fits"),
        ({"json": {"minimum": math.nan}}, "cannot be read"),
        ({"json": '{"not":' * 200 + "{}" + "}" * 200}, "more than 128 levels"),
        ({"json": '{"not":' * 20000 + "{}" + "}" * 20000}, "more than 128 levels"),
        ({"json": {"description": "x" * (8 << 20)}}, "above the limit"),
    ],
)
def test_what_cannot_be_enforced_is_refused(tokenizer, constraint, message):
    with pytest.raises(GrammarError, match=re.escape(message)) as refusal:
        compile_grammar(constraint, tokenizer)
    assert re.fullmatch(r"[^\n]+; [^\n]+", str(refusal.value))


@pytest.mark.parametrize("option", [{"on_length": "close"}, {"key_order": "any"}, {"strict": False}, {"max_digits": 2}])
def test_an_option_that_could_not_apply_is_refused(option):
    with pytest.raises(OptionError, match="applies only to json"):
        compile_grammar({"regex": "a", **option})

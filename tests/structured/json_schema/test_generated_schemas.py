"""Schemas as generators write them: OpenAPI's keywords, empty `properties`, and nulls for absent keywords."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from surefoot import GrammarError, compile_grammar
from surefoot.engine.inputs.known_formats import HERMES_FORMAT
from surefoot.structured.grammar import compiler_for
from surefoot.structured.matcher import MatcherOptions
from surefoot.structured.tools.tool_set import ToolSet

INTEGER = {"type": "integer"}
BIKE = {"kind": "bike", "gears": 3}
CAR = {"kind": "car", "doors": 5}
MISMATCHES = [
    {"kind": "car", "gears": "x", "doors": "x"},
    {"kind": "bike", "gears": "x"},
    {"kind": "boat"},
    {"gears": 3},
]


def check(schema, admitted, rejected, **options):
    """Checks that the grammar and the last check both tell the values apart, and returns the notes."""
    grammar = compile_grammar({"json": schema, **options})
    for value in [*admitted, *rejected]:
        text = json.dumps(value)
        assert grammar.admits(text) == (value in admitted), value
        assert (grammar._compiled.validator.validate(text) is None) == (value in admitted), value
    return {(note.kind, note.keyword, note.pointer) for note in grammar.notes if note.kind != "narrowed"}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def vehicles(root, **in_parent):
    parent = {"type": "object", "properties": {"kind": {"type": "string"}}, "required": ["kind"], **in_parent}
    children = {
        name: {"allOf": [ref("Vehicle"), {"type": "object", "properties": {key: INTEGER}}]}
        for name, key in [("Bike", "gears"), ("Car", "doors")]
    }
    return {**root, "components": {"schemas": {"Vehicle": parent, **children}}}


CHILDREN = {"oneOf": [ref("Bike"), ref("Car")]}
BY_KIND = {"discriminator": {"propertyName": "kind", "mapping": {"bike": ref("Bike")["$ref"], "car": "Car"}}}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "number", "nullable": True}, 1.5),
        ({"type": "number", "x-nullable": True}, 1.5),
        ({"type": "string", "enum": ["a"], "nullable": True}, "a"),
        ({"$ref": "#/definitions/n", "nullable": True, "definitions": {"n": INTEGER}, **DRAFT_7}, 1),
        ({"allOf": [{"$ref": "#/$defs/n"}], "nullable": True, "$defs": {"n": INTEGER}}, 1),
        ({"oneOf": [INTEGER, {"type": "string"}], "nullable": True}, 1),
    ],
)
def test_nullable_admits_null_with_a_note(schema, value):
    [(kind, keyword, pointer)] = check(schema, [None, value], [[]])
    assert (kind, keyword.removeprefix("x-"), pointer) == ("openapi", "nullable", "#")


def test_nullable_applies_only_where_it_is_written():
    properties = {
        "a": {"properties": {"n": INTEGER}, "nullable": True},
        "b": {"allOf": [INTEGER, {"nullable": True}]},
        "c": INTEGER | {"nullable": False},
        "d": {"not": INTEGER | {"nullable": True}},
        "nullable": INTEGER,
    }
    check(
        {"properties": properties}, [{"a": None, "b": None, "d": ""}], [{key: None} for key in ("c", "d", "nullable")]
    )


@pytest.mark.parametrize(
    "schema",
    [
        vehicles(CHILDREN | BY_KIND),
        vehicles(CHILDREN | BY_KIND | DRAFT_7),
        vehicles({"anyOf": CHILDREN["oneOf"]} | BY_KIND),
        vehicles(CHILDREN, **BY_KIND),
        vehicles(ref("Vehicle"), **BY_KIND),
        vehicles(ref("Vehicle"), **CHILDREN, **BY_KIND),
        vehicles(CHILDREN | BY_KIND, **CHILDREN, **BY_KIND),
    ],
)
@pytest.mark.parametrize("declared_only", [True, False])
def test_the_discriminator_picks_the_branch(schema, declared_only):
    notes = check(schema, [BIKE, CAR], MISMATCHES, disable_additional_properties=declared_only)
    assert {note[:2] for note in notes} == {("openapi", "discriminator")}


def test_a_child_of_a_parent_that_lists_it_has_its_own_tag():
    check(vehicles(ref("Bike"), **CHILDREN, **BY_KIND), [BIKE], [CAR, *MISMATCHES])


def test_without_a_mapping_the_tag_is_the_schemas_name():
    check(vehicles(CHILDREN | {"discriminator": {"propertyName": "kind"}}), [{"kind": "Bike", "gears": 3}], [BIKE])


def test_a_parent_that_lists_its_children_needs_a_discriminator():
    with pytest.raises(GrammarError, match="at #/components/schemas/Bike/allOf/0 leads back to itself"):
        compile_grammar({"json": vehicles(ref("Vehicle"), **CHILDREN)})


def test_a_discriminator_that_cannot_pick_is_noted():
    schema = {"oneOf": [{"required": ["a"]}, {"required": ["b"]}], "discriminator": {"propertyName": "kind"}}
    assert check(schema, [{"a": 1}], [{"a": 1, "b": 1}]) == {("annotation", "discriminator", "#")}


def test_pydantics_discriminator_keeps_its_values_and_needs_no_note():
    class One(BaseModel):
        version: Literal[1]

    class Two(BaseModel):
        version: Literal[2]

    union = Annotated[One | Two, Field(discriminator="version")]
    assert check(union, [{"version": 1}, {"version": 2}], [{"version": "1"}, {}]) == set()


def test_empty_properties_give_an_empty_object():
    empty = {"type": "object", "properties": {}}
    grammar = compile_grammar({"json": empty})
    assert grammar.admits("{}")
    assert not grammar.admits('{"a":1}')
    assert [(note.kind, note.keyword) for note in grammar.notes] == [("narrowed", "additionalProperties")]
    assert compile_grammar({"json": empty | {"additionalProperties": True}}).admits('{"a":1}')
    assert compile_grammar({"json": empty | {"minProperties": 1}}).admits('{"a":1}')
    assert compile_grammar({"json": empty, "disable_additional_properties": False}).admits('{"a":1}')


@pytest.mark.parametrize(("arguments", "is_allowed"), [("{}", True), ('{"a":1}', False)])
def test_a_tool_with_empty_properties_takes_no_arguments(arguments, is_allowed):
    tools = ToolSet(HERMES_FORMAT, {"now": {"type": "object", "properties": {}}}, is_required=True, is_parallel=False)
    compiled = compiler_for(None).submit_tools(tools, None, seconds=60).result()
    matcher = compiled.matcher(MatcherOptions([0], compiled.vocabulary.minimal_tokenizer()))
    call = f"{HERMES_FORMAT.opening}now{HERMES_FORMAT.middle}{arguments}"
    assert all(map(matcher.consume_token, call.encode())) == is_allowed


def test_a_null_keyword_is_absent():
    unset = dict.fromkeys(["description", "required", "enum", "items", "anyOf", "$ref", "format", "const", "default"])
    properties = {"a": INTEGER | unset, "b": {"const": None}, "c": ref("C"), "d": {"enum": [{"title": None}]}}
    schema = {"type": "object", "properties": properties, "required": None, "$schema": None}
    schema["components"] = {"schemas": {"C": {"anyOf": [INTEGER | {"maximum": None}, {"type": None}]}}}
    admitted = [{}, {"a": 1, "b": None, "c": None, "d": {"title": None}}]
    assert check(schema, admitted, [{"a": None}, {"b": 1}, {"c": ""}, {"d": {}}]) == set()


def test_an_unknown_keyword_is_noted_wherever_it_is():
    properties = {
        "a": INTEGER | {"minimun": 10, "x-order": 1, "example": 12},
        "b": {"max_length": 1},
        "c": {"unit": "m"},
    }
    notes = compile_grammar({"json": {"type": "object", "properties": properties, "additionalProperties": False}}).notes
    assert list(map(str, notes)) == [
        "annotation: 'minimun' at #/properties/a: it is not a keyword; did you mean 'minimum'?",
        "annotation: 'max_length' at #/properties/b: it is not a keyword; did you mean 'maxLength'?",
        "annotation: 'unit' at #/properties/c: it is not a keyword",
    ]

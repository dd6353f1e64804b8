"""`StructuredOutputsParams`, as vLLM's examples use it."""

import copy
import json
import pickle
import re

import pytest

from surefoot import OptionError, SamplingParams, StructuredOutputsParams
from tests.helpers import tiny


def test_it_constrains_a_reply(plain):
    choice = StructuredOutputsParams(choice=["Positive", "Negative"])
    compact = StructuredOutputsParams(json=tiny.SMALL_PET, disable_any_whitespace=True, on_length="close")
    params = [SamplingParams(structured_outputs=constraint, seed=0, max_tokens=40) for constraint in (choice, compact)]
    sentiment, pet = (result.outputs[0].text for result in plain.generate(["a", "b"], params))
    assert sentiment in ("Positive", "Negative")
    assert re.sub(r'"(\\.|[^"\\])*"|\S', "", pet) == ""
    assert json.loads(pet).keys() >= set(tiny.SMALL_PET["required"])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"json": {}, "regex": None, "json_object": False, "disable_any_whitespace": False}, {"json": {}}),
        ({"json": False}, {"json": False}),
        ({"json": {}, "disable_additional_properties": False}, {"json": {}, "disable_additional_properties": False}),
        ({"json_object": True, "disable_any_whitespace": True}, {"json_object": True, "max_whitespace": 0}),
        ({"regex": "a", "disable_any_whitespace": True, "disable_additional_properties": False}, {"regex": "a"}),
    ],
)
def test_it_holds_only_what_was_asked_for(given, expected):
    assert SamplingParams(structured_outputs=StructuredOutputsParams(**given)).structured_outputs == expected


def test_its_fields_are_read_as_attributes_and_survive_a_copy():
    params = pickle.loads(pickle.dumps(copy.deepcopy(StructuredOutputsParams(regex="a+"))))
    assert (params.regex, params.json, params.disable_additional_properties) == ("a+", None, True)
    with pytest.raises(AttributeError):
        params.regex = "b"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "needs exactly one of"),
        ({"regex": "a", "choice": ["a"]}, "needs exactly one of"),
        ({"json": {}, "whitespace_pattern": " ?"}, "whitespace_pattern is not supported; give max_whitespace"),
        ({"json": {}, "disable_fallback": True}, "disable_fallback is not supported; give backend"),
        ({"json": {}, "disable_any_whitespace": True, "max_whitespace": 2}, "disagree"),
        ({"json": {}, "key_ordr": "any"}, "did you mean 'key_order'"),
    ],
)
def test_a_mistake_is_refused_at_once(given, message):
    with pytest.raises(OptionError, match=message):
        StructuredOutputsParams(**given)

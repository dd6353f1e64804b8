"""Fields from made-up evidence, where each probability is known and tokens straddle values as real ones do."""

import json
import random

import jsonschema
import pytest

from surefoot.engine.fields.documents import Document
from surefoot.engine.fields.evidence import TokenEvidence
from surefoot.engine.fields.recorder import FieldRecorder
from surefoot.structured.json_schema.validator import SchemaValidator


def report(*steps, min_confidence=None, schema=True, given="", has_ended=True):
    """Each step is a certain token's text, or {text: probability} with the chosen one first. "!" marks it forbidden."""
    vocabulary = []

    def token(text):
        vocabulary.append(text.removeprefix("!").encode())
        return len(vocabulary) - 1

    recorder = FieldRecorder(min_confidence)
    text = given.encode()
    for step in steps:
        choices = {step: 1.0} if isinstance(step, str) else step
        ids = {each: token(each) for each in choices}
        (chosen, probability), *rivals = [(ids[each], probability) for each, probability in choices.items()]
        forbidden = next((ids[each] for each in choices if each.startswith("!")), None)
        recorder.record(TokenEvidence(chosen, probability, rivals, forbidden), vocabulary[chosen], vocabulary[chosen])
        text += vocabulary[chosen]
    documents = [Document(0, SchemaValidator(schema, "2020-12"))]
    text, fields = recorder.report(text, len(given.encode()), documents, has_ended, vocabulary, None)
    return text.decode(), fields


@pytest.mark.parametrize(
    ("steps", "confidence"),
    [
        pytest.param(['":', {' "': 0.6, " null": 0.4}, {"x": 0.5}, '"}'], 0.3, id="a value or null"),
        pytest.param(['":', {" null": 0.6, ' "': 0.4}, "}"], 0.6, id="null or a value"),
        pytest.param([{'":"': 0.7, '":': 0.3}, "x", '"}'], 0.7, id="one token ends the key and opens the value"),
        pytest.param([{'":': 0.7, '":"': 0.3}, " null", "}"], 0.7, id="such a token is passed over"),
        pytest.param([{'":': 0.7, '":"': 0.3}, ' "', "x", '"}'], 1, id="it would have opened the same value"),
        pytest.param(['":', {" ": 0.6, " null": 0.4}, "5", "}"], 0.6, id="a space chooses a number"),
        pytest.param(['":', {" null": 0.6, " ": 0.4}, "}"], 0.6, id="a space may have led to a number"),
        pytest.param(['":', {'"': 0.01, '! "': 0.79, " null": 0.2}, "x", '"}'], 0.8, id="whitespace is forbidden"),
        pytest.param(['":"', "x", {'"}': 0.1, '",': 0.7, " y": 0.2}], 0.8, id="what follows a string"),
        pytest.param(['":', "1", {"}": 0.1, ",": 0.6, "2": 0.2, ".": 0.1}], 0.7, id="a number could go on"),
        pytest.param([{'":': 0.1, "_id": 0.9}, ' "', "x", '"}'], 1, id="another key"),
        pytest.param(['":', {" [": 0.6, " null": 0.4}, {"]": 0.5, '"': 0.5}, "}"], 0.3, id="an empty array"),
        pytest.param(['":', {" [": 0.6, " null": 0.4}, {"1": 0.5}, "]}"], 0.6, id="an array with an item"),
    ],
)
def test_confidence_covers_each_choice_that_made_the_value_and_no_other(steps, confidence):
    _, fields = report({'{"': 0.1}, {"a": 0.1}, *steps)
    assert fields["/a"].confidence == pytest.approx(confidence)


def test_an_item_s_confidence_covers_the_choice_to_go_on():
    _, fields = report('["', "x", {'",': 0.6, '"]': 0.4}, ' "', "y", '"]')
    assert [fields[pointer].confidence for pointer in ("", "/0", "/1")] == pytest.approx([1, 1, 0.6])


@pytest.mark.parametrize(
    ("steps", "overridden"),
    [
        (['["x', {'"]': 0.1, "! y": 0.9}], {"/a/0"}),
        (['["x', {'"]': 0.1, '!",': 0.9}], {"/a"}),
        (['["x', {'"': 0.1, '!"]': 0.9}, "]"], set()),
        (["[", {"1": 0.1, "!\n  ": 0.9}, "]"], set()),
        (["[", {"1": 0.1, "! null": 0.9}, "]"], {"/a/0"}),
        (["[1", {"]": 0.1, "!.": 0.9}], {"/a/0"}),
        (["[1", {"0": 0.1, "!\n": 0.9}, "]"], {"/a/0"}),
        (['{"', {"b": 0.1, "!c": 0.9}, '":1}'], {"/a"}),
        (['"', {"x": 0.1, "y": 0.9}, '"'], set()),
    ],
)
def test_an_override_is_put_where_the_text_would_have_differed(steps, overridden):
    _, fields = report('{"a":', *steps, "}")
    assert {pointer for pointer, field in fields.items() if field.overridden} == overridden


def test_a_reply_that_breaks_off_is_marked_there_and_left_as_it_is():
    text, fields = report('{"a":', {"1": 0.1}, ',"b":[2,"x\\', min_confidence=0.5, has_ended=False)
    assert text == '{"a":1,"b":[2,"x\\'
    marks = {pointer: (field.overridden, field.doubtful) for pointer, field in fields.items()}
    assert marks == {"/a": (False, True), "/b": (True, False), "/b/0": (False, False), "/b/1": (True, False)}


def test_a_value_that_the_prompt_began_is_not_nulled():
    text, fields = report({'é","c":': 0.1}, '"z"}', given='{"a":"x","b":"y', min_confidence=0.5)
    assert text == '{"a":"x","b":"yé","c":null}'
    assert list(fields) == ["/b", "/c"]
    assert fields["/b"].doubtful


NULLABLE = {"type": ["integer", "null"]}
PAIR = {"type": "object", "properties": {"x": {"type": "integer"}, "y": NULLABLE}}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (PAIR, {"x": 1, "y": None}),
        ({"anyOf": [PAIR, {"type": "null"}]}, {"x": 1, "y": None}),
        ({"anyOf": [{"properties": {key: {"type": "integer"}}} for key in "xy"]}, {"x": None, "y": 2}),
        ({"additionalProperties": {"type": "integer"}}, {"x": 1, "y": 2}),
    ],
)
def test_doubtful_values_are_nulled_as_far_as_the_whole_still_fits(schema, expected):
    schema = {"properties": {"a": schema}}
    text, fields = report('{"a":{"x":', {"1": 0.1}, ',"y":', {"2": 0.1}, "}}", min_confidence=0.5, schema=schema)
    assert json.loads(text) == {"a": expected}
    jsonschema.validate(json.loads(text), schema)
    assert [field.doubtful for field in fields.values()] == [False, True, True]


def test_a_nulled_container_takes_its_fields_with_it():
    text, fields = report('{"a": ', {"[": 0.1}, {"1": 0.1}, '], "b": 2}', min_confidence=0.5)
    assert (text, list(fields)) == ('{"a": null, "b": 2}', ["/a", "/b"])


def random_value(rng, depth):
    texts = ["", "a/b", "~", '"', "\\", "é ,:]}", "\n"]
    if depth and rng.random() < 0.7:
        members = {key: random_value(rng, depth - 1) for key in rng.sample(texts, rng.randrange(4))}
        return rng.choice([members, list(members.values())])
    return rng.choice([*texts, None, True, -1.5e30, 12])


def pointers_in(value, pointer=""):
    yield pointer
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from pointers_in(inner, f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}")


def test_any_document_has_a_field_for_each_value_and_may_break_off_anywhere():
    rng = random.Random(0)
    for _ in range(60):
        value = random_value(rng, 3)
        text = json.dumps(value, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        expected = list(pointers_in(value))[isinstance(value, dict) :]
        assert list(report(*text)[1]) == expected
        for cut in rng.sample(range(len(text)), min(8, len(text))):
            found = list(report(*text[:cut], has_ended=False)[1])
            assert found == expected[: len(found)]

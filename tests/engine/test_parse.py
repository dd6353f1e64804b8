"""`LLM.parse`, and the ending of values that repeat themselves without end."""

import json
import re

import jsonschema
import pytest
from pydantic import BaseModel

from surefoot import LLM, GenerationError, OptionError, Quote, SamplingParams
from tests.helpers import stand_in, tiny

STRING = {"type": "string"}
NUMBERS = {"type": "array", "items": {"type": "integer"}}
SENTENCE = "The card was used to pay for it, and then the bank was told about that. "


class Transfer(BaseModel):
    iban: str
    amount: int


def of(**properties):
    return {"type": "object", "properties": properties}


@pytest.fixture(scope="module")
def llm(long_target):
    with LLM(long_target, speculative_config=tiny.ngram()) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def model(tokenizer):
    return stand_in.StandIn(stand_in.tokenizer_for(['{"a":"42', "0,0,"], 300)).with_template(tokenizer.chat_template)


@pytest.fixture
def stuck(tokenizer):
    """Sampling options under which the model never leaves the first string of a `Transfer`."""
    return {"logits_processors": [tiny.following(tokenizer.encode('{"iban":"' + "42" * 2000))]}


def test_keywords_leave_parse_greedy(llm):
    def parse(*params, **options):
        return llm.parse("hi", str, *params, allow_cut_short=True, **options)

    greedy = parse(SamplingParams(temperature=0, max_tokens=20))
    assert [parse(max_tokens=20, seed=seed) for seed in range(3)] == [greedy] * 3
    sampled = parse(SamplingParams(max_tokens=20, seed=1))
    assert parse(max_tokens=20, seed=1, temperature=1) == parse(SamplingParams(seed=1), max_tokens=20) == sampled
    assert sampled != greedy
    with pytest.raises(OptionError, match="did you mean 'max_tokens'"):
        parse(max_token=20)
    with pytest.raises(OptionError, match="leave n out"):
        parse(n=2)


def test_a_reply_cut_short_gives_its_text_and_advice_that_fits(llm, stuck):
    with pytest.raises(GenerationError, match=r"parse\(\.\.\., max_tokens=N\), which stays greedy") as raised:
        llm.parse("Paid.", Transfer, max_tokens=20, **stuck)
    assert raised.value.text.startswith('{"iban":"42')
    with pytest.raises(GenerationError, match="drop the stop string '24'"):
        llm.parse("Paid.", Transfer, stop="24", **stuck)


def test_parse_fails_or_closes_a_loop_early(llm, stuck):
    with pytest.raises(GenerationError, match="#/iban repeats itself without end") as raised:
        llm.parse("Paid.", Transfer, **stuck)
    assert raised.value.text.startswith('{"iban":"4242')
    assert len(raised.value.text) < 350
    assert 250 < len(llm.parse("Paid.", Transfer, allow_cut_short=True, **stuck).iban) < 350
    with pytest.raises(GenerationError, match="cut short after 400 tokens"):
        llm.parse("Paid.", Transfer, max_tokens=400, structured_outputs={"detect_loops": False}, **stuck)


@pytest.mark.parametrize("on_length", ["truncate", "close"])
def test_speculation_does_not_change_where_a_loop_ends(llm, tokenizer, on_length):
    [seven] = tokenizer.encode("7")
    constraint = {"json": Transfer, "detect_loops": True, "on_length": on_length, "max_whitespace": 0}
    options = {"temperature": 0, "logit_bias": {seven: 100}, "structured_outputs": constraint}
    on, off = llm.generate(["hi"] * 2, [SamplingParams(speculation=each, **options) for each in (True, False)])
    assert on.speculation.accepted > 100
    assert on.outputs == off.outputs
    [output] = on.outputs
    assert len(output.token_ids) < 350
    assert (output.finish_reason, output.cut_short) == ("length" if on_length == "close" else "error", True)
    if on_length == "close":
        Transfer.model_validate_json(output.text)


def write(model, schema, text, prompt="Go", **options):
    """Writes as much of the text as the engine lets it. Returns the error, if any."""
    seq = model.start(tiny.user(prompt), {"structured_outputs": {"json": schema, "detect_loops": True, **options}})
    for token in model.tokenizer.encode(text, add_special_tokens=False):
        if not seq.is_finished:
            stand_in.append(seq, token)
    return seq.request.error


@pytest.mark.parametrize(
    ("schema", "start", "unit", "pointer"),
    [
        (of(a=STRING), '{"a":"It began well. ', SENTENCE, "#/a"),
        (of(a=STRING), '{"a":"', "猫\\n", "#/a"),
        (STRING, '"', " ", "#"),
        (of(a={"type": "array", "items": of(b=NUMBERS)}), '{"a":[{"b":[]},{"b":[', "0, ", "#/a/1/b"),
        ({"type": "array", "items": {**STRING, "maxLength": 9}}, "[", '"short", "tall", ', "#"),
        ({"type": "array", "items": {**NUMBERS, "maxItems": 3}}, "[", "[1,2,3],", "#"),
        ({"type": "object"}, '{"a/b":{', '"key":"value",', "#/a~1b"),
        (of(child={"$ref": "#"}), "", '{"child":', "#(/child){0,3}"),
    ],
)
def test_an_endless_value_is_failed_and_named(model, schema, start, unit, pointer):
    error = write(model, schema, start + unit * (4000 // len(unit)))
    assert "repeats itself without end" in str(error)
    assert re.search(f"at {pointer} ", str(error))
    assert error.text.startswith(start + unit * 7)
    assert len(error.text) < 1600


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (NUMBERS, [0] * 200),
        ({"type": "array", "items": {"type": "number"}}, [12345.6789] * 120),
        ({"type": "array", "items": NUMBERS}, [[0] * 20] * 20),
        ({"type": "array", "items": of(name=STRING)}, [{"name": SENTENCE}] * 20),
        (NUMBERS, list(range(400))),
        (STRING, "-" * 120 + SENTENCE * 5),
        (of(a={**NUMBERS, "maxItems": 400}), {"a": [0] * 400}),
        (of(a={**NUMBERS, "minItems": 400}), {"a": [0] * 410}),
        (of(a={**STRING, "maxLength": 600}), {"a": "42" * 300}),
        (of(a={**STRING, "minLength": 600}), {"a": "é" * 610}),
        (of(a={**STRING, "pattern": "^0{500}$"}), {"a": "0" * 500}),
    ],
)
def test_repetitive_data_is_not_a_loop(model, schema, value):
    jsonschema.validate(value, schema)
    assert write(model, schema, json.dumps(value, indent=2, ensure_ascii=False)) is None


def test_a_run_that_the_prompt_holds_is_not_a_loop(model):
    line = 'a "b"\n' * 80
    assert write(model, STRING, json.dumps(line), prompt=f"Copy: {line}") is None
    assert write(model, STRING, json.dumps(line * 2), prompt=f"Copy: {line}") is not None
    assert write(model, NUMBERS, json.dumps([0] * 400), prompt="0," * 400) is None


def test_detect_loops_is_refused_where_it_cannot_work(model):
    with pytest.raises(OptionError, match="only to json"):
        model.start(params={"structured_outputs": {"regex": "a+", "detect_loops": True}})
    with pytest.raises(OptionError, match="does not work with tools"):
        model.start(params={"structured_outputs": {"detect_loops": True}}, tools=[stand_in.tool("f")])


@pytest.mark.parametrize("allow_cut_short", [False, True])
def test_quotes_loop_only_in_an_endless_array(llm, tokenizer, allow_cut_short):
    def parse(text, schema, reply):
        script = [*tokenizer.encode(reply), tiny.EOS]
        return llm.parse(text, schema, allow_cut_short=allow_cut_short, logits_processors=[tiny.following(script)])

    assert parse("4 2" * 120, Quote, json.dumps("4 2" * 120)) == "4 2" * 120
    endless = "[" + '"Amara Okafor",' * 150
    if allow_cut_short:
        assert parse("Amara Okafor paid.", list[Quote], endless)[:60] == ["Amara Okafor"] * 60
    else:
        with pytest.raises(GenerationError, match="repeats itself"):
            parse("Amara Okafor paid.", list[Quote], endless)

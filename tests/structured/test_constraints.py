"""A constraint is enforced or refused. A random model is a good adversary: it tries whatever the masks allow."""

import dataclasses
import datetime
import json
import pickle
import re
from typing import Annotated, Literal, NotRequired, TypedDict

import jsonschema
import pytest
from pydantic import BaseModel, Field, field_validator

from surefoot import LLM, GenerationError, PromptError, SamplingParams
from surefoot.structured.compile.worker import CompileWorker
from surefoot.structured.json_schema.validator import SchemaValidator
from tests.helpers import tiny


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    good: bool | None


class Home(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(min_length=1, max_length=2)
    since: datetime.date


@dataclasses.dataclass
class Point:
    x: Literal[1, 2]


class Ends(TypedDict):
    closed: bool


class Route(TypedDict):
    ends: Ends
    others: NotRequired[Annotated[list[Ends | None], Field(max_length=1)]]


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
ENFORCED_SCHEMAS = [
    tiny.SMALL_PET,
    Home.model_json_schema(),
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[a-c]{2}$|^x+$"},
    {"type": "string", "pattern": r'^C:\\[a-zÀ-ÿ\s]{2}"\n$'},
    *({"type": "string", "format": name} for name in ("ipv4", "ipv6", "date", "uuid")),
    {"type": "string", "enum": ["a", 1, "long"], "maxLength": 2},
    {"type": ["integer", "null"], "minimum": 500, "maximum": 600},
    {"$schema": DRAFT_4, "type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 3},
    {"properties": {"a": DIGIT}, "required": ["a", "b"], "additionalProperties": {"type": "boolean"}},
    {"properties": {'q"\\': DIGIT, "no": False}, "required": ['q"\\']},
    {"type": "array", "prefixItems": [DIGIT, {"const": "x"}], "items": False, "minItems": 2},
    {"properties": {"next": {"anyOf": [{"$ref": "#"}, DIGIT]}}, "required": ["next"]},
    {"oneOf": [DIGIT, {"type": "boolean"}], "title": "uniqueItems"},
    {"allOf": [{"$ref": "#/definitions/a~1b"}], "definitions": {"a/b": DIGIT}},
    {"type": "object", "properties": {"not": {"type": "null", "format": "currency"}}, "required": ["not"]},
    {"type": "array", "items": DIGIT, "uniqueItems": True, "minItems": 7},
    {"type": "string", "oneOf": [{"format": "date"}, {"format": "uuid"}]},
    {"type": "integer", "multipleOf": 7, "maximum": 999, "minimum": -99},
    {"allOf": [tiny.SMALL_PET, {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}]},
    {"oneOf": [DIGIT, {"type": "integer", "minimum": 5, "maximum": 15}]},
    {"type": "string", "pattern": "^(?!a)[a-c]+$", "maxLength": 3},
    {"type": "array", "items": DIGIT, "maxItems": 4, "contains": {"const": 3}, "minContains": 2},
]


def finished_replies(llm, constraint, **options):
    """The texts of those of 12 samples that reached a stop token. There must be at least one."""
    [result] = llm.generate("hi", SamplingParams(n=12, seed=1, structured_outputs=constraint, **options))
    finished = [output.text for output in result.outputs if output.finish_reason == "stop"]
    assert finished
    return finished


@pytest.mark.parametrize("schema", ENFORCED_SCHEMAS)
def test_replies_fit_the_schema(speculating, tokenizer, schema):
    favour_closing = dict.fromkeys(tokenizer.convert_tokens_to_ids(list('"}]')), 3)
    for text in finished_replies(speculating, {"json": schema}, logit_bias=favour_closing):
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"^\d{2}-[é猫]$"}, r"\d{2}-[é猫]"),
        ({"choice": ["a.b", 'say "x"\n', "🐈\\", "\0a", ""]}, r'a\.b|say "x"\n|🐈\\|\0a|'),
        ({"grammar": 'start: "x" | "(" start ")"'}, r"\(*x\)*"),
        ({"grammar": 'start: a "!"\na[max_tokens=4]: /[a-z]*/'}, "[a-z]*!"),
        ({"grammar": 'root ::= "x" | "(" root ")"'}, r"\(*x\)*"),
        ({"json": DIGIT | {"type": "array", "items": DIGIT, "maxItems": 3}, "max_whitespace": 0}, r"\[(\d(,\d)*)?\]"),
    ],
)
def test_replies_fit_other_constraints(speculating, constraint, pattern):
    assert all(re.fullmatch(pattern, text) for text in finished_replies(speculating, constraint))


@pytest.mark.slow
@pytest.mark.parametrize(
    "constraint", [{"json": tiny.SMALL_PET}, {"regex": "(a|ab|é)[0-9]{0,3}"}, {"choice": ["the", "the cat"]}]
)
def test_backends_mix_in_a_batch_and_give_the_same_replies(speculating, constraint):
    backends = ["guidance", "xgrammar", "outlines"]
    params = [SamplingParams(seed=3, n=6, structured_outputs={**constraint, "backend": name}) for name in backends]
    results = speculating.generate(["hi"] * 3, params)
    assert [result.grammar_backend for result in results] == backends
    assert results[0].outputs == results[1].outputs == results[2].outputs
    assert all(output.finish_reason == "stop" for output in results[0].outputs)


def test_a_dropped_keyword_is_noted_in_the_result(plain):
    schema = {"type": "string", "pattern": r"(a)\1", "maxLength": 2}
    [result] = plain.generate("hi", SamplingParams(structured_outputs={"json": schema, "strict": False}))
    assert [(note.kind, note.keyword, note.pointer) for note in result.schema_notes] == [("dropped", "pattern", "#")]
    assert len(json.loads(result.outputs[0].text)) <= 2


@pytest.mark.parametrize("start", ["", '{"name": "Re', '{"name":"","age":1,"tags":["é",'])
def test_a_continued_message_and_its_reply_are_one_value(speculating, start):
    chat = [*tiny.user("hi"), {"role": "assistant", "content": start}]
    params = SamplingParams(
        n=6, seed=1, max_tokens=20, structured_outputs={"json": tiny.SMALL_PET, "on_length": "close"}
    )
    [result] = speculating.chat(chat, params, continue_final_message=True)
    assert result.prompt.endswith("assistant: " + start)
    for output in result.outputs:
        jsonschema.validate(json.loads(start + output.text), tiny.SMALL_PET)
    with pytest.raises(PromptError, match="not the start of anything"):
        speculating.chat([*chat[:1], {"role": "assistant", "content": '{"age'}], params, continue_final_message=True)


def test_a_structural_tag_constrains_only_its_calls(speculating, tokenizer):
    def schema_with_item(item):
        return {"properties": {"i": {"$ref": "#/$defs/Item"}}, "required": ["i"], "$defs": {"Item": item}}

    schemas = {"a": schema_with_item(DIGIT), "b": schema_with_item({"type": "boolean"})}
    structures = [{"begin": f"<s>{key}=", "schema": schema, "end": ";"} for key, schema in schemas.items()]
    tag = {"type": "structural_tag", "structures": structures, "triggers": ["<s>"]}
    params = SamplingParams(n=8, seed=1, max_tokens=200, logit_bias={0: 6}, structured_outputs={"structural_tag": tag})
    [result] = speculating.generate("hi", params)
    calls = [call for output in result.outputs for call in output.text.split("<s>")[1:-1]]
    assert {call[:2] for call in calls} == {"a=", "b="}
    for call in calls:
        jsonschema.validate(json.loads(call[2:].partition(";")[0]), schemas[call[0]])
    assert any(not call.endswith(";") for call in calls)


def test_a_reply_that_slips_past_the_grammar_is_an_error(target, monkeypatch):
    real_compile = CompileWorker.compile

    def compile_wrongly(self, job, *args):
        """Gives a grammar for 10, and a validator for DIGIT."""
        wrong = pickle.loads(real_compile(self, job._replace(text='{"const": 10, "type": "integer"}'), *args))
        return pickle.dumps(wrong._replace(schema=(DIGIT, "2020-12")))

    monkeypatch.setattr(CompileWorker, "compile", compile_wrongly)
    with pytest.raises(GenerationError, match=r"does not fit the schema \(10 is greater"):
        LLM(target).generate("hi", SamplingParams(structured_outputs={"json": DIGIT}))


def test_the_validator_tells_formats_apart():
    formats = SchemaValidator({"oneOf": [{"format": "uri"}, {"format": "date-time"}]}, "draft-07")
    assert formats.validate('"a:b"') is None
    assert formats.validate('"b"')


def test_the_validator_gives_up_rather_than_stall():
    nodes = [{"properties": {"left": {"$ref": "#"}, "op": {"const": op}}, "required": ["op"]} for op in "+-*/"]
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "oneOf": nodes}
    validator = SchemaValidator(schema, "2020-12")
    assert validator.validate('{"left":' * 30 + "{}" + ',"op":"+"}' * 30) is None
    assert validator.validate('{"left":{},"op":"+"}') is not None


def test_special_and_stop_tokens_stay_out_of_the_text(speculating, tokenizer):
    [x] = tokenizer.encode("x")
    bias = {0: 100, tiny.EOS: 90, x: 95}
    params = SamplingParams(structured_outputs={"regex": "[ -~]{9}"}, logit_bias=bias, stop_token_ids=[x], seed=1)
    output = tiny.reply_of(speculating.generate("hi", params))
    assert len(output.text) == 9
    assert output.token_ids.index(x) == len(output.token_ids) - 1


def test_the_drafter_runs_under_the_targets_mask_and_penalties(target):
    llm = LLM(target, speculative_config=tiny.drafting(target, combine=False, quantization="none"))
    options = {"frequency_penalty": 1, "repetition_penalty": 1.3, "top_p": 0.8, "n": 8, "seed": 1}
    [result] = llm.generate("hi", SamplingParams(structured_outputs={"json": tiny.SMALL_PET}, **options))
    assert result.speculation.accepted == result.speculation.drafted > 100


def test_parse_returns_the_type_asked_for_or_raises(tmp_path, tokenizer):
    llm = LLM(tiny.save(tmp_path, tiny.random_model(len(tokenizer), max_position_embeddings=1024), tokenizer))
    assert isinstance(llm.parse("Who lives here?", Dog), Dog)
    assert llm.parse(tiny.user("A digit?"), DIGIT) in range(10)
    assert isinstance(llm.parse("Where?", Point), Point)
    assert llm.parse("Where?", Route)["ends"].keys() == {"closed"}
    with pytest.raises(GenerationError, match="cut short"):
        llm.parse("Who?", Cat, SamplingParams(max_tokens=3))
    tight = SamplingParams(max_tokens=24, logit_bias=dict.fromkeys(tokenizer.encode(" "), 50))
    assert isinstance(llm.parse("Who?", Cat, tight, allow_cut_short=True), Cat)
    tight.structured_outputs = {"on_length": "close"}
    with pytest.raises(GenerationError, match="cut short"):
        llm.parse("Who?", Cat, tight)

    class Picky(BaseModel):
        ok: bool

        @field_validator("ok")
        @classmethod
        def never(cls, _):
            raise ValueError("never")

    with pytest.raises(GenerationError, match="own validators"):
        llm.parse("Well?", Picky)

"""Fields from tiny models, through the library."""

import asyncio
import json
import math

import jsonschema
import pytest
import torch

from surefoot import LLM, AsyncLLM, OptionError, SamplingParams
from tests.helpers import tiny
from tests.helpers.serving import TOOLS, hermes_call

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "city": {"type": ["string", "null"], "maxLength": 4},
        "tags": {"type": "array", "items": {"enum": ["a", "é", None]}, "maxItems": 2},
    },
    "required": ["name", "city", "tags"],
}
REPLY = '{"name":"Rex","city":"Oé","tags":["a"]}'


def params(constraint=None, **options):
    return SamplingParams(
        structured_outputs={"json": RECORD, "return_fields": True, **(constraint or {})}, **{"seed": 1} | options
    )


def saying(tokenizer, *pieces):
    """Options under which the model writes these pieces, a byte at a time."""
    script = [token for char in "".join(pieces) for token in tokenizer.encode(char, add_special_tokens=False)]
    return {"logits_processors": [tiny.following([*script, tiny.EOS])]}


def continued(llm, chat, request):
    return llm.chat(chat, request, continue_final_message=True)


def test_confidence_is_the_raw_probability_that_transformers_gives(plain, tokenizer):
    options = {"temperature": 0.3, "repetition_penalty": 1.5, **saying(tokenizer, REPLY)}
    [result] = plain.generate("Hi", params(**options))
    [output] = result.outputs
    assert output.text == REPLY
    with torch.no_grad():
        logits = tiny.random_model(len(tokenizer))(torch.tensor([result.prompt_token_ids + output.token_ids])).logits
    logprobs = logits[0, len(result.prompt_token_ids) - 1 :].log_softmax(1)
    for pointer, written in {"/name": ':"Rex"', "/city": ':"Oé"', "/tags": ":[", "/tags/0": '["a"'}.items():
        start = REPLY.encode().index(written.encode())  # a token is a byte
        rows = range(start, start + len(written.encode()))
        expected = sum(logprobs[row, output.token_ids[row]].item() for row in rows)
        assert math.log(output.fields[pointer].confidence) == pytest.approx(expected, abs=0.01)


def test_a_value_is_overridden_just_where_a_limit_forbids_the_model_s_first_choice(plain, tokenizer):
    """The prompt opens a string, and the model is made to close it after the first token that it wants."""
    for opening in "abcdefghijklmnopqrstuvwxyz":
        chat = [*tiny.user("Hi"), {"role": "assistant", "content": f'"{opening}'}]
        free = tiny.reply_of(continued(plain, chat, SamplingParams(temperature=0, max_tokens=2)))
        if free.text.isascii() and free.text.isalnum() and len(free.text) > 1:
            break
    script = {"logits_processors": [tiny.following([free.token_ids[0], *tokenizer.encode('"'), tiny.EOS])]}
    length = 1 + len(tokenizer.decode(free.token_ids[0]))

    def is_overridden(limits, **options):
        constraint = {"json": {"type": "string", **limits}, "on_length": "close"}
        output = tiny.reply_of(continued(plain, chat, params(constraint, **script, **options)))
        assert len(json.loads(f'"{opening}{output.text}')) == length
        return output.fields[""].overridden

    assert not is_overridden({"maxLength": 30})
    assert is_overridden({"maxLength": length})
    assert is_overridden({}, max_tokens=2)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"n": 3, "frequency_penalty": 1}], ids=str)
@pytest.mark.parametrize("constraint", [{}, {"min_confidence": 1e-9}, {"on_length": "close"}], ids=str)
def test_speculation_and_neighbours_change_no_field(plain, speculating, options, constraint):
    request = params(constraint, max_tokens=40 if "on_length" in constraint else 200, **options)
    [alone] = plain.generate("Hi", request)
    _, beside = speculating.generate(["Ho", "Hi"], [SamplingParams(max_tokens=30), request])
    assert beside.speculation.accepted
    assert all(output.fields for output in alone.outputs)
    assert beside.outputs == alone.outputs


def test_asking_for_fields_changes_no_token(plain):
    without = tiny.reply_of(plain.generate("Hi", params({"return_fields": False})))
    assert without.fields is None
    assert tiny.reply_of(plain.generate("Hi", params())).token_ids == without.token_ids


def test_min_confidence_nulls_where_it_may_and_flags_where_not(plain, tokenizer):
    request = params({"return_fields": False, "min_confidence": 0.9}, **saying(tokenizer, REPLY))
    output = tiny.reply_of(plain.generate("Hi", request))
    assert output.text == '{"name":"Rex","city":null,"tags":[null]}'
    jsonschema.validate(json.loads(output.text), RECORD)
    assert all(field.doubtful for field in output.fields.values())


def test_a_quote_has_its_span_unless_it_is_nulled(plain, tokenizer):
    quote = {"type": "string", "x-quote": True}
    schema = {"properties": {"name": quote, "city": {"anyOf": [quote, {"type": "null"}]}, "tags": {"type": "array"}}}

    def spans(**options):
        request = params({"json": schema, "source": "😀 Oé, Rex", **options}, **saying(tokenizer, REPLY))
        fields = tiny.reply_of(plain.generate("Hi", request)).fields
        return {pointer: field.span for pointer, field in fields.items() if field.span}

    assert spans() == {"/name": (6, 9), "/city": (2, 4)}
    assert spans(min_confidence=0.9) == {"/name": (6, 9)}


def test_fields_that_quote_one_mention_share_its_confidence(plain, tokenizer):
    def confidences(source):
        schema = {"additionalProperties": {"type": "string", "x-quote": True}}
        request = params({"json": schema, "source": source}, **saying(tokenizer, '{"a":"Rex","b":"Rex","c":"Tom"}'))
        return [field.confidence for field in tiny.reply_of(plain.generate("Hi", request)).fields.values()]

    a, b, c = confidences("Rex, Tom and Rex")
    assert confidences("Rex, Tom and Rexa") == pytest.approx([a * a / (a + b), b * b / (a + b), c], rel=1e-6, abs=0)


def test_thinking_has_no_fields_and_shifts_none(plain, tokenizer):
    thought = '{"x":1}</think>'
    request = params(reasoning_end="</think>", **saying(tokenizer, thought, REPLY))
    thinking = tiny.reply_of(plain.generate("Hi", request))
    prompt = tokenizer.encode("Hi") + thinking.token_ids[: len(thought)]
    direct = tiny.reply_of(plain.generate(prompt, params(**saying(tokenizer, REPLY))))
    assert thinking.text == direct.text == REPLY
    assert thinking.fields == direct.fields


def test_a_stream_ends_with_the_same_fields_and_never_shows_a_nulled_value(target, plain, tokenizer):
    requests = [params(constraint, **saying(tokenizer, REPLY)) for constraint in ({}, {"min_confidence": 0.9})]

    async def stream():
        async with AsyncLLM(target) as llm:
            return [[each.outputs[0] async for each in llm.generate("Hi", request)] for request in requests]

    for request, snapshots in zip(requests, asyncio.run(stream()), strict=True):
        whole = tiny.reply_of(plain.generate("Hi", request))
        assert snapshots[-1] == whole
        assert all(whole.text.startswith(each.text) and each.fields is None for each in snapshots[:-1])


def test_each_tool_call_has_its_fields_under_its_index(long_target, tokenizer):
    tools = [*TOOLS, {"type": "function", "function": {"name": "save", "parameters": RECORD}}]
    calls = "Not {this}. " + hermes_call("save", REPLY) + "\n" + hermes_call("weather", '{"city": "Oslo"}')
    request = SamplingParams(structured_outputs={"min_confidence": 0.9}, **saying(tokenizer, calls))
    with LLM(long_target) as llm:
        output = tiny.reply_of(llm.chat(tiny.user("Hi"), request, tools=tools))
    assert list(output.fields) == ["/0/name", "/0/city", "/0/tags", "/0/tags/0", "/1/city"]
    arguments = [json.loads(call.arguments) for call in output.tool_calls]
    assert arguments == [{"name": "Rex", "city": None, "tags": [None]}, {"city": "Oslo"}]


def test_fields_are_refused_where_there_is_no_json(long_target):
    with LLM(long_target, tool_call_parser="pythonic") as llm:
        with pytest.raises(OptionError, match="return_fields and min_confidence need a tool's arguments in JSON"):
            llm.chat(tiny.user("Hi"), SamplingParams(structured_outputs={"return_fields": True}), tools=TOOLS)
        with pytest.raises(OptionError, match="return_fields applies only to json"):
            llm.generate("Hi", SamplingParams(structured_outputs={"regex": "a", "return_fields": True}))

"""A real server process, through the `openai` client. `Server.chat` also checks that streaming gives the same reply."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pytest
import torch
import transformers
from pydantic import BaseModel, Field

from surefoot import LLM, SamplingParams
from surefoot.bench.common.http_client import parse_stream
from tests.helpers import serving, tiny
from tests.helpers.serving import CHAT, HELLO, TOOLS, calls_of, hermes_call, schema_format, tool


class Toy(BaseModel):
    kind: Literal["ball", "rope"]
    count: int = Field(ge=0, le=9)


class Pet(BaseModel):
    name: str = Field(max_length=6)
    toys: list[Toy] = Field(min_length=1, max_length=2)
    friend: Toy | None


@pytest.fixture(scope="module")
def library(long_target):
    return LLM(long_target, speculative_config="off")


@pytest.mark.parametrize(
    ("fields", "extra"),
    [
        ({"temperature": 0}, {}),
        ({"n": 3, "top_p": 0.9, "stop": ["a", "e"], "frequency_penalty": 1, "logit_bias": {"70": 3}}, {}),
        ({"presence_penalty": 1}, {"top_k": 9, "min_p": 0.01, "repetition_penalty": 1.3, "bad_words": ["t"]}),
        ({"stop": "e"}, {"min_tokens": 5, "include_stop_str_in_output": True, "speculation": False}),
        ({}, {"allowed_token_ids": [0, 70, 71, 72], "stop_token_ids": [72], "skip_special_tokens": False}),
    ],
)
def test_a_reply_matches_the_library(server, library, fields, extra):
    [result] = library.chat(HELLO["messages"], SamplingParams(seed=1, max_tokens=24, **fields, **extra))
    reply = server.chat(max_completion_tokens=24, extra=extra, **fields)
    assert [(c.message.content, c.finish_reason, c.stop_reason) for c in reply.choices] == [
        (output.text, output.finish_reason, output.stop_reason) for output in result.outputs
    ]
    assert reply.usage.prompt_tokens == len(result.prompt_token_ids)
    assert reply.usage.completion_tokens == sum(len(output.token_ids) for output in result.outputs)
    assert (reply.speculation["accepted"] > 0) == extra.get("speculation", True)


def test_several_greedy_replies_are_the_same_and_count_the_prompt_once(server):
    one, two = (server.chat(temperature=0, n=n, max_tokens=6) for n in (1, 2))
    assert [choice.message for choice in two.choices] == [one.choices[0].message] * 2
    assert two.usage.total_tokens == one.usage.total_tokens + 6


def test_logprobs_match_transformers(server, long_target, tokenizer):
    reply = server.chat(max_tokens=8, logprobs=True, top_logprobs=3, extra={"return_token_ids": True})
    prompt = reply.prompt_token_ids
    ids = reply.choices[0].token_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(long_target)
    tables = model(torch.tensor([prompt + ids])).logits[0].log_softmax(-1).detach()
    entries = reply.choices[0].logprobs.content
    for entry, token, table in zip(entries, ids, tables[len(prompt) - 1 : -1], strict=True):
        assert entry.logprob == pytest.approx(float(table[token]), abs=1e-3)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(table.topk(3).values.tolist(), abs=1e-3)
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == tokenizer.decode(ids)

    scored = server.client.completions.create(model="tiny", prompt=prompt, echo=True, max_tokens=0, logprobs=1)
    [choice] = scored.choices
    assert (choice.text, scored.usage.completion_tokens) == (tokenizer.decode(prompt), 0)
    expected = [float(tables[position, token]) for position, token in enumerate(prompt[1:])]
    assert choice.logprobs.token_logprobs == pytest.approx([None, *expected], abs=1e-3)
    assert all(map(choice.text.startswith, choice.logprobs.tokens, choice.logprobs.text_offset))


def test_a_token_that_is_ruled_out_has_a_finite_logprob(server):
    extra = {"guided_choice": ["q"], "logprobs_mode": "processed_logprobs"}
    [entry, _] = server.chat(logprobs=True, top_logprobs=2, extra=extra).choices[0].logprobs.content
    assert [top.logprob for top in entry.top_logprobs] in ([0, -9999], [0])


@pytest.mark.parametrize("echo", [False, True])
def test_completions_take_text_or_ids_and_stream_alike(server, library, tokenizer, echo):
    texts = ["the cat", "red é"]
    expected = [
        (text if echo else "") + output.text
        for text, result in zip(texts, library.generate(texts, SamplingParams(n=2, seed=1, max_tokens=16)), strict=True)
        for output in result.outputs
    ]
    fields = {"model": "tiny", "n": 2, "seed": 1, "echo": echo, "logprobs": 2}
    for prompt in (texts, tokenizer(texts).input_ids):
        whole = server.client.completions.create(prompt=prompt, **fields)
        assert [choice.text for choice in whole.choices] == expected
        assert whole.usage.prompt_tokens == sum(map(len, tokenizer(texts).input_ids))
        pieces = [chunk.choices[0] for chunk in server.client.completions.create(prompt=prompt, stream=True, **fields)]
        for choice in whole.choices:
            choice_pieces = [piece for piece in pieces if piece.index == choice.index]
            assert "".join(piece.text for piece in choice_pieces) == choice.text
            assert [piece.finish_reason for piece in choice_pieces if piece.finish_reason] == [choice.finish_reason]
            for name, values in choice.logprobs:
                assert [value for piece in choice_pieces for value in getattr(piece.logprobs, name)] == values


def test_parts_roles_and_truncation_shape_the_prompt(server, tokenizer):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    expected = tokenizer.encode("<s>system: Be brief\n<s>user: one\ntwo\n<s>assistant: ")
    for kept in (None, 5):
        extra = {"return_token_ids": True, "truncate_prompt_tokens": kept}
        assert server.chat(messages=messages, max_tokens=1, extra=extra).prompt_token_ids == expected[-(kept or 0) :]
    assert json.loads(server.call("/tokenize", {"messages": messages})[1])["tokens"] == expected


def test_models_tokenize_and_detokenize(server, tokenizer):
    [model] = server.client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 8192)
    assert server.client.models.retrieve("tiny") == model
    with pytest.raises(openai.NotFoundError, match="ask for 'tiny'"):
        server.chat(model="gpt-4o")
    answer = json.loads(server.call("/tokenize", {"prompt": "the cät", "return_token_strs": True})[1])
    assert (answer["tokens"], answer["token_strs"]) == (tokenizer.encode("the cät"), tokenizer.tokenize("the cät"))
    assert json.loads(server.call("/detokenize", {"tokens": answer["tokens"]})[1]) == {"prompt": "the cät"}


def test_parse_gives_nested_models_whole_or_streamed(server):
    fields = {"model": "tiny", **HELLO, "seed": 3, "response_format": Pet}
    message = server.client.chat.completions.parse(**fields).choices[0].message
    assert isinstance(message.parsed.toys[0], Toy)
    with server.client.chat.completions.stream(**fields) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == message.parsed
    with pytest.raises(openai.LengthFinishReasonError):
        server.client.chat.completions.parse(**fields, stop=['"toys"'])
    assert server.chat(messages=[*HELLO["messages"], message, *HELLO["messages"]], max_tokens=1).choices


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"guided_json": {"enum": [True]}}, "true"),
        ({"guided_json": '{"enum": [true]}', "guided_decoding_backend": "xgrammar"}, "true"),
        ({"guided_regex": r"\d{3}"}, r"\d{3}"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'root ::= "a" [bc]'}, "a[bc]"),
        ({"structured_outputs": {"json": {"const": [[]]}, "regex": None, "disable_any_whitespace": True}}, r"\[\[]]"),
        ({"response_format": {"type": "json_object"}, "structured_outputs": {"on_length": "close"}}, r"(?s)\s*{.*}\s*"),
        ({"response_format": {"type": "structural_tag", "format": {"type": "const_string", "value": "ok"}}}, "ok"),
    ],
)
def test_every_name_for_a_constraint_is_honoured(server, extra, pattern):
    assert re.fullmatch(pattern, server.chat(max_tokens=60, extra=extra).choices[0].message.content)


def test_a_rule_that_was_dropped_on_request_is_reported(server):
    extra = {"guided_json": {"type": "string", "pattern": r"(a)\1"}, "structured_outputs": {"strict": False}}
    assert "pattern" in server.chat(max_tokens=2, extra=extra).warnings[0]


def test_a_continued_message_and_its_reply_fit_the_schema_together(server):
    messages = [*HELLO["messages"], {"role": "assistant", "content": '{"name": "Re'}]
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    reply = server.chat(messages=messages, response_format=schema_format(tiny.SMALL_PET), extra=extra)
    jsonschema.validate(json.loads('{"name": "Re' + reply.choices[0].message.content), tiny.SMALL_PET)


def test_a_prediction_is_drafted_from_and_changes_nothing(server):
    text = "Quickly, five wizards box; jump!"
    prediction = {"type": "content", "content": [{"type": "text", "text": part} for part in (text[:9], text[9:])]}
    reply = server.chat(text, prediction=prediction, extra={"return_token_sources": True})
    sources = reply.choices[0].token_sources
    assert reply.choices[0].message.content == text == "".join(token["text"] for token in sources)
    predicted = sum(token["source"] == "prediction" for token in sources)
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens == predicted > 0
    assert sum(token["source"] != "target" for token in sources) == reply.speculation["accepted"]


@pytest.mark.parametrize("opening", ["<think>", ""])
def test_reasoning_is_kept_apart_and_is_free_of_the_constraint(server, tokenizer, opening):
    reasoning = f"{opening}Hm, é </thin? </think>"
    reply = server.chat(f"{reasoning}yes", extra={"reasoning_end": "</think>", "guided_choice": ["yes", "no"]})
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == ("Hm, é </thin? ", "yes")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(tokenizer.encode(reasoning))
    reply = server.chat(f"{reasoning}\n\n{hermes_call('now', '{}')}", tools=TOOLS, extra={"reasoning_end": "</think>"})
    assert (reply.choices[0].message.content, calls_of(reply.choices[0])) == (None, [("now", "{}")])


def test_invalid_utf8_is_streamed_token_by_token(server, tokenizer):
    [_, stray] = tokenizer.encode("é")
    body = {**HELLO, "logit_bias": {stray: 100}, "max_tokens": 50, "speculation": False, "stream": True}
    assert [c["choices"][0]["delta"]["content"] for c in parse_stream(server.call(CHAT, body)[1])] == ["\ufffd"] * 50


def test_usage_may_come_with_each_chunk(server):
    body = {**HELLO, "max_tokens": 4, "speculation": False, "stream": True, "return_token_ids": True}
    chunks = parse_stream(server.call(CHAT, body | {"stream_options": {"continuous_usage_stats": True}})[1])
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4]
    assert chunks[-1]["speculation"]["target_passes"] == 3


def test_fields_that_have_no_effect_are_accepted(server):
    no_effect = {
        "user": "u",
        "store": False,
        "best_of": 1,
        "use_beam_search": False,
        "tools": [],
        "stop": None,
        "n": None,
    }
    no_effect |= {"guided_decoding_backend": "xgrammar", "spaces_between_special_tokens": True}
    assert server.chat(max_tokens=3, extra=no_effect).choices == server.chat(max_tokens=3).choices
    no_effect = dict.fromkeys(["json_object", "disable_fallback", "disable_additional_properties"], False)
    assert server.chat(extra={"structured_outputs": {"regex": "a", **no_effect}}).choices[0].message.content == "a"
    assert server.chat(max_tokens=9, top_p=0).choices == server.chat(max_tokens=9, temperature=0).choices


def test_a_response_that_is_written_off_the_event_loop_is_the_same(server):
    fields = {"logprobs": True, "top_logprobs": 20, "extra": {"ignore_eos": True}}
    short, long = (server.chat(max_tokens=limit, **fields).choices[0].logprobs.content for limit in (5, 200))
    assert (long[:5], len(long)) == (short, 200)


def test_all_reasoning_is_streamed_before_the_content(server):
    extra = {"reasoning_end": " cat", "speculation": False, "cache_salt": "say:Hmm, well catyes"}  # one token
    chunks = parse_stream(server.call(CHAT, {**HELLO, "stream": True, **extra})[1])
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert "".join(d.get("reasoning_content", "") + d.get("content", "") for d in deltas) == "Hmm, wellyes"


def test_metrics_add_up_to_what_the_replies_report(server):
    server.wait_until_empty()
    before = server.metrics()
    schema = {**tiny.SMALL_PET, "title": "Not yet compiled"}
    body = {"messages": tiny.user("A prompt of several blocks. " * 3), "guided_json": schema}
    replies = [json.loads(server.call(CHAT, body)[1]) for _ in range(2)]
    server.call(CHAT, {**HELLO, "guided_regex": "("})
    gained = {name: value - before.get(name, 0) for name, value in server.metrics().items()}

    def total(*path):
        """The sum, over the replies, of the value at this path."""
        values = replies
        for key in path:
            values = [value.get(key, 0) if isinstance(key, str) else value[key] for value in values]
        return sum(values)

    expected = {
        "prompt_tokens_total": total("usage", "prompt_tokens"),
        "generation_tokens_total": total("usage", "completion_tokens"),
        "request_generation_tokens_sum": total("usage", "completion_tokens"),
        "prefix_cache_hits_total": total("usage", "prompt_tokens_details", "cached_tokens"),
        "spec_decode_num_drafts_total": total("speculation", "drafted_by_position", 0),
        "spec_decode_num_draft_tokens_total": total("speculation", "drafted"),
        "spec_decode_num_accepted_tokens_total": total("speculation", "accepted"),
        "spec_decode_num_accepted_tokens_per_pos_total/1": total("speculation", "accepted_by_position", 1),
        "spec_decode_num_accepted_tokens_per_source_total/model": total("speculation", "accepted_by_source", "model"),
        "spec_decode_draft_length_bucket/3.0": total("speculation", "target_passes"),
        "inter_token_latency_seconds_count": total("speculation", "target_passes"),
        **dict.fromkeys(["time_to_first_token_seconds_count", "e2e_request_latency_seconds_count"], 2),
        **dict.fromkeys(["request_success_total/stop", "grammar_compile_seconds_count"], 2),
        "grammar_refusals_total": 1,
    }
    assert {name: gained[name] for name in expected} == expected
    assert min(*expected.values(), gained["grammar_mask_seconds_total"]) > 0
    assert gained["grammar_masks_total"] >= gained["generation_tokens_total"]


@pytest.mark.real_model
def test_a_real_model_extracts_and_calls():
    class Person(BaseModel):
        name: str
        birth_year: int

    with serving.Server(tiny.SMOL) as server:
        fields = {"model": "tiny", "messages": tiny.user("Ada Lovelace was born in 1815."), "temperature": 0}
        parsed = server.client.chat.completions.parse(**fields, response_format=Person).choices[0].message.parsed
        reply = server.chat(**fields, tools=[openai.pydantic_function_tool(Person)], tool_choice=tool("Person"))
    assert parsed == Person(name="Ada Lovelace", birth_year=1815)
    [(name, arguments)] = calls_of(reply.choices[0])
    assert (name, type(Person.model_validate_json(arguments))) == ("Person", Person)

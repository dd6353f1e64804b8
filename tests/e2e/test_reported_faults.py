"""Faults that users of other engines have reported, tried as requests to SmolLM2-135M-Instruct.

Reports that need no real model are tested beside their subject:

- skewed distributions, EAGLE and a ramp of clients in tests/spec_decode/;
- padded logits and the training of EAGLE heads in tests/engine/;
- reasoning and slow compiles in tests/structured/.
"""

import json
import math
import re
import shutil

import jsonschema
import pytest
from huggingface_hub import snapshot_download
from pydantic import BaseModel

from surefoot import LLM, GrammarError, SamplingParams
from tests.helpers import internals, tiny

pytestmark = pytest.mark.real_model
REPETITIVE = ("red green blue " * 8).strip()

# Token ids in SmolLM2's vocabulary.
EOS = 2
SEVEN = 39
TAB = 197
NEWLINE = 198
CAT = 2644  # " cat"


@pytest.fixture(scope="module")
def plain():
    return LLM(tiny.SMOL, speculative_config="off")


@pytest.fixture(scope="module")
def self_drafting():
    return LLM(tiny.SMOL, speculative_config=tiny.drafting(tiny.SMOL, 5))


@pytest.fixture(scope="module")
def with_ngram():
    return LLM(tiny.SMOL, speculative_config=tiny.ngram(5))


def greedy(max_tokens=24, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **options)


def test_a_seed_gives_the_same_reply_with_any_drafter_and_in_any_batch(plain, with_ngram, self_drafting):
    story = tiny.user("Tell a story")
    params = SamplingParams(temperature=0.8, seed=7, max_tokens=32)
    expected = plain.chat(story, params)[0].outputs
    assert with_ngram.chat(story, params)[0].outputs == expected
    assert self_drafting.chat(story, params)[0].outputs == expected
    neighbours = [SamplingParams(max_tokens=12)] * 7
    assert self_drafting.chat([story] * 8, [*neighbours, params])[-1].outputs == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_draft_length_changes_nothing(dtype):
    prompts = [
        REPETITIVE,
        "def add(a, b):\n    return a + b\n\ndef sub(a",
        "1, 2, 3, 1, 2, 4, 1, 2,",
        "The cat and the",
    ]
    configs = ["off", *map(tiny.ngram, (1, 2, 3, 5))]
    runs = []
    for config in configs:
        with LLM(tiny.SMOL, dtype=dtype, speculative_config=config) as llm:
            runs.append([result.outputs for result in llm.generate(prompts, greedy(logprobs=0))])
    assert all(run == runs[0] for run in runs)


def test_unseeded_names_vary(self_drafting):
    names = {
        tiny.reply_of(self_drafting.chat(tiny.user("Invent a name"), SamplingParams(max_tokens=12))).text
        for _ in range(10)
    }
    assert len(names) >= 7


def test_penalties_hold_under_speculation(plain, with_ngram, self_drafting):
    texts = []
    for llm, penalty in ((with_ngram, 2), (with_ngram, -2), (self_drafting, 0.5)):
        [result] = llm.generate(REPETITIVE, greedy(frequency_penalty=penalty))
        assert result.speculation.accepted > 0
        assert result.outputs == plain.generate(REPETITIVE, greedy(frequency_penalty=penalty))[0].outputs
        texts.append(result.outputs[0].text)
    assert texts[0] != tiny.reply_of(plain.generate(REPETITIVE, greedy())).text


def test_min_tokens_counts_every_token_of_a_step(plain, self_drafting):
    params = greedy(min_tokens=12, logit_bias={EOS: 100})
    output = tiny.reply_of(self_drafting.generate(REPETITIVE, params))
    assert output.token_ids.index(EOS) == 12
    assert output == tiny.reply_of(plain.generate(REPETITIVE, params))


def test_logprobs_are_the_targets(plain, with_ngram):
    [result] = with_ngram.generate(REPETITIVE, greedy(logprobs=3))
    assert result.speculation.accepted > 10
    assert result.outputs == plain.generate(REPETITIVE, greedy(logprobs=3))[0].outputs
    for top_logprobs in result.outputs[0].logprobs:
        assert len(top_logprobs) == 3
        assert all(entry.logprob < 0 for entry in top_logprobs.values())


def test_a_logits_processor_sees_every_position_with_its_true_prefix(self_drafting):
    seen = set()

    def end_at_3(logits, prefixes):
        seen.update(tuple(prefixes.token_ids(row).tolist()) for row in range(len(logits)))
        logits[prefixes.output_lengths == 3] = -math.inf
        logits[prefixes.output_lengths == 3, EOS] = 0
        return logits

    [result] = self_drafting.generate(REPETITIVE, greedy(logits_processors=[end_at_3]))
    tokens = result.outputs[0].token_ids
    assert tokens[3:] == [EOS]
    assert all(tuple(result.prompt_token_ids + tokens[:count]) in seen for count in range(4))


def test_a_finished_choice_stops_cleanly(self_drafting):
    output = tiny.reply_of(
        self_drafting.chat(tiny.user("Is it?"), greedy(30, structured_outputs={"choice": ["yes", "no"]}))
    )
    assert output.text in ("yes", "no")
    assert output.token_ids[-1] == EOS
    assert output.finish_reason == "stop"


def test_every_row_is_masked_beside_an_unconstrained_request(plain, with_ngram):
    digits = greedy(structured_outputs={"regex": "[0-9]{12}"}, logit_bias={CAT: 100})
    masked, free = with_ngram.generate(["1 cat 2 cat 12 cat 121 cat 0 cat 00 cat ", REPETITIVE], [digits, greedy()])
    assert re.fullmatch("[0-9]{12}", masked.outputs[0].text)
    assert free.outputs == plain.generate(REPETITIVE, greedy())[0].outputs


def test_illegal_drafts_are_rejected_quietly(with_ngram, capfd):
    chat = tiny.user('```json\n{"colour": "red", "size": 4}\n```\n' * 3 + "Describe the cat Miso in JSON.")
    [result] = with_ngram.chat(chat, greedy(64, structured_outputs={"json": tiny.PET}))
    jsonschema.validate(json.loads(result.outputs[0].text), tiny.PET)
    assert result.speculation.drafted > result.speculation.accepted
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_a_prompt_past_the_drafters_context_only_stops_its_drafts(plain, tmp_path):
    short = shutil.copytree(
        snapshot_download(tiny.SMOL, allow_patterns=["*.json", "model.safetensors"]), tmp_path / "d"
    )
    config = json.loads((short / "config.json").read_text())
    (short / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 128}))
    ids = plain.get_tokenizer().encode(" ".join(map(str, range(100))))
    prompts = [ids[start : start + length] for start, length in enumerate((125, 128, 200))]
    params = greedy(40)
    llm = LLM(tiny.SMOL, speculative_config=tiny.drafting(short, 5, combine=False), num_kv_blocks=18, max_model_len=256)
    results = llm.generate(prompts, params)
    assert [result.outputs for result in results] == [result.outputs for result in plain.generate(prompts, params)]
    assert [result.speculation.drafted for result in results] == [3, 0, 0]
    assert internals.scheduler(llm).num_preemptions > 0
    assert tiny.is_empty(llm)


@pytest.mark.parametrize(("token", "options", "longest"), [(NEWLINE, {}, 2), (TAB, {"max_whitespace": 4}, 4)])
def test_whitespace_is_bounded(self_drafting, token, options, longest):
    params = greedy(200, structured_outputs={"json": tiny.PET, **options}, logit_bias={token: 100})
    text = tiny.reply_of(self_drafting.chat(tiny.user("My cat Miso is 4."), params)).text
    jsonschema.validate(json.loads(text), tiny.PET)
    assert max(map(len, re.findall(r"\n+|\t+", text))) == longest


def json_reply(llm, prompt, schema, max_tokens=96, constraint=(), **options):
    """Returns the value of a greedy reply, having checked it against the schema."""
    params = greedy(max_tokens, structured_outputs={"json": schema, **dict(constraint)}, **options)
    value = json.loads(tiny.reply_of(llm.chat(tiny.user(prompt), params)).text)
    jsonschema.validate(value, schema)
    return value


def test_uniqueness_and_divisibility_hold_against_a_bias(self_drafting):
    digits = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "minItems": 3, "maxItems": 3}
    unique_digits = digits | {"uniqueItems": True}
    multiple_of_5 = {"type": "integer", "multipleOf": 5, "maximum": 999}
    assert json_reply(self_drafting, "Three digits?", unique_digits, logit_bias={SEVEN: 20}).count(7) == 1
    assert json_reply(self_drafting, "A number?", multiple_of_5, logit_bias={SEVEN: 20}) > 700


def test_every_branch_of_an_all_of_holds(with_ngram):
    pet = {key: rule for key, rule in tiny.PET.items() if key != "additionalProperties"}
    schema = {"allOf": [pet, {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}]}
    assert list(json_reply(with_ngram, "Write a poem", schema, constraint={"on_length": "close"})) == [
        "name",
        "age",
        "ok",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["guidance", "xgrammar", "outlines"])
def test_a_lower_bound_holds_on_every_backend(with_ngram, backend):
    assert (
        json_reply(with_ngram, "What is 1+1?", {"type": "integer", "minimum": 500}, constraint={"backend": backend})
        >= 500
    )


def test_a_bad_or_unusual_schema_leaves_its_neighbours_alone(with_ngram):
    schemas = [
        tiny.PET,
        {"type": "array", "items": [{"type": "integer"}]},
        {"type": "string", "pattern": "^(ab$"},
        tiny.PET,
    ]
    params = [greedy(40, structured_outputs={"json": schema, "on_length": "close"}) for schema in schemas]
    first, draft_7, broken, last = with_ngram.chat([tiny.user("My cat Miso is 4.")] * 4, params)
    assert first.outputs == last.outputs
    jsonschema.Draft7Validator(schemas[1]).validate(json.loads(draft_7.outputs[0].text))
    assert type(broken.error) is GrammarError
    assert broken.outputs[0].token_ids == []


def test_a_frequency_penalty_leaves_a_list_of_objects_whole(self_drafting):
    params = greedy(
        200,
        frequency_penalty=1.5,
        structured_outputs={"json": {"type": "array", "items": tiny.PET, "minItems": 1, "maxItems": 8}},
    )
    question = "Put these pets in a JSON list: Rex 3, Tom 5, Bo 1, Ivy 2, Max 7, Zed 9."
    text = tiny.reply_of(self_drafting.chat(tiny.user(question), params)).text
    assert len(json.loads(text)) >= 6
    assert len(set(re.findall(r'\{\s*"name":\s*"', text))) == 1  # every object is laid out alike


def test_keys_may_come_in_the_models_own_order(with_ngram):
    schema = {"type": "object", "properties": {"to": {"type": "integer"}, "from": {"type": "integer"}}}
    question = 'From 1 to 2 is {"from": 1, "to": 2}. From 4 to 7 is {"from": 4, "to": 7}. What is from 3 to 9?'
    assert list(json_reply(with_ngram, question, schema)) == ["from"]
    assert list(json_reply(with_ngram, question, schema, constraint={"key_order": "any"})) == ["from", "to"]


def test_the_model_can_be_shown_the_schema(with_ngram):
    schema = {"properties": {"x": {"type": "string", "description": "the capital of France"}}, "required": ["x"]}
    params = [greedy(4, structured_outputs={"json": schema, "show_schema": shown}) for shown in (False, True)]
    hidden, shown = with_ngram.chat([tiny.user("Fill this in")] * 2, params)
    assert "the capital of France" not in hidden.prompt
    assert "the capital of France" in shown.prompt
    assert with_ngram.get_tokenizer().decode(shown.prompt_token_ids) == shown.prompt


def test_a_partial_answer_is_continued(self_drafting):
    chat = [*tiny.user("My dog is 4."), {"role": "assistant", "content": '{"name": "Re'}]
    results = self_drafting.chat(chat, greedy(structured_outputs={"json": tiny.PET}), continue_final_message=True)
    jsonschema.validate(json.loads('{"name": "Re' + tiny.reply_of(results).text), tiny.PET)


def test_an_endless_string_is_closed_within_max_tokens(self_drafting):
    params = greedy(24, structured_outputs={"json": tiny.PET, "on_length": "close"}, logit_bias={CAT: 100})
    output = tiny.reply_of(self_drafting.chat(tiny.user("My cat Miso is 4."), params))
    jsonschema.validate(json.loads(output.text), tiny.PET)
    assert output.finish_reason == "length"
    assert output.cut_short is True
    assert output.text.count(" cat") > 10


def test_a_length_limit_goes_to_the_backend_that_enforces_it_cheaply(with_ngram):
    schema = {**tiny.PET, "properties": {**tiny.PET["properties"], "name": {"type": "string", "maxLength": 5000}}}
    params = [greedy(structured_outputs={"json": schema}), greedy(structured_outputs={"json": tiny.PET})]
    limited, unlimited = with_ngram.chat([tiny.user("My cat Miso is 4.")] * 2, params)
    assert limited.grammar_backend == "guidance"
    assert limited.outputs == unlimited.outputs


def test_a_limited_string_admits_no_raw_tab(with_ngram):
    params = greedy(structured_outputs={"json": {"type": "string", "maxLength": 6}}, logit_bias={TAB: 100})
    assert len(json.loads(tiny.reply_of(with_ngram.chat(tiny.user("A word?"), params)).text)) <= 6


def test_a_byte_with_no_token_is_a_dead_end(with_ngram):
    [result] = with_ngram.generate([REPETITIVE], greedy(structured_outputs={"regex": r"ab\x04"}))
    assert result.outputs[0].text == "ab"
    assert "dead end" in str(result.error)


def test_parse_reads_a_person(with_ngram):
    class Person(BaseModel):
        name: str
        birth_year: int

    person = with_ngram.parse("Ada Lovelace was born in 1815.", Person)
    assert (person.name, person.birth_year) == ("Ada Lovelace", 1815)

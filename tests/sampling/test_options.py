"""Each sampling option under speculation, against transformers' processors or a plain statement of the rule."""

import math

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from surefoot import LLM, GenerationError, SamplingParams, TransformersProcessor
from tests.helpers import internals, tiny

PROMPT = list(range(60, 80))


@pytest.fixture(scope="module")
def network(target):
    return hf.AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)


@pytest.fixture(scope="module")
def llm(target, drafter):
    return LLM(target, speculative_config=tiny.drafting(drafter, 4), max_logprobs=-1, max_num_batched_tokens=9)


def openai_penalties(frequency, presence):
    def process(input_ids, scores):
        counts = torch.bincount(input_ids[0, len(PROMPT) :], minlength=scores.shape[1])
        return scores - frequency * counts - presence * (counts > 0)

    return process


def only(tokens):
    return hf.PrefixConstrainedLogitsProcessor(lambda *_: tokens, num_beams=1)


def biased(bias):
    return hf.SequenceBiasLogitsProcessor([[[token], float(amount)] for token, amount in bias.items()])


FEW = list(range(64, 70))
CASES = {
    "temperature": ({"temperature": 0.6}, [hf.TemperatureLogitsWarper(0.6)]),
    "top_k": ({"top_k": 7}, [hf.TopKLogitsWarper(7)]),
    "top_p": ({"top_p": 0.6}, [hf.TopPLogitsWarper(0.6)]),
    "min_p": ({"min_p": 0.2}, [hf.MinPLogitsWarper(0.2)]),
    "repetition": ({"repetition_penalty": 0.4}, [hf.RepetitionPenaltyLogitsProcessor(0.4)]),
    "frequency, presence": ({"frequency_penalty": -0.3, "presence_penalty": -2}, [openai_penalties(-0.3, -2)]),
    "logit_bias": ({"logit_bias": {5: 3, 90: -4}}, [biased({5: 3, 90: -4})]),
    "allowed_token_ids": ({"allowed_token_ids": FEW}, [only(FEW)]),
    "min_tokens": (
        {"min_tokens": 22, "stop_token_ids": [9], "logit_bias": {9: 9}},
        [hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 22, [tiny.EOS, 9]), biased({9: 9})],
    ),
    "adapter": (
        {"allowed_token_ids": FEW, "logits_processors": [TransformersProcessor(hf.NoRepeatNGramLogitsProcessor(3))]},
        [only(FEW), hf.NoRepeatNGramLogitsProcessor(3)],
    ),
    "in order": (
        {"logit_bias": {61: 4}, "repetition_penalty": 1.5, "frequency_penalty": 0.5, "temperature": 1.4}
        | {"min_p": 0.03, "top_k": 30, "top_p": 0.8},
        [
            *(biased({61: 4}), hf.RepetitionPenaltyLogitsProcessor(1.5), openai_penalties(0.5, 0)),
            *(hf.TemperatureLogitsWarper(1.4), hf.MinPLogitsWarper(0.03)),
            *(hf.TopKLogitsWarper(30), hf.TopPLogitsWarper(0.8)),
        ],
    ),
}


def dense(table, size):
    row = torch.full((size,), -math.inf)
    row[list(table)] = torch.tensor([entry.logprob for entry in table.values()])
    return row


def check_every_position(llm, network, options, processors):
    options = {"ignore_eos": "min_tokens" not in options, **options}
    params = SamplingParams(seed=3, max_tokens=40, logprobs=-1, logprobs_mode="processed_logprobs", **options)
    [result] = llm.generate(PROMPT, params)
    output = result.outputs[0]
    assert result.speculation.accepted >= 8
    tokens = torch.tensor([PROMPT + output.token_ids])
    logits = network(tokens).logits[0]
    for end, table in enumerate(output.logprobs, len(PROMPT)):
        scores = logits[end - 1][None].clone()
        for processor in processors:
            scores = processor(tokens[:, :end], scores)
        assert_close(dense(table, scores.shape[1]), scores[0].log_softmax(0), atol=3e-4, rtol=0)
    return output


@pytest.mark.parametrize("name", CASES)
def test_the_sampled_distribution_matches_transformers(llm, network, name):
    check_every_position(llm, network, *CASES[name])


def test_bad_words_match_transformers(llm, network, tokenizer):
    letters, words = tokenizer.convert_tokens_to_ids(list("wxyz")), ["w", "xy", "zzx", "yy"]
    banned = [tokenizer.encode(space + word) for word in words for space in ("", " ")]
    options = {"allowed_token_ids": letters, "bad_words": words}
    output = check_every_position(llm, network, options, [only(letters), hf.NoBadWordsLogitsProcessor(banned)])
    assert not any(word in output.text for word in words)


def test_a_bad_word_does_not_begin_in_the_prompt(llm, tokenizer):
    params = SamplingParams(bad_words=["xy"], logit_bias={tokenizer.convert_tokens_to_ids("y"): 100}, max_tokens=2)
    assert tiny.reply_of(llm.generate("x", params)).text == "yy"


def test_raw_and_prompt_logprobs_are_the_models_own(llm, network):
    prompt = list(range(100, 170))
    params = SamplingParams(seed=1, top_k=9, frequency_penalty=1, max_tokens=20, logprobs=3, prompt_logprobs=3, n=2)
    for _ in ("cold", "warm"):
        [result] = llm.generate(prompt, params)
        output = result.outputs[1]
        tokens = prompt + output.token_ids
        expected = network(torch.tensor([tokens])).logits[0].log_softmax(1)
        assert result.prompt_logprobs[0] is None
        for token, table, row in zip(
            tokens[1:], result.prompt_logprobs[1:] + output.logprobs, expected[:-1], strict=True
        ):
            assert set(table) == {token, *row.topk(3).indices.tolist()}
            for other, entry in table.items():
                assert entry.logprob == pytest.approx(row[other].item(), abs=2e-4)
                assert entry.rank == (row >= row[other]).sum()
        total = sum(table[token].logprob for token, table in zip(output.token_ids, output.logprobs, strict=True))
        assert output.cumulative_logprob == pytest.approx(total)


def test_ties_are_all_kept_and_rank_by_id(llm):
    def tie(logits, _):
        return torch.zeros_like(logits).index_fill(1, torch.tensor([50, 40, 60]), 5)

    common = {"logits_processors": [tie], "max_tokens": 1, "logprobs": 5, "logprobs_mode": "processed_logprobs"}
    for cut in ({"top_k": 2}, {"top_p": 0.01}):
        [table] = tiny.reply_of(llm.generate(PROMPT, SamplingParams(**common, **cut))).logprobs
        assert {token: entry.rank for token, entry in table.items()} == {40: 1, 50: 2, 60: 3}
    assert tiny.reply_of(llm.generate(PROMPT, SamplingParams(**common, temperature=0))).token_ids == [40]


@pytest.mark.parametrize("caching", [True, False])
def test_n_replies_share_the_prompts_blocks(target, caching):
    llm = LLM(target, enable_prefix_caching=caching)
    [result] = llm.generate(list(range(10, 171)), SamplingParams(n=6, seed=1, max_tokens=10, ignore_eos=True))
    assert len({tuple(output.token_ids) for output in result.outputs}) == 6
    assert internals.scheduler(llm).pool.touched == 10 + 6
    assert llm.generate(list(range(10, 171)), SamplingParams(max_tokens=1))[0].num_cached_tokens == 160 * caching
    llm.generate(list(range(20, 181)), SamplingParams(n=6, max_tokens=10))
    assert internals.scheduler(llm).pool.touched <= 16 + 10 * caching


def test_unseeded_requests_are_independent(llm):
    params = SamplingParams(max_tokens=12, ignore_eos=True)
    results = [*llm.generate([PROMPT] * 5, params), *(llm.generate(PROMPT, params)[0] for _ in range(5))]
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == 10


def test_ignore_eos_goes_on_and_max_tokens_defaults_to_the_context(llm):
    output = tiny.reply_of(llm.generate(PROMPT, SamplingParams(logit_bias={tiny.EOS: 100}, ignore_eos=True)))
    assert (output.token_ids, output.text, output.finish_reason) == ([tiny.EOS] * (256 - len(PROMPT)), "", "length")


@pytest.mark.parametrize("option", [{"min_tokens": 30}, {"ignore_eos": True}])
def test_a_grammar_wins_over_a_minimum_length(llm, option):
    params = SamplingParams(structured_outputs={"regex": "[0-9]{2,7}"}, logit_bias={tiny.EOS: 100}, **option)
    output = tiny.reply_of(llm.generate(PROMPT, params))
    assert (len(output.text), output.finish_reason) == (7, "stop")


def fails_at(position, how):
    def process(logits, prefixes):
        hit = prefixes.output_lengths == position
        if how == "raise" and hit.any():
            raise KeyError("no such luck")
        return logits if how == "raise" else logits.masked_fill(hit[:, None], how)

    return [process]


@pytest.mark.parametrize("seed", [1, None])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"structured_outputs": {"regex": "[0-9]{3}q"}, "bad_words": ["q"]}, "dead end after 3 tokens"),
        ({"logits_processors": fails_at(3, -math.inf), "top_p": 0.5, "ignore_eos": True}, "dead end after 3 tokens"),
        (
            {"logits_processors": fails_at(3, math.nan), "top_k": 5, "ignore_eos": True},
            "NaN or infinite after 3 tokens",
        ),
        ({"logits_processors": fails_at(3, "raise"), "ignore_eos": True}, "KeyError after 3 tokens .'no such luck"),
    ],
)
def test_a_request_with_nothing_to_draw_fails_alone(llm, options, message, seed):
    healthy, doomed = SamplingParams(seed=2, max_tokens=15), SamplingParams(seed=seed, max_tokens=15, **options)
    before, failed, after = llm.generate([PROMPT] * 3, [healthy, doomed, healthy])
    assert before.outputs == after.outputs == llm.generate(PROMPT, healthy)[0].outputs
    assert (failed.outputs[0].finish_reason, len(failed.outputs[0].token_ids)) == ("error", 3)
    with pytest.raises(GenerationError, match=message):
        llm.generate(PROMPT, doomed)
    assert tiny.is_empty(llm)


def test_nan_weights_fail_a_request_and_a_nan_drafter_only_wastes_time(tmp_path, plain, target, tokenizer):
    network = tiny.random_model(len(tokenizer)).requires_grad_(False)
    network.model.layers[0].mlp.up_proj.weight[0, 0] = math.nan
    broken, params = tiny.save(tmp_path, network, tokenizer), SamplingParams(seed=1, max_tokens=10)
    with pytest.raises(GenerationError, match="NaN"):
        LLM(broken).generate(PROMPT, params)
    llm = LLM(target, speculative_config=tiny.drafting(broken))
    assert llm.generate(PROMPT, params)[0].outputs == plain.generate(PROMPT, params)[0].outputs


def test_a_processor_that_fails_only_on_a_rejected_draft_does_no_harm(target, drafter):
    llm = LLM(target, speculative_config=tiny.drafting(drafter, 4, combine=False))
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    expected, raised = tiny.reply_of(llm.generate(PROMPT, params)), []

    def fussy(input_ids, scores):
        if input_ids[0].tolist() != (PROMPT + expected.token_ids)[: input_ids.shape[1]]:
            raised.append(input_ids)
            raise ValueError("off the path")
        return scores

    params.logits_processors = [TransformersProcessor(fussy)]
    assert tiny.reply_of(llm.generate(PROMPT, params)) == expected
    assert raised


def test_a_processor_cannot_lift_the_mask(llm):
    def unmask(logits, _):
        return torch.zeros_like(logits)

    params = SamplingParams(temperature=0, structured_outputs={"regex": "[0-9]{3}"}, logits_processors=[unmask])
    assert tiny.reply_of(llm.generate(PROMPT, params)).text == "000"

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
def reference_model(target):
    """The target, as transformers runs it."""
    return hf.AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)


@pytest.fixture(scope="module")
def llm(target, drafter):
    return LLM(target, speculative_config=tiny.drafting(drafter, 4), max_logprobs=-1, max_num_batched_tokens=9)


def openai_penalties(frequency, presence):
    def process(input_ids, scores):
        counts = torch.bincount(input_ids[0, len(PROMPT) :], minlength=scores.shape[1])
        return scores - frequency * counts - presence * (counts > 0)

    return process


def allow_only(tokens):
    return hf.PrefixConstrainedLogitsProcessor(lambda *_: tokens, num_beams=1)


def add_bias(bias):
    return hf.SequenceBiasLogitsProcessor([[[token], float(amount)] for token, amount in bias.items()])


FEW_TOKENS = list(range(64, 70))
# For each case, the options and the processors that they should equal.
CASES = {
    "temperature": ({"temperature": 0.6}, [hf.TemperatureLogitsWarper(0.6)]),
    "top_k": ({"top_k": 7}, [hf.TopKLogitsWarper(7)]),
    "top_p": ({"top_p": 0.6}, [hf.TopPLogitsWarper(0.6)]),
    "min_p": ({"min_p": 0.2}, [hf.MinPLogitsWarper(0.2)]),
    "repetition": ({"repetition_penalty": 0.4}, [hf.RepetitionPenaltyLogitsProcessor(0.4)]),
    "frequency, presence": ({"frequency_penalty": -0.3, "presence_penalty": -2}, [openai_penalties(-0.3, -2)]),
    "logit_bias": ({"logit_bias": {5: 3, 90: -4}}, [add_bias({5: 3, 90: -4})]),
    "allowed_token_ids": ({"allowed_token_ids": FEW_TOKENS}, [allow_only(FEW_TOKENS)]),
    "min_tokens": (
        {"min_tokens": 22, "stop_token_ids": [9], "logit_bias": {9: 9}},
        [hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 22, [tiny.EOS, 9]), add_bias({9: 9})],
    ),
    "adapter": (
        {
            "allowed_token_ids": FEW_TOKENS,
            "logits_processors": [TransformersProcessor(hf.NoRepeatNGramLogitsProcessor(3))],
        },
        [allow_only(FEW_TOKENS), hf.NoRepeatNGramLogitsProcessor(3)],
    ),
    "in order": (
        {"logit_bias": {61: 4}, "repetition_penalty": 1.5, "frequency_penalty": 0.5, "temperature": 1.4}
        | {"min_p": 0.03, "top_k": 30, "top_p": 0.8},
        [
            add_bias({61: 4}),
            hf.RepetitionPenaltyLogitsProcessor(1.5),
            openai_penalties(0.5, 0),
            hf.TemperatureLogitsWarper(1.4),
            hf.MinPLogitsWarper(0.03),
            hf.TopKLogitsWarper(30),
            hf.TopPLogitsWarper(0.8),
        ],
    ),
}


def dense_logprobs(table, vocab_size):
    row = torch.full((vocab_size,), -math.inf)
    row[list(table)] = torch.tensor([entry.logprob for entry in table.values()])
    return row


def check_every_position(llm, reference_model, options, processors):
    """Generates a reply, and checks that each token was sampled from the distribution that `processors` give."""
    options = {"ignore_eos": "min_tokens" not in options, **options}
    params = SamplingParams(seed=3, max_tokens=40, logprobs=-1, logprobs_mode="processed_logprobs", **options)
    [result] = llm.generate(PROMPT, params)
    output = result.outputs[0]
    assert result.speculation.accepted >= 8
    tokens = torch.tensor([PROMPT + output.token_ids])
    logits = reference_model(tokens).logits[0]
    for end, table in enumerate(output.logprobs, len(PROMPT)):
        scores = logits[end - 1][None].clone()
        for processor in processors:
            scores = processor(tokens[:, :end], scores)
        assert_close(dense_logprobs(table, scores.shape[1]), scores[0].log_softmax(0), atol=3e-4, rtol=0)
    return output


@pytest.mark.parametrize("name", CASES)
def test_the_sampled_distribution_matches_transformers(llm, reference_model, name):
    check_every_position(llm, reference_model, *CASES[name])


def test_bad_words_match_transformers(llm, reference_model, tokenizer):
    letters = tokenizer.convert_tokens_to_ids(list("wxyz"))
    words = ["w", "xy", "zzx", "yy"]
    banned = [tokenizer.encode(space + word) for word in words for space in ("", " ")]
    options = {"allowed_token_ids": letters, "bad_words": words}
    processors = [allow_only(letters), hf.NoBadWordsLogitsProcessor(banned)]
    output = check_every_position(llm, reference_model, options, processors)
    assert not any(word in output.text for word in words)


def test_a_bad_word_does_not_begin_in_the_prompt(llm, tokenizer):
    params = SamplingParams(bad_words=["xy"], logit_bias={tokenizer.convert_tokens_to_ids("y"): 100}, max_tokens=2)
    assert tiny.reply_of(llm.generate("x", params)).text == "yy"


def test_raw_and_prompt_logprobs_are_the_models_own(llm, reference_model):
    prompt = list(range(100, 170))
    params = SamplingParams(seed=1, top_k=9, frequency_penalty=1, max_tokens=20, logprobs=3, prompt_logprobs=3, n=2)
    for _ in ("uncached", "cached"):
        [result] = llm.generate(prompt, params)
        output = result.outputs[1]
        tokens = prompt + output.token_ids
        expected = reference_model(torch.tensor([tokens])).logits[0].log_softmax(1)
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
    for truncation in ({"top_k": 2}, {"top_p": 0.01}):
        [table] = tiny.reply_of(llm.generate(PROMPT, SamplingParams(**common, **truncation))).logprobs
        assert {token: entry.rank for token, entry in table.items()} == {40: 1, 50: 2, 60: 3}
    assert tiny.reply_of(llm.generate(PROMPT, SamplingParams(**common, temperature=0))).token_ids == [40]


@pytest.mark.parametrize("caching", [True, False])
def test_n_sequences_share_the_prompts_blocks(target, caching):
    llm = LLM(target, enable_prefix_caching=caching)
    [result] = llm.generate(list(range(10, 171)), SamplingParams(n=6, seed=1, max_tokens=10, ignore_eos=True))
    assert len({tuple(output.token_ids) for output in result.outputs}) == 6
    assert internals.scheduler(llm).pool.num_touched == 10 + 6
    assert llm.generate(list(range(10, 171)), SamplingParams(max_tokens=1))[0].num_cached_tokens == (
        160 if caching else 0
    )
    llm.generate(list(range(20, 181)), SamplingParams(n=6, max_tokens=10))
    assert internals.scheduler(llm).pool.num_touched <= (26 if caching else 16)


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


def fill_at(position, value):
    """A logits processor that sets all logits to `value` at one position of the reply."""

    def process(logits, prefixes):
        return logits.masked_fill((prefixes.output_lengths == position)[:, None], value)

    return process


def raise_at(position):
    def process(logits, prefixes):
        if (prefixes.output_lengths == position).any():
            raise KeyError("no such luck")
        return logits

    return process


@pytest.mark.parametrize("seed", [1, None])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"structured_outputs": {"regex": "[0-9]{3}q"}, "bad_words": ["q"]}, "dead end after 3 tokens"),
        ({"logits_processors": [fill_at(3, -math.inf)], "top_p": 0.5, "ignore_eos": True}, "dead end after 3 tokens"),
        (
            {"logits_processors": [fill_at(3, math.nan)], "top_k": 5, "ignore_eos": True},
            "NaN or infinite after 3 tokens",
        ),
        ({"logits_processors": [raise_at(3)], "ignore_eos": True}, "KeyError after 3 tokens .'no such luck"),
    ],
)
def test_a_request_with_nothing_to_draw_fails_alone(llm, options, message, seed):
    healthy = SamplingParams(seed=2, max_tokens=15)
    failing = SamplingParams(seed=seed, max_tokens=15, **options)
    before, failed, after = llm.generate([PROMPT] * 3, [healthy, failing, healthy])
    assert before.outputs == after.outputs == llm.generate(PROMPT, healthy)[0].outputs
    assert (failed.outputs[0].finish_reason, len(failed.outputs[0].token_ids)) == ("error", 3)
    with pytest.raises(GenerationError, match=message):
        llm.generate(PROMPT, failing)
    assert tiny.is_empty(llm)


def test_nan_weights_fail_a_request_and_a_nan_drafter_only_wastes_time(tmp_path, plain, target, tokenizer):
    model = tiny.random_model(len(tokenizer)).requires_grad_(False)
    model.model.layers[0].mlp.up_proj.weight[0, 0] = math.nan
    broken = tiny.save(tmp_path, model, tokenizer)
    params = SamplingParams(seed=1, max_tokens=10)
    with pytest.raises(GenerationError, match="NaN"):
        LLM(broken).generate(PROMPT, params)
    llm = LLM(target, speculative_config=tiny.drafting(broken))
    assert llm.generate(PROMPT, params)[0].outputs == plain.generate(PROMPT, params)[0].outputs


def test_a_processor_that_fails_only_on_a_rejected_draft_does_no_harm(target, drafter):
    llm = LLM(target, speculative_config=tiny.drafting(drafter, 4, combine=False))
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    expected = tiny.reply_of(llm.generate(PROMPT, params))
    raised = []

    def raise_on_wrong_draft(input_ids, scores):
        if input_ids[0].tolist() != (PROMPT + expected.token_ids)[: input_ids.shape[1]]:
            raised.append(input_ids)
            raise ValueError("not the greedy reply")
        return scores

    params.logits_processors = [TransformersProcessor(raise_on_wrong_draft)]
    assert tiny.reply_of(llm.generate(PROMPT, params)) == expected
    assert raised


def test_a_processor_cannot_lift_the_mask(llm):
    def unmask(logits, _):
        return torch.zeros_like(logits)

    params = SamplingParams(temperature=0, structured_outputs={"regex": "[0-9]{3}"}, logits_processors=[unmask])
    assert tiny.reply_of(llm.generate(PROMPT, params)).text == "000"

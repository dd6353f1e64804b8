"""int8 weights and the avx512bf16 kernels, in a whole engine."""

import pytest
import torch
import transformers
from torch.nn.functional import pad
from torch.testing import assert_close

from surefoot import LLM, OptionError, SamplingParams
from surefoot.kernels.cpu.bindings import AVX512_BF16, named_builds, runnable_builds
from tests.helpers import internals, tiny

NEEDS_BF16 = pytest.mark.skipif(AVX512_BF16 not in named_builds(), reason="the processor has no AVX512-BF16")
ROUNDING_OPTIONS = [{"quantization": "int8"}, pytest.param({"kernels": AVX512_BF16}, marks=NEEDS_BF16)]


def rounded(weight):
    """What int8 should make of a matrix, worked out independently."""
    groups = pad(weight, (0, -weight.shape[1] % 64)).view(len(weight), -1, 64)
    scales = (groups.abs().amax(2, keepdim=True) / 127).bfloat16().float()
    return ((groups / scales).round().clamp(-127, 127) * scales).flatten(1)[:, : weight.shape[1]]


def prompt_logprobs(llm, tokens):
    [result] = llm.generate(tokens, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return torch.tensor(
        [table[token].logprob for table, token in zip(result.prompt_logprobs[1:], tokens[1:], strict=True)]
    )


@torch.no_grad()
def transformers_logprobs(model, tokens):
    return model(torch.tensor([tokens])).logits[0].log_softmax(1)[torch.arange(len(tokens) - 1), tokens[1:]]


@pytest.mark.parametrize("settings", [{}, {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}])
def test_an_int8_model_is_transformers_with_rounded_weights(tmp_path, tokenizer, settings):
    model = tiny.random_model(len(tokenizer), **settings)
    folder = tiny.save(tmp_path, model, tokenizer)
    tokens = list(range(40, 100))
    exact = transformers_logprobs(model, tokens)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data = rounded(weight.data)
    expected = transformers_logprobs(model, tokens)
    assert (expected - exact).abs().max() > 0.03
    for kernels in (*runnable_builds(), "reference"):
        llm = LLM(folder, kernels=kernels, quantization="int8")
        assert_close(prompt_logprobs(llm, tokens), expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize("options", ROUNDING_OPTIONS)
def test_one_seed_still_gives_one_answer(target, drafter, heads, options):
    prompts = ["the cat sat on the mat " * 4, "red", "{"]
    options = options | {"dtype": "bfloat16"}
    cases = [{"logprobs": 2}, {"structured_outputs": {"json": tiny.SMALL_PET}}, {"temperature": 0}]
    params = [SamplingParams(seed=3, max_tokens=40, **case) for case in cases]
    alone = LLM(target, speculative_config="off", num_threads=1, **options)
    expected = [alone.generate(*pair)[0].outputs for pair in zip(prompts, params, strict=True)]
    for config in (tiny.drafting(drafter, quantization="none"), heads["eagle3"][0] | {"quantization": "int8"}):
        llm = LLM(target, speculative_config=config, max_num_batched_tokens=29, num_threads=2, **options)
        assert [result.outputs for result in llm.generate(prompts, params)] == expected


@pytest.mark.parametrize("choice", ["auto", "int8", "none"])
def test_a_drafter_is_int8_unless_told_otherwise(target, choice):
    llm = LLM(target, speculative_config=tiny.drafting(target, quantization=choice))
    ids = torch.arange(9)
    exact = internals.target_model(llm).embedding.embed(ids)
    expects_int8 = choice == "int8" or (choice == "auto" and internals.device_state(llm).kernels.name != "portable")
    assert internals.draft_network(llm).embedding.embed(ids).equal(rounded(exact) if expects_int8 else exact)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("choice", ["none", "int8"])
def test_an_eagle_head_shares_the_lm_head_only_if_it_is_stored_as_asked(target, heads, quantization, choice):
    llm = LLM(target, quantization=quantization, speculative_config=heads["eagle"][0] | {"quantization": choice})
    lm_head = internals.draft_network(llm).lm_head
    ids = torch.arange(9)
    exact = internals.target_model(LLM(target)).lm_head.embed(ids)
    assert lm_head.embed(ids).equal(rounded(exact) if choice == "int8" else exact)
    assert (lm_head is internals.target_model(llm).lm_head) == ((quantization or "none") == choice)


def test_options_that_do_not_fit_are_refused(target):
    with pytest.raises(OptionError, match="remove quantization" if AVX512_BF16 in named_builds() else "cannot run"):
        LLM(target, kernels=AVX512_BF16, dtype="bfloat16", quantization="int8")
    with pytest.raises(OptionError, match="quantization cannot be 'awq'"):
        LLM(target, quantization="awq")
    with pytest.raises(OptionError, match="is for a drafter"):
        LLM(target, speculative_config={"method": "ngram", "quantization": "int8"})
    with pytest.raises(OptionError, match="need bfloat16" if AVX512_BF16 in named_builds() else "cannot run"):
        LLM(target, kernels=AVX512_BF16)


@pytest.mark.real_model
@pytest.mark.parametrize("options", ROUNDING_OPTIONS)
def test_smollm2_stays_near_its_unrounded_logprobs(options):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=torch.float32)
    llm = LLM(tiny.SMOL, **options)
    tokens = llm.get_tokenizer().encode("The sky is blue because air scatters short waves of light more than long.")
    assert (prompt_logprobs(llm, tokens) - transformers_logprobs(model, tokens)).abs().mean() < 0.1

"""Tensor parallelism for hybrids, sliding windows and experts, against a single rank."""

import pytest
import torch
from torch.testing import assert_close

from surefoot import LLM, OptionError, SamplingParams
from tests import ON_GPU
from tests.helpers import tiny
from tests.helpers.logits import target_logits

pytestmark = pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs a GPU for each rank")

PROMPTS = [list(range(30, 100)), list(range(100, 140))]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3.5-MoE", "Gemma 4, MoE", "gpt-oss", "LFM2-MoE"])
def test_two_ranks_give_one_ranks_output(family_model, name):
    target = family_model(name)
    single = LLM(target, speculative_config="off")
    params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
    expected = [result.outputs[0].token_ids for result in single.generate(PROMPTS, params)]
    speculative = tiny.drafting(family_model(name, noise=0.02), 3, combine=False)
    with LLM(target, tensor_parallel_size=2, speculative_config=speculative, max_num_batched_tokens=48) as llm:
        for cached in (0, 64):
            results = llm.generate(PROMPTS, params)
            assert [result.outputs[0].token_ids for result in results] == expected
            assert results[0].num_cached_tokens == cached
        stats = [result.speculation for result in results]
        assert 0 < sum(each.accepted for each in stats) < sum(each.drafted for each in stats)
        tokens = torch.tensor(PROMPTS[0])
        assert_close(target_logits(llm, tokens, 40), target_logits(single, tokens, 40), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "size", "reason"),
    [("Gemma 4, small", 2, "its per-layer embeddings"), ("Qwen3.5", 4, "that does not divide the 2 key heads")],
)
def test_what_cannot_be_divided_is_refused_with_the_reason(family_model, name, size, reason):
    with pytest.raises(OptionError, match=f"cannot have tensor_parallel_size={size}, as {reason}"):
        LLM(family_model(name), tensor_parallel_size=size)

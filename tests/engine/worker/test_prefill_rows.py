"""A prefill runs the last feed-forward part only on the rows whose output is read."""

import pytest

from surefoot import LLM, SamplingParams
from surefoot.kernels.cpu.op_list import CpuOpList

PROMPT = {"prompt_token_ids": list(range(40, 70))}


@pytest.fixture
def rows_by_call(monkeypatch):
    rows = []
    run = CpuOpList.__call__

    def counting(self, x, *args):
        rows.append(len(x))
        return run(self, x, *args)

    monkeypatch.setattr(CpuOpList, "__call__", counting)
    return rows


def test_only_the_sampled_row_takes_it_unless_the_prompt_is_scored(target, rows_by_call):
    llm = LLM(target, speculative_config="off", enable_prefix_caching=False)
    rows_by_call.clear()
    [plain] = llm.generate(PROMPT, SamplingParams(max_tokens=1, temperature=0, logprobs=5))
    assert rows_by_call == [30, 1]

    rows_by_call.clear()
    [scored] = llm.generate(PROMPT, SamplingParams(max_tokens=1, temperature=0, logprobs=5, prompt_logprobs=0))
    assert rows_by_call == [30]
    assert scored.outputs[0].logprobs == plain.outputs[0].logprobs

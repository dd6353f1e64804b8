"""Fake CUDA graphs, and how the engine copes with a failed capture and with too many graphs."""

import pytest
import torch

from surefoot import SamplingParams
from surefoot.engine.selfcheck.fake_graph import NotCapturable, fake_capture
from surefoot.kernels.runtime import cuda_graphs
from tests.helpers import internals, tiny

# The sequences end at different steps, so the batch goes through several sizes.
PROMPTS = ["hi"] * 5
PARAMS = [SamplingParams(seed=seed, max_tokens=9 + 4 * seed, ignore_eos=True) for seed in range(5)]


def test_a_fake_graph_rereads_its_tensors_but_not_python_values():
    buffer = torch.ones(2)
    python_value = [1]
    replay = fake_capture(lambda: [buffer * 2 + python_value[0]])
    [output] = replay()
    buffer.fill_(5)
    python_value[0] = 100
    assert replay()[0] is output
    assert output.tolist() == [11, 11]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: int(x[0]), id="reading a value"),
        pytest.param(lambda x: x[x > 0], id="a shape that depends on values"),
        pytest.param(lambda x: x + torch.tensor([1, 2]), id="a copy from the host"),
    ],
)
def test_a_fake_graph_refuses_what_a_real_one_cannot_capture(function):
    buffer = torch.ones(2)
    with pytest.raises(NotCapturable):
        fake_capture(lambda: function(buffer))


def test_a_failed_capture_warns_once_and_leaves_the_outputs_alone(plain, target, drafter, caplog):
    def failing_capture(function):
        raise torch.OutOfMemoryError("no room")

    llm = tiny.with_graphs(target, failing_capture, speculative_config=tiny.drafting(drafter, 2))
    outputs = [result.outputs for result in llm.generate(PROMPTS, PARAMS)]
    assert outputs == [result.outputs for result in plain.generate(PROMPTS, PARAMS)]
    assert caplog.text.count("capturing a CUDA graph failed (no room)") == 1


def test_the_number_of_graphs_is_bounded(target, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 2)
    llm = tiny.with_graphs(target, tiny.padding_only, speculative_config="off")
    llm.generate(PROMPTS, PARAMS)
    launcher = internals.device_state(llm).launcher
    assert len(launcher._graphs) == 2
    assert launcher.replays > 5

"""Fake CUDA graphs, the shapes that are captured, and how the engine copes with a failed capture."""

import random

import pytest
import torch

from surefoot import LLM, SamplingParams
from surefoot.engine.selfcheck.fake_graph import NotCapturable, fake_capture
from surefoot.kernels.runtime.buckets import ShapeBuckets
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
        fake_capture(lambda: function(buffer))()


def test_a_failed_capture_warns_once_and_leaves_the_outputs_alone(plain, target, drafter, caplog):
    def failing_capture(function):
        raise torch.OutOfMemoryError("no room")

    llm = tiny.with_graphs(target, failing_capture, speculative_config=tiny.drafting(drafter, 2))
    outputs = [result.outputs for result in llm.generate(PROMPTS, PARAMS)]
    assert outputs == [result.outputs for result in plain.generate(PROMPTS, PARAMS)]
    assert caplog.text.count("capturing a CUDA graph failed (no room)") == 1


def test_smaller_graphs_are_captured_when_the_largest_does_not_fit(target):
    captures = []

    def capture(function):
        captures.append(function)
        if len(captures) == 1:
            raise torch.OutOfMemoryError("no room")
        return function

    llm = tiny.with_graphs(target, capture, speculative_config="off")
    llm.generate(PROMPTS, PARAMS)
    launcher = internals.device_state(llm).launcher
    assert launcher.num_graphs == len(captures) - 1
    assert launcher.num_replays > launcher.num_eager_runs == 0


@pytest.mark.parametrize("kind", ["own decoder", "transformers", pytest.param("two ranks", marks=pytest.mark.slow)])
def test_warming_up_without_graphs_leaves_the_outputs_alone(target, drafter, tokenizer, tmp_path, kind):
    if kind == "transformers":  # which is where dynamic RoPE sends a model
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
        target = tiny.save(tmp_path, tiny.random_model(len(tokenizer), rope_parameters=rope), tokenizer)
    options = {"speculative_config": tiny.drafting(drafter, 2), "tensor_parallel_size": 1 + (kind == "two ranks")}
    with LLM(target, enable_prefix_caching=False, **options) as llm:
        expected = [result.outputs for result in llm.generate(PROMPTS, PARAMS)]
        internals.runner(llm).warm_up(ShapeBuckets(64, 64, 2, internals.device_state(llm).context_length))
        assert [result.outputs for result in llm.generate(PROMPTS, PARAMS)] == expected


@pytest.mark.parametrize("seed", range(20))
def test_every_pass_has_a_shape_that_is_captured_at_start(seed):
    rng = random.Random(seed)
    max_seqs, max_rows = rng.choice([1, 5, 64, 300]), rng.choice([7, 100, 512, 2048])
    max_draft_len, context = rng.choice([0, 1, 16]), rng.choice([12, 100, 8192])
    buckets = ShapeBuckets(max_seqs, max_rows, max_draft_len, context)
    examples = list(buckets.examples(context))
    captured = {buckets.shape(query_lens) for query_lens in examples}
    assert sum(examples[0]) == max(map(sum, examples))
    assert len(captured) <= 64
    for _ in range(300):
        longest = min(context, rng.choice([1, 1 + max_draft_len, max_rows]))
        query_lens = [rng.choice([1, rng.randint(1, longest)]) for _ in range(rng.randint(1, max_seqs))]
        shape = buckets.shape(query_lens)
        assert (shape is None) == (sum(query_lens) > min(max_rows, 1024))
        if shape is not None:
            assert shape in captured
            assert shape.num_rows >= sum(query_lens)
            assert len(shape.query_bounds) >= len(query_lens)
            assert min(shape.query_bounds) >= max(query_lens)

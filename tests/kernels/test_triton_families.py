"""The newer families on the Triton kernels, on torch's meta device, where nothing can be read back."""

import random

import pytest

pytest.importorskip("triton")

from surefoot import SamplingParams
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.models.generated.tiny_families import TINY_FAMILIES
from surefoot.kernels.triton.launch import build_key, handled_by
from tests.engine.worker.test_graph_safety import OpChecker, downloads  # noqa: F401
from tests.helpers import internals, tiny

EXPERT_KERNELS = {"route_kernel", "expert_tiles_kernel", "expert_gemm_kernel", "sum_experts_kernel"}
KERNELS_BY_FAMILY = {
    "Qwen3.5-MoE": {"delta_inputs_kernel", "delta_rule_kernel", "delta_outputs_kernel", *EXPERT_KERNELS},
    "Gemma 4, small": {"add_norm_kernel", "gate_kernel", "soft_cap_kernel"},
    "LFM2-MoE": {"short_conv_kernel", *EXPERT_KERNELS},
}


class BuildRecorder(OpChecker):
    def __init__(self):
        super().__init__()
        self.builds = set()

    def launch(self, launch):
        super().launch(launch)
        self.builds.add(build_key(launch))

    def capture(self, function):
        function()  # as a real capture does, which compiles its kernels
        return super().capture(function)


@pytest.mark.slow
@pytest.mark.usefixtures("downloads")
@pytest.mark.parametrize("family", KERNELS_BY_FAMILY)
def test_steps_read_nothing_back_repeat_their_ops_and_need_no_new_build(family, tokenizer, tmp_path):
    model = tiny.save(tmp_path, tiny.random_model(len(tokenizer), **TINY_FAMILIES[family]), tokenizer)
    checker = BuildRecorder()
    options = {"kernels": "triton", "async_scheduling": True, "num_kv_blocks": 99, "max_num_batched_tokens": 32}
    with handled_by(checker.launch):
        llm = tiny.with_graphs(
            model, checker.capture, speculative_config=tiny.drafting(model, 2), max_num_seqs=2, **options
        )
    engine = internals.engine(llm)
    builds = set(checker.builds)
    graphs = checker.graphs
    checker.kernels.clear()

    cached = []
    for length in (37, 41):  # the second prompt starts with the first
        prompt = random.Random(0).choices(range(3, 99), k=length)
        [seq] = engine.add(EncodedPrompt(None, prompt), SamplingParams(max_tokens=4))
        engine.queue_ready_requests()
        with checker, handled_by(checker.launch):
            while engine.is_busy:
                engine.step()
        assert seq.request.error is None
        cached.append(seq.request.num_cached_tokens)
    assert cached == [0, 32]
    assert checker.builds - builds == set()
    assert checker.graphs == graphs
    assert set(checker.kernels) >= KERNELS_BY_FAMILY[family]

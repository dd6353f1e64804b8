"""The step on torch's meta device, whose tensors have no values: reading one, a shape that depends on one, or an op
that mixes in a host tensor is an error there. It stands in for a GPU, where the same would stall or fail."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from surefoot import LLM, SamplingParams
from surefoot.engine import startup
from surefoot.engine.prompts import Encoded
from surefoot.kernels.memory import Download
from tests import tiny

COPIES = {torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default}


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        devices = {x.device.type for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim}
        assert len(devices) <= 1 or op in COPIES, op
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("rule", ["coupled", "rejection", "block"])
@pytest.mark.parametrize("method", ["draft_model", "ngram", "auto", "eagle3"])
@pytest.mark.parametrize("constraint", [None, {"json": tiny.PET}])
def test_a_step_never_looks_at_the_device(target, drafter, heads, tokenizer, monkeypatch, method, rule, constraint):
    downloads, [brace] = [], tokenizer.encode("{")

    def download(self, tensor):
        downloads.append(tensor)
        self._host, self._arrived = torch.full(tensor.shape, brace), None

    monkeypatch.setattr(Download, "__init__", download)
    monkeypatch.setattr(startup, "pick_device", lambda _: torch.device("meta"))
    monkeypatch.setitem(startup._CACHE_SHARE, "meta", 0.5)
    speculative = {"draft_model": tiny.drafting(drafter), "eagle3": heads["eagle3"][0]}.get(method, {"method": method})
    engine = LLM(target, speculative_config=speculative | {"verification": rule, "num_speculative_tokens": 3})._engine
    options = {"top_k": 5, "frequency_penalty": 1, "min_tokens": 4, "bad_words": ["xyz"], "logit_bias": {3: 1}}
    for token, params in enumerate(
        [SamplingParams(temperature=0), SamplingParams(structured_outputs=constraint, **options)]
    ):
        [reply] = engine.add(Encoded(None, [token] * 20), params)
        reply.in_lockstep = False
    while len(engine.scheduler.waiting) < 2:
        assert not engine.admit_arrivals()
    with OneDevice():
        for _ in range(3):
            downloads.clear()
            plan = engine.scheduler.schedule()
            engine.runner.launch(plan)
        assert [work.drafts for work in plan] == [3, 3]
        assert len(downloads) == (1 if constraint is None else 4)  # the results, and each draft for the masks
        engine.add(Encoded(None, [7, 8]), SamplingParams(logprobs=2, prompt_logprobs=2))
        engine.runner.launch(engine.scheduler.schedule())

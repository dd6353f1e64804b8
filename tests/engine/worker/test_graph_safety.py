"""Steps on torch's meta device, whose tensors have no values: reading one, a shape that depends on one, or an op that
mixes in a host tensor is an error there. It stands in for a GPU, where the same would stall or fail."""

import random
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from surefoot import SamplingParams
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.selfcheck.fake_graph import waits_for_device
from surefoot.engine.startup import build
from surefoot.kernels.runtime.transfer import Download
from surefoot.kernels.triton.launch import build_key, handled_by
from surefoot.spec_decode.plan import NO_PLAN, Mode
from tests.helpers import internals, tiny
from tests.helpers.proposers import force_modes

COPIES = {torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default, torch.ops.aten.to.device}
OPTIONS = {"top_k": 5, "frequency_penalty": 1, "logit_bias": {3: 1}}
OUTSIDE_GRAPHS = {"min_tokens": 4, "bad_words": ["xyz"]}


class OpChecker(TorchDispatchMode):
    """Fails on what would wait for the device. As a capture, it runs the stages anew for each replay, and fails unless
    they issue the same ops on the same buffers as the first time."""

    def __init__(self):
        super().__init__()
        self.trace, self.made, self.kernels, self.graphs = None, {}, Counter(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        devices = {x.device.type for x in tensors if x.ndim or self.trace is not None}
        assert len(devices) <= 1 or op in COPIES, op
        assert not ("meta" in devices and waits_for_device(op, args)), op
        assert self.trace is None or "cpu" not in devices, op
        result = op(*args, **kwargs or {})
        self.record(op, (args, kwargs), result)
        return result

    def launch(self, launch):
        assert all(x.is_meta and x.is_contiguous() for x in launch.arguments if isinstance(x, torch.Tensor))
        self.kernels[launch.kernel.__name__] += 1
        self.record(launch.kernel, tuple(launch)[1:], ())

    def record(self, op, inputs, outputs):
        def describe(x):
            if not isinstance(x, torch.Tensor):
                return repr(x)
            storage = x.untyped_storage()._cdata
            return self.made.get(storage, (storage,))[0], x.shape, x.stride(), x.storage_offset(), x.dtype

        if self.trace is not None:
            self.trace.append((op, [describe(x) for x in tree_leaves(inputs)]))
            given = {x.untyped_storage()._cdata for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)}
            for x in (x for x in tree_leaves(outputs) if isinstance(x, torch.Tensor)):
                if (storage := x.untyped_storage()._cdata) not in given:
                    self.made[storage] = f"made by op {len(self.trace)}", x

    def capture(self, function):
        traces, self.graphs = [], self.graphs + 1

        def replay():
            self.trace, self.made = [], {}
            outputs = function()
            traces.append(self.trace)
            self.trace = None
            assert traces[-1] == traces[0] != []
            return outputs

        return replay


@pytest.fixture
def downloads(monkeypatch, tokenizer):
    """Each copy to the host arrives as if the device had drafted and drawn the letter a."""
    shapes, [letter] = [], tokenizer.encode("a")

    def download(self, tensor):
        shapes.append(tensor.shape)
        self._host, self._arrived = torch.full(tensor.shape, letter), None
        if tensor.ndim == 2 and tensor.dtype == torch.int64:
            self._host[:, :3] = 0

    monkeypatch.setattr(Download, "__init__", download)
    monkeypatch.setattr(build, "pick_device", lambda *_: torch.device("meta"))
    return shapes


def start(target, checker, speculative, kernels, requests):
    options = {"speculative_config": speculative, "kernels": kernels, "async_scheduling": True, "num_kv_blocks": 99}
    with handled_by(checker.launch):
        llm = tiny.with_graphs(target, checker.capture, max_num_seqs=6, max_num_batched_tokens=64, **options)
    engine = internals.engine(llm)
    seqs = [engine.add(EncodedPrompt(None, [token] * 5), params)[0] for token, params in enumerate(requests)]
    while len(engine.scheduler.waiting) < len(requests):
        assert not engine.queue_ready_requests()
    return llm, engine, seqs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("constraint", "mode"), [(None, Mode.DEVICE), ({"regex": "a+"}, Mode.DEVICE), ({"regex": "a+"}, Mode.HOST)]
)
@pytest.mark.parametrize(
    ("method", "rule", "kernels"),
    [
        ("draft_model", "block", "triton"),
        ("draft_model", "coupled", "reference"),
        ("eagle3", "coupled", "triton"),
        ("dspark", "block", "triton"),
        ("dflash2", "coupled", "triton"),
        ("assistant", "coupled", "triton"),
        ("ngram", "block", "triton"),
    ],
)
def test_a_step_reads_only_its_results_and_repeats_its_ops(
    target, drafter, heads, headed, downloads, method, rule, kernels, constraint, mode
):
    speculative = {"draft_model": {"model": drafter}, "eagle3": heads["eagle3"][0]}.get(method, {"method": method})
    if method in tiny.HEAD_KINDS:
        target, speculative = headed(method)
    speculative = speculative | {"verification": rule, "num_speculative_tokens": 2, "combine": False}
    checker, requests = OpChecker(), [SamplingParams(structured_outputs=constraint, **OPTIONS)] * 6
    llm, engine, seqs = start(target, checker, speculative, kernels, requests)
    force_modes(llm, lambda: mode)
    launcher = internals.device_state(llm).launcher
    graphs = checker.graphs
    with checker, handled_by(checker.launch):
        for _ in range(5):
            engine.step()
        downloads.clear()
        engine.step()
        engine.abort(seqs[:1])  # five sequences are padded to six
        engine.step()
    # Two draft tokens take a wait each on the host. On the device they take one between them, if masks need them.
    waits = 1 if constraint is None else 2 if mode is Mode.DEVICE else 3
    assert len(downloads) == 2 * waits
    assert checker.graphs == graphs
    assert launcher.num_eager_runs == (method == "draft_model")  # its prefill
    assert bool(checker.kernels) == (kernels == "triton")


def test_lookup_drafters_logprobs_and_a_prefill_keep_to_the_device_too(target, drafter, downloads):
    requests = [SamplingParams(temperature=0), SamplingParams(structured_outputs={"regex": "a+"}, **OUTSIDE_GRAPHS)]
    checker = OpChecker()
    llm, engine, (free, constrained) = start(target, checker, tiny.drafting(drafter, 2), "triton", requests)
    with checker, handled_by(checker.launch):
        for _ in range(9):
            engine.step()
        assert len(free.output.token_ids) == len(constrained.output.token_ids) == 8
        engine.add(EncodedPrompt(None, [7, 8]), SamplingParams(logprobs=2, prompt_logprobs=2))
        engine.queue_ready_requests()
        checker.kernels.clear()
        runner = internals.runner(llm)
        runner.launch_sampler(runner.launch_forward(engine.scheduler.schedule(lambda _: 0), NO_PLAN), lambda _: True)
    assert checker.kernels["log_softmax_kernel"] == 2


def test_fields_keep_to_the_device(target, downloads):
    constraint = {"json": {"type": "string"}, "return_fields": True}
    checker = OpChecker()
    _, engine, _ = start(target, checker, "off", "triton", [SamplingParams(structured_outputs=constraint)])
    checker.kernels.clear()
    with checker, handled_by(checker.launch):
        engine.step()
    assert checker.kernels["log_softmax_kernel"] == 1


def random_request(rng, needs_eager_sampler):
    options = rng.choice([{"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}, {"seed": 1}, OPTIONS])
    if rng.random() < 0.2:
        options = options | {"structured_outputs": {"regex": "a+"}}
    if needs_eager_sampler:
        options = options | rng.choice([{"prompt_logprobs": 1}, OUTSIDE_GRAPHS])
    prompt = [rng.randrange(3, 99) for _ in range(rng.randint(1, 90))]
    return EncodedPrompt(None, prompt), SamplingParams(max_tokens=rng.randint(4, 40), **options)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "eagle3", "draft_model"])
def test_nothing_is_captured_or_compiled_in_3000_steps_of_mixed_traffic(target, drafter, heads, downloads, method):
    speculative = {"draft_model": {"model": drafter}, "eagle3": heads["eagle3"][0]}.get(method, {"method": method})
    speculative = speculative | {"num_speculative_tokens": 3}
    captures, builds_at_start, builds_later = [], set(), set()

    def capture(function):
        captures.append(output := function())
        return lambda: output

    options = {"kernels": "triton", "async_scheduling": True, "num_kv_blocks": 99, "max_num_batched_tokens": 128}
    with handled_by(lambda launch: builds_at_start.add(build_key(launch))):
        llm = tiny.with_graphs(target, capture, speculative_config=speculative, max_num_seqs=24, **options)
    num_captures = len(captures)
    engine, launcher = internals.engine(llm), internals.device_state(llm).launcher
    rng = random.Random(0)
    force_modes(llm, lambda: rng.choice(list(Mode)))
    run, asked_for_graph = launcher.run, Counter()
    launcher.run = lambda *args, eager=False: asked_for_graph.update([not eager]) or run(*args, eager=eager)

    def serve(steps, eager_share):
        for step in steps:
            stats = engine.stats()
            if stats.num_running + stats.num_waiting <= step // 20 % 30:  # the load rises and falls
                engine.add(*random_request(rng, rng.random() < eager_share))
            assert not any(seq.request.error for seq in engine.step())

    with handled_by(lambda launch: builds_later.add(build_key(launch))):
        serve(range(2900), eager_share=0)
        serve(range(2900, 3000), eager_share=0.3)
    assert launcher.num_replays == asked_for_graph[True] > 5 * asked_for_graph[False] > 0
    assert len(captures) == num_captures
    kernels = internals.device_state(llm).kernels
    with handled_by(lambda launch: builds_later.add(build_key(launch))):  # as a reply that is being closed does
        state = internals.device_state(llm).slot_state
        scores = torch.empty(3, state.vocab_size, device="meta")
        kernels.draw(scores, state.seeds[:3], state.lengths[:3], state.greedy[:3])
    assert builds_later - builds_at_start == set()

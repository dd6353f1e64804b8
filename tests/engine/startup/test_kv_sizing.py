"""Sizing the cache, and paying only for the pages in use."""

import math

import psutil
import pytest
import torch

from surefoot import LLM, GenerationError, OptionError, SamplingParams
from surefoot.engine.config import EngineConfig
from surefoot.engine.models.decoder import Decoder
from surefoot.engine.startup import kv_sizing
from surefoot.engine.startup.free_memory import cgroup_headrooms
from surefoot.kernels.cpu import mixers
from surefoot.kernels.reference import layers as reference_layers
from surefoot.kernels.select import pick_device
from tests.helpers import internals

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/memory.current": "100",
    "sys/fs/cgroup/pod/memory.max": "1000",
    "sys/fs/cgroup/pod/memory.current": "700",
    "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 150\nactive_file 50",
}
VERSION_1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 100",
}


@pytest.mark.parametrize(("files", "expected"), [(VERSION_2, [500]), (VERSION_1_IN_A_CONTAINER, [400]), ({}, [])])
def test_cgroup_limits(tmp_path, files, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert list(cgroup_headrooms(tmp_path)) == expected


def test_the_cache_takes_half_of_free_memory_for_target_and_drafter(target, drafter, monkeypatch):
    block_bytes = (12 + 16) * 2 * 2 * 16 * 4  # a key and a value padded to 16, layers, KV heads, tokens, float32
    monkeypatch.setattr(kv_sizing, "free_bytes", lambda _: 400 * block_bytes)
    assert internals.scheduler(LLM(target)).pool.size == 200
    assert internals.scheduler(LLM(target, speculative_config={"model": drafter})).pool.size == 100


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_the_cache_is_as_large_as_was_asked(target, monkeypatch, kernels):
    sizes = []
    for module in (mixers, reference_layers):
        monkeypatch.setattr(
            module, "lazy_zeros", lambda shape, *_: sizes.append(4 * math.prod(shape)) or torch.zeros(shape)
        )
    LLM(target, kv_cache_memory_bytes=2**20, kernels=kernels)
    assert sum(sizes) == pytest.approx(2**20, rel=0.01)


def test_a_small_cache_shortens_the_context_and_says_so(target, caplog):
    [result] = LLM(target, num_kv_blocks=3).generate([5] * 8, SamplingParams(ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 40
    assert "the KV cache holds 48 tokens" in caplog.text


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_unused_cache_is_not_resident(target, kernels):
    before = psutil.Process().memory_info().rss
    llm = LLM(target, kv_cache_memory_bytes=2**30, kernels=kernels)
    llm.generate("hi", SamplingParams(max_tokens=50))
    assert psutil.Process().memory_info().rss - before < 2**27


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_on_a_gpu_the_cache_gets_what_a_profile_run_leaves(target, drafter, heads, monkeypatch, method):
    speculative = {"model": drafter} if method == "draft_model" else heads[method][0]
    llm = LLM(target, speculative_config=speculative, max_model_len=100)
    model = internals.target_model(llm)
    gigabyte = 10**9
    rows = []
    forward = model.forward
    model.forward = lambda tokens, *rest: rows.append(len(tokens)) or forward(tokens, *rest)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 21 * gigabyte)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: (21 + 2 * len(rows[:1])) * gigabyte)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (None, 80 * gigabyte))

    def room(free, **options):
        monkeypatch.setattr(kv_sizing, "free_bytes", lambda _: free * gigabyte)
        config = EngineConfig(speculative_config=speculative, max_num_batched_tokens=512, **options)
        return kv_sizing.gpu_cache_bytes(config, internals.runner(llm), 5 * gigabyte) / gigabyte

    assert room(59, enforce_eager=True) == 72 - 16 - 2
    assert rows == [512]
    assert room(30, enforce_eager=True) == 30 - 2
    assert room(59, gpu_memory_utilization=0.5) == pytest.approx(40 - 16 - 4 - 0.5, abs=0.1)
    with pytest.raises(OptionError, match="nothing for the KV cache; lower max_num_batched_tokens"):
        room(59, gpu_memory_utilization=0.25)


def test_running_out_of_memory_names_the_option_to_lower(target, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    llm, params = LLM(target), SamplingParams(seed=1, max_tokens=9)
    expected = llm.generate("hi", params)[0].outputs
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "logits", exhausted)
        with pytest.raises(GenerationError, match="out of memory in a step; lower max_num_batched_tokens"):
            llm.generate("hi", params)
    assert llm.generate("hi", params)[0].outputs == expected
    monkeypatch.setattr(Decoder, "allocate_cache", exhausted)
    with pytest.raises(OptionError, match="making the KV cache; lower gpu_memory_utilization"):
        LLM(target)


def test_auto_picks_a_gpu_unless_the_kernels_are_a_cpus(monkeypatch):
    for name, value in {"is_available": True, "device_count": 2, "current_device": 1}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    assert [str(pick_device("auto", kernels)) for kernels in ("auto", "triton", "avx2")] == ["cuda:1", "cuda:1", "cpu"]

"""Measures how time and memory grow at ten times the usual size, and how long start-up takes.

Each size runs in a fresh process, on random tokens and without speculation, so that its arithmetic is known: two
operations for each weight and token, and in attention four for each pair of positions and each query dimension.
"""

import argparse
import multiprocessing
import random
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from typing import NamedTuple

import psutil
import transformers

from surefoot import LLM, SamplingParams
from surefoot.bench.common.machine import describe_machine, time_call
from surefoot.bench.common.model_size import model_size

_MEMORY_POLL_SECONDS = 0.05
_TIMED_STARTS = 3


class WorkSize(NamedTuple):
    num_requests: int
    prompt_len: int
    output_len: int


class ResourceUse(NamedTuple):
    seconds: float
    peak_bytes: int  # resident, beyond those of the idle engine


# What grows in each case: the usual size, and ten times that.
_CASES = {
    "prompt": (WorkSize(1, 700, 1), WorkSize(1, 7000, 1)),
    "queue": (WorkSize(26, 32, 16), WorkSize(256, 32, 16)),
    "reply": (WorkSize(1, 32, 200), WorkSize(1, 32, 2000)),
}


def _measure(model: str, size: WorkSize) -> ResourceUse:
    llm = LLM(model, speculative_config="off")
    llm.generate([5], SamplingParams(max_tokens=2))  # a warm-up
    rng = random.Random(0)
    prompts = [rng.choices(range(100, 10_000), k=size.prompt_len) for _ in range(size.num_requests)]
    # The penalty and the stop string look back over the reply, so their cost could grow with it too.
    params = SamplingParams(max_tokens=size.output_len, ignore_eos=True, frequency_penalty=0.5, stop=["never written"])

    process = psutil.Process()
    idle_bytes = process.memory_info().rss
    peak_bytes = idle_bytes
    with ThreadPoolExecutor(1) as pool:
        timing = pool.submit(time_call, lambda: llm.generate(prompts, params, use_tqdm=False))
        while not timing.done():
            wait([timing], _MEMORY_POLL_SECONDS)
            peak_bytes = max(peak_bytes, process.memory_info().rss)
    return ResourceUse(timing.result(), peak_bytes - idle_bytes)


def _count_operations(model: str, size: WorkSize) -> float:
    config = transformers.AutoConfig.from_pretrained(model)
    weights = model_size(model)
    num_tokens = size.prompt_len + size.output_len - 1  # the last token is never fed back
    layers = 2 * (weights.num_weights - weights.num_lm_head_weights) * num_tokens
    lm_head = 2 * weights.num_lm_head_weights * size.output_len
    attention = 4 * config.num_hidden_layers * config.num_attention_heads * config.head_dim * num_tokens**2 / 2
    return float(size.num_requests * (layers + lm_head + attention))


def _kv_cache_bytes(model: str, size: WorkSize) -> int:
    return size.num_requests * (size.prompt_len + size.output_len) * model_size(model).kv_bytes_per_token


def _startup_seconds(model: str) -> float:
    """The median time that `surefoot generate` takes to write one token and exit, from a warm disk cache."""

    def generate() -> None:
        command = [sys.executable, "-m", "surefoot", "generate", model, "Hello", "--max-tokens", "1"]
        subprocess.run(command, check=True, capture_output=True)

    generate()
    return statistics.median(time_call(generate) for _ in range(_TIMED_STARTS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    print(describe_machine())
    print(f"surefoot generate, for one token: {_startup_seconds(model):.1f} s")
    for name, (small_size, large_size) in _CASES.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            small, large = pool.map(_measure, [model, model], [small_size, large_size])
        arithmetic_growth = _count_operations(model, large_size) / _count_operations(model, small_size)
        print(
            f"{name}: {small.seconds:.1f} s to {large.seconds:.1f} s, "
            f"{large.seconds / small.seconds:.1f} times for {arithmetic_growth:.1f} times the arithmetic; "
            f"{small.peak_bytes / 1e6:.0f} to {large.peak_bytes / 1e6:.0f} MB, of which the cache is "
            f"{_kv_cache_bytes(model, small_size) / 1e6:.0f} to {_kv_cache_bytes(model, large_size) / 1e6:.0f}"
        )


if __name__ == "__main__":
    main()

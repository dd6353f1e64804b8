"""Measures how time and memory grow at ten times the usual size, and how long a start takes.

Each case runs in a fresh process, on random tokens and without speculation, so that its arithmetic is known: two
operations for each weight, and attention's four for each pair of positions and each query dimension.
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
from surefoot.bench.common.machine import describe, seconds
from surefoot.bench.decode import footprint

_SAMPLE_SECONDS = 0.05


class Size(NamedTuple):
    requests: int
    prompt: int
    reply: int


_CASES = {
    "prompt": (Size(1, 700, 1), Size(1, 7000, 1)),
    "queue": (Size(26, 32, 16), Size(256, 32, 16)),
    "reply": (Size(1, 32, 200), Size(1, 32, 2000)),
}


def _run(model: str, size: Size) -> tuple[float, int]:
    """Seconds, and the most bytes that were resident beyond those of the idle engine."""
    llm, rng, process = LLM(model, speculative_config="off"), random.Random(0), psutil.Process()
    llm.generate([5], SamplingParams(max_tokens=2))
    prompts = [rng.choices(range(100, 10_000), k=size.prompt) for _ in range(size.requests)]
    params = SamplingParams(max_tokens=size.reply, ignore_eos=True, frequency_penalty=0.5, stop=["never written"])
    idle = peak = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(seconds, lambda: llm.generate(prompts, params, use_tqdm=False))
        while wait([work], _SAMPLE_SECONDS).not_done:
            peak = max(peak, process.memory_info().rss)
    return work.result(), max(peak, process.memory_info().rss) - idle


def _operations(model: str, size: Size) -> float:
    config, tokens = transformers.AutoConfig.from_pretrained(model), size.prompt + size.reply - 1
    weights, head = footprint(model)[0] / config.dtype.itemsize, config.vocab_size * config.hidden_size
    attention = 4 * config.num_hidden_layers * config.num_attention_heads * config.head_dim * tokens**2 / 2
    return float(size.requests * (2 * (weights - head) * tokens + 2 * head * size.reply + attention))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    command = [sys.executable, "-m", "surefoot", "generate", model, "Hello", "--max-tokens", "1"]
    starts = [seconds(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in range(4)]
    print(describe(), f"surefoot generate, for one token: {statistics.median(starts[1:]):.1f} s", sep="\n")
    for name, sizes in _CASES.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            (short, little), (long, much) = pool.map(_run, [model] * 2, sizes)
        needs = [size.requests * (size.prompt + size.reply) * footprint(model)[1] / 1e6 for size in sizes]
        print(
            f"{name}: {short:.1f} s to {long:.1f} s, {long / short:.1f} times for "
            f"{_operations(model, sizes[1]) / _operations(model, sizes[0]):.1f} times the arithmetic; "
            f"{little / 1e6:.0f} to {much / 1e6:.0f} MB, of which the cache is {needs[0]:.0f} to {needs[1]:.0f}"
        )


if __name__ == "__main__":
    main()

"""Measures how time and memory grow at ten times the usual size, and the time and memory of start-up.

Each size runs in a fresh process, on random tokens and without speculation, so that its arithmetic is known: two
operations for each weight and token, and in attention four for each pair of positions and each query dimension.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import psutil

from surefoot import LLM, SamplingParams
from surefoot.bench.common.machine import describe_machine, peak_memory, peak_memory_of, time_call
from surefoot.bench.common.model_size import memory_limit, model_size
from surefoot.errors import GenerationError, SurefootError

_MEMORY_POLL_SECONDS = 0.05
_TIMED_STARTS = 3
_START_PROMPT = "My cat Miso is 4. Describe her."
_START_TOKENS = 48  # about as many as that prompt has, inside a chat template


class WorkSize(NamedTuple):
    num_requests: int
    prompt_len: int
    output_len: int


class ResourceUse(NamedTuple):
    seconds: float
    peak_bytes: int  # resident, beyond those of the idle engine
    process_peak_bytes: int  # resident in all, loading included


class Start(NamedTuple):
    """One run of `surefoot generate`, timed from the start of its process."""

    first_token_seconds: float
    exit_seconds: float
    peak_bytes: int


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
    return ResourceUse(timing.result(), peak_bytes - idle_bytes, peak_memory())


def _count_operations(model: str, size: WorkSize) -> float:
    weights = model_size(model)
    num_tokens = size.prompt_len + size.output_len - 1  # the last token is never fed back
    layers = 2 * (weights.num_weights - weights.num_lm_head_weights) * num_tokens
    lm_head = 2 * weights.num_lm_head_weights * size.output_len
    attention = 4 * weights.query_dims * num_tokens**2 / 2
    return float(size.num_requests * (layers + lm_head + attention))


def _kv_cache_bytes(model: str, size: WorkSize) -> int:
    return size.num_requests * (size.prompt_len + size.output_len) * model_size(model).kv_bytes_per_token


def _describe_peak(model: str, peak_bytes: int, kv_bytes: int) -> str:
    weight_bytes = model_size(model).weight_bytes
    limit = memory_limit(weight_bytes, kv_bytes)
    return (
        f"peak memory {peak_bytes / 1e9:.2f} GB, against a limit of {limit / 1e9:.2f} GB "
        f"for {weight_bytes / 1e9:.2f} GB of weights and {kv_bytes / 1e9:.2f} GB of cache"
    )


def time_start(command: list[str]) -> Start:
    """Runs a command that writes one token. Its exit status is not checked, as one token leaves a schema unfinished."""
    start = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        assert process.stdout is not None
        first_byte = process.stdout.read(1)
        first_token_seconds = time.perf_counter() - start
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if not first_byte:
            log.seek(0)
            raise GenerationError(f"the command wrote no token, status {process.returncode}: {log.read().strip()}")
    return Start(first_token_seconds, time.perf_counter() - start, peak_memory_of(usage))


def _report_start(model: str, schema: Path | None) -> None:
    command = [sys.executable, "-m", "surefoot", "generate", model, _START_PROMPT, "--max-tokens", "1"]
    if schema:
        command += ["--schema", str(schema)]
    time_start(command)  # warms the disk cache
    starts = [time_start(command) for _ in range(_TIMED_STARTS)]
    print(
        f"start: surefoot generate writes its first token after "
        f"{statistics.median(start.first_token_seconds for start in starts):.1f} s, "
        f"and exits after {statistics.median(start.exit_seconds for start in starts):.1f} s"
    )
    kv_bytes = _START_TOKENS * model_size(model).kv_bytes_per_token
    print(" ", _describe_peak(model, max(start.peak_bytes for start in starts), kv_bytes), flush=True)


def _report_growth(model: str, case: str) -> None:
    small_size, large_size = _CASES[case]
    arithmetic_growth = _count_operations(model, large_size) / _count_operations(model, small_size)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        small, large = pool.map(_measure, [model, model], [small_size, large_size])
    time_growth = large.seconds / small.seconds
    kv_bytes = _kv_cache_bytes(model, large_size)
    print(
        f"{case}: {small.seconds:.1f} s to {large.seconds:.1f} s, {time_growth:.1f} times for {arithmetic_growth:.1f} "
        f"times the arithmetic, a ratio of {time_growth / arithmetic_growth:.2f}; "
        f"{small.peak_bytes / 1e6:.0f} to {large.peak_bytes / 1e6:.0f} MB, of which the cache is "
        f"{_kv_cache_bytes(model, small_size) / 1e6:.0f} to {kv_bytes / 1e6:.0f}"
    )
    print(" ", _describe_peak(model, large.process_peak_bytes, kv_bytes), flush=True)


def main() -> None:
    all_cases = ["start", *_CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name, a folder or a GGUF file")
    parser.add_argument("--cases", nargs="+", choices=all_cases, default=all_cases, help="what to measure")
    parser.add_argument("--schema", type=Path, metavar="FILE", help="a JSON Schema for the request of `start`")
    args = parser.parse_args()
    if args.schema and "start" not in args.cases:
        parser.error("--schema applies only to the case `start`; add that to --cases")
    print(describe_machine(), flush=True)
    try:
        if "start" in args.cases:  # first, while this process is small: on Linux, a child inherits its peak memory
            _report_start(args.model, args.schema)
        for case in _CASES:
            if case in args.cases:
                _report_growth(args.model, case)
    except SurefootError as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()

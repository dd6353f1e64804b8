"""Measures decoding: the gain from a draft model alone, peak memory, and a step's time against memory bandwidth.

The workload is any that `surefoot bench` reads, and either model may be a GGUF file. Decoding is greedy, one request
at a time. The two sides of each comparison take turns, so that a noisy machine disturbs both alike.
"""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from surefoot import LLM, RequestOutput, SamplingParams
from surefoot.bench.common.machine import HardwareProbe, describe_machine, peak_memory
from surefoot.bench.common.model_size import memory_limit, model_size
from surefoot.bench.common.request_params import schema_constraint
from surefoot.bench.common.stats import decode_seconds, decode_tokens
from surefoot.errors import SurefootError
from surefoot.workloads import Row, read_workload

# Steps are timed on a reply that repeats one token, so that the n-gram drafter's every draft is accepted.
REPEATED_TOKEN = 100
VERIFIED_TOKENS = 4  # in a step with a draft
_TIMED_STEPS = 8  # in each reply


def _decode_speed(results: Sequence[RequestOutput]) -> float:
    """Tokens a second, from each reply's first token to its last."""
    return sum(map(decode_tokens, results)) / sum(map(decode_seconds, results))


def _generate(llm: LLM, row: Row, max_tokens: int, speculation: bool) -> RequestOutput:
    params = SamplingParams(
        temperature=0, max_tokens=max_tokens, structured_outputs=schema_constraint(row), speculation=speculation
    )
    [result] = llm.chat(row.messages, params)
    return result


def measure_draft_model(args: argparse.Namespace, rows: list[Row]) -> None:
    """Prints the speed with and without the draft model, and the peak memory. The lookup drafters are off."""
    config = {"method": "draft_model", "model": args.drafter, "num_speculative_tokens": args.drafts, "combine": False}
    plain: list[RequestOutput] = []
    speculative: list[RequestOutput] = []
    with LLM(args.model, speculative_config=config, enable_prefix_caching=False) as llm:
        for row in tqdm(rows, disable=None):
            plain.append(_generate(llm, row, args.max_tokens, speculation=False))
            speculative.append(_generate(llm, row, args.max_tokens, speculation=True))
    peak_bytes = peak_memory()

    plain_speed = _decode_speed(plain)
    speculative_speed = _decode_speed(speculative)
    accepted = sum(result.speculation.accepted for result in speculative)
    target_passes = sum(result.speculation.target_passes for result in speculative)
    identical = sum(first.outputs == second.outputs for first, second in zip(plain, speculative, strict=True))
    print(
        f"drafter: {speculative_speed:.1f} tok/s against {plain_speed:.1f} without, "
        f"{speculative_speed / plain_speed:.2f} times; {1 + accepted / target_passes:.2f} tokens a pass"
    )
    print(f"         {identical} of {len(rows)} replies identical")

    sizes = [model_size(args.model), model_size(args.drafter)]
    max_seq_len = max(len(result.prompt_token_ids) + len(result.outputs[0].token_ids) for result in speculative)
    weight_bytes = sum(size.weight_bytes for size in sizes)
    kv_bytes = max_seq_len * sum(size.kv_bytes_per_token for size in sizes)
    print(
        f"memory:  peak {peak_bytes / 1e9:.2f} GB, "
        f"for {weight_bytes / 1e9:.2f} GB of weights and {kv_bytes / 1e9:.2f} GB of cache; "
        f"the limit is {memory_limit(weight_bytes, kv_bytes) / 1e9:.2f} GB"
    )


def step_seconds(llm: LLM, prompt_ids: list[int], tokens_per_step: int) -> float:
    params = SamplingParams(
        temperature=0,
        max_tokens=1 + _TIMED_STEPS * tokens_per_step,
        allowed_token_ids=[REPEATED_TOKEN],
        speculation=tokens_per_step > 1,
    )
    [result] = llm.generate(prompt_ids, params)
    assert result.speculation.target_passes == _TIMED_STEPS
    return decode_seconds(result) / _TIMED_STEPS


def _format_quartiles(values: Sequence[float], scale: float = 1) -> str:
    lower, median, upper = (f"{value * scale:.3g}" for value in statistics.quantiles(values))
    return f"{median} ({lower} to {upper})"


def measure_steps(args: argparse.Namespace, messages: list[dict[str, Any]]) -> None:
    """Prints the time of whole engine steps, with and without a draft to verify."""
    probe = HardwareProbe()
    bandwidths: list[float] = []
    plain_steps: list[float] = []
    verify_steps: list[float] = []
    config = {"method": "ngram", "num_speculative_tokens": VERIFIED_TOKENS - 1}
    with LLM(args.model, speculative_config=config) as llm:
        text = str(llm.get_tokenizer().apply_chat_template(messages, tokenize=False))
        prompt_ids = llm.get_tokenizer().encode(text) + [REPEATED_TOKEN] * VERIFIED_TOKENS
        for _ in tqdm(range(args.repeats), disable=None):
            bandwidths.append(probe.bytes_per_second())
            plain_steps.append(step_seconds(llm, prompt_ids, tokens_per_step=1))
            verify_steps.append(step_seconds(llm, prompt_ids, tokens_per_step=VERIFIED_TOKENS))

    # Each ratio is taken within one repeat, as the machine's speed may drift from one repeat to the next.
    weight_bytes = model_size(args.model).bytes_read_per_token
    shares_of_bound = [weight_bytes / bandwidth / step for bandwidth, step in zip(bandwidths, plain_steps, strict=True)]
    verify_costs = [verify / plain for verify, plain in zip(verify_steps, plain_steps, strict=True)]
    print(f"memory reads at {_format_quartiles(bandwidths, 1e-9)} GB/s; figures are medians, with quartiles")
    print(
        f"plain:   {_format_quartiles(plain_steps, 1e3)} ms a token, "
        f"{_format_quartiles(shares_of_bound, 100)}% of the speed that the bandwidth allows"
    )
    print(
        f"verify:  {_format_quartiles(verify_steps, 1e3)} ms for {VERIFIED_TOKENS} tokens, "
        f"{_format_quartiles(verify_costs)} times a 1-token step"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafts", type=int, default=5, help="draft length")
    parser.add_argument("--count", type=int, help="use only this many rows")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=40, help="times to repeat the step timings")
    args = parser.parse_args()
    try:
        rows = read_workload(args.workload)[: args.count]
        print(describe_machine())
        measure_draft_model(args, rows)  # first, so that the probe's buffer is not part of the peak memory
        measure_steps(args, rows[0].messages)
    except SurefootError as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()

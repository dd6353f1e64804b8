"""Measures decoding against the hardware's floor, with and without a lone drafter, and the memory that it takes.

The workload is any that `surefoot bench` reads. Decoding is greedy, one request at a time. The two sides of each
comparison take turns, so that a noisy machine disturbs both alike.
"""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import tqdm

from surefoot import LLM, RequestOutput, SamplingParams
from surefoot.bench.common.machine import Meter, describe, peak_memory
from surefoot.workloads import Row, read_workload


def decode_seconds(result: RequestOutput) -> float:
    return (result.metrics.last_token_time or 0) - (result.metrics.first_token_time or 0)


def decode_speed(results: Sequence[RequestOutput]) -> float:
    """Tokens after each reply's first, for each second between its first and its last."""
    return sum(len(result.outputs[0].token_ids) - 1 for result in results) / sum(map(decode_seconds, results))


def spread(values: Sequence[float], scale: float) -> str:
    low, middle, high = (f"{value * scale:.3g}" for value in statistics.quantiles(values))
    return f"{middle} ({low} to {high})"


def footprint(model: str) -> tuple[int, int]:
    """Bytes of weights, and of KV cache for each token, as transformers counts them."""
    config = transformers.AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    keys = sum(weight.shape[0] for name, weight in network.named_parameters() if name.endswith("k_proj.weight"))
    return network.num_parameters() * config.dtype.itemsize, 2 * keys * config.dtype.itemsize


def race_drafter(args: argparse.Namespace, rows: list[Row]) -> None:
    speculative = {"method": "draft_model", "model": args.drafter, "num_speculative_tokens": args.drafts}
    speculative["combine"] = False
    plain: list[RequestOutput] = []
    drafted: list[RequestOutput] = []
    with LLM(args.model, speculative_config=speculative, enable_prefix_caching=False) as llm:
        for row in tqdm(rows, disable=None):
            constraint = None if row.schema is None else {"json": row.schema}
            for results, speculation in ((plain, False), (drafted, True)):
                params = SamplingParams(
                    temperature=0, max_tokens=args.max_tokens, structured_outputs=constraint, speculation=speculation
                )
                results += llm.chat(row.messages, params)
    peak = peak_memory()

    same = sum(a.outputs == b.outputs for a, b in zip(plain, drafted, strict=True))
    length = 1 + sum(r.speculation.accepted for r in drafted) / sum(r.speculation.target_passes for r in drafted)
    slow, fast = decode_speed(plain), decode_speed(drafted)
    print(f"drafter: {fast:.1f} tok/s against {slow:.1f} without, {fast / slow:.2f} times; {length:.2f} tokens a pass")
    print(f"         {same} of {len(rows)} replies identical")
    weights, per_token = map(sum, zip(footprint(args.model), footprint(args.drafter), strict=True))
    cache = per_token * max(len(r.prompt_token_ids) + len(r.outputs[0].token_ids) for r in drafted)
    print(f"memory:  peak {peak / 1e9:.2f} GB, for {weights / 1e9:.2f} GB of weights and {cache / 1e9:.2f} GB of cache")


def time_steps(args: argparse.Namespace, prompt: list[dict[str, Any]]) -> None:
    """Whole engine steps of one token and of four. The reply repeats one token, so every copied draft holds."""
    meter, token, passes = Meter(), 100, 8
    bandwidths: list[float] = []
    singles: list[float] = []
    fours: list[float] = []
    with LLM(args.model, speculative_config={"method": "ngram", "num_speculative_tokens": 3}) as llm:
        text = str(llm.get_tokenizer().apply_chat_template(prompt, tokenize=False))
        prompt_ids = [*llm.get_tokenizer().encode(text), *[token] * 4]
        for _ in tqdm(range(args.repeats), disable=None):
            bandwidths.append(meter.bytes_per_second())
            for times, width in ((singles, 1), (fours, 4)):
                params = SamplingParams(
                    temperature=0, max_tokens=1 + passes * width, allowed_token_ids=[token], speculation=width > 1
                )
                [result] = llm.generate(prompt_ids, params)
                assert result.speculation.target_passes == passes
                times.append(decode_seconds(result) / passes)

    # Each ratio is taken within one turn, as the machine's speed may drift from one turn to the next.
    weights = footprint(args.model)[0]
    shares = [weights / bandwidth / single for bandwidth, single in zip(bandwidths, singles, strict=True)]
    costs = [four / single for four, single in zip(fours, singles, strict=True)]
    print(f"memory reads at {spread(bandwidths, 1e-9)} GB/s; figures are medians, with quartiles")
    print(f"plain:   {spread(singles, 1e3)} ms a token, {spread(shares, 100)}% of the speed of the bandwidth floor")
    print(f"verify:  {spread(fours, 1e3)} ms for 4 tokens, {spread(costs, 1)} times a 1-token step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafts", type=int, default=5, help="draft length")
    parser.add_argument("--count", type=int, help="use only the first rows")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=40, help="of the step timings")
    args = parser.parse_args()
    rows = read_workload(args.workload)[: args.count]
    print(describe())
    race_drafter(args, rows)  # first, so that the peak of memory is its own
    time_steps(args, rows[0].messages)


if __name__ == "__main__":
    main()

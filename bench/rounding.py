"""Measures how far int8 weights, and the avx512bf16 kernels, move a model's distributions from those in 16 bits.

The model answers each row greedily in 16 bits. Each variant is then forced through the same replies, and its
distribution at every token, before any grammar, is compared with the 16-bit one.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot import LLM, RequestOutput, SamplingParams
from surefoot.kernels.cpu.bindings import AVX512_BF16, named_builds
from surefoot.workloads import read_workload

_MAX_TOKENS = 64


class _TeacherForcing:
    """A logits processor that forces a given reply, and records the logprobs that the model had at each token."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.logprobs: list[Tensor] = []

    def __call__(self, logits: Tensor, _: object) -> Tensor:
        token = self.tokens[len(self.logprobs)]
        self.logprobs.append(logits[0].log_softmax(0))
        return torch.full_like(logits, -torch.inf).index_fill_(1, torch.tensor([token]), 0)


def _forced_logprobs(model: str, results: list[RequestOutput], engine_options: dict[str, Any]) -> Tensor:
    """Returns the logprobs at every token of the replies in `results`: [tokens, vocab]."""
    processors = [_TeacherForcing(result.outputs[0].token_ids) for result in results]
    params = [
        SamplingParams(max_tokens=len(processor.tokens), logits_processors=[processor]) for processor in processors
    ]
    with LLM(model, speculative_config="off", **engine_options) as llm:
        llm.generate([result.prompt_token_ids for result in results], params)
    return torch.stack([logprobs for processor in processors for logprobs in processor.logprobs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=8, help="rows of each workload")
    args = parser.parse_args()
    rows = [row for path in args.workloads for row in read_workload(path)[: args.count]]
    with LLM(args.model) as llm:
        results = llm.chat([row.messages for row in rows], SamplingParams(temperature=0, max_tokens=_MAX_TOKENS))
    baseline = _forced_logprobs(args.model, results, {})

    variants = [{"quantization": "int8"}]
    if AVX512_BF16 in named_builds():
        variants.append({"kernels": AVX512_BF16})
    for options in variants:
        logprobs = _forced_logprobs(args.model, results, options)
        divergence = (baseline.exp() * (baseline - logprobs)).sum(1)
        same_top_token = baseline.argmax(1) == logprobs.argmax(1)
        print(
            f"{options}: KL divergence in nats over {len(baseline)} tokens: mean {divergence.mean():.2g}, "
            f"99th percentile {divergence.quantile(0.99):.2g}; "
            f"the same likeliest token at {same_top_token.float().mean():.1%}"
        )


if __name__ == "__main__":
    main()

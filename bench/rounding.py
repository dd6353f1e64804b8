"""Measures how far int8 weights, and the avx512bf16 kernels, move a model from what it is in 16 bits.

The model answers each row greedily in 16 bits. Each variant then reads those replies, and its distributions are
compared at every token, before any grammar.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot import LLM, RequestOutput, SamplingParams
from surefoot.kernels.cpu.bindings import AVX512_BF16, named_builds
from surefoot.workloads import read_workload


class _Reader:
    """A logits processor that has the model write a given reply, and keeps what it would have drawn from."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.logprobs = tokens, list[Tensor]()

    def __call__(self, logits: Tensor, _: object) -> Tensor:
        token = self.tokens[len(self.logprobs)]
        self.logprobs.append(logits[0].log_softmax(0))
        return torch.full_like(logits, -torch.inf).index_fill_(1, torch.tensor([token]), 0)


def _logprobs(model: str, results: list[RequestOutput], options: dict[str, Any]) -> Tensor:
    """[tokens, vocab]"""
    readers = [_Reader(result.outputs[0].token_ids) for result in results]
    params = [SamplingParams(max_tokens=len(reader.tokens), logits_processors=[reader]) for reader in readers]
    with LLM(model, speculative_config="off", **options) as llm:
        llm.generate([result.prompt_token_ids for result in results], params)
    return torch.stack([row for reader in readers for row in reader.logprobs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=8, help="rows of each workload")
    args = parser.parse_args()
    rows = [row for path in args.workloads for row in read_workload(path)[: args.count]]
    with LLM(args.model) as llm:
        results = llm.chat([row.messages for row in rows], SamplingParams(temperature=0, max_tokens=64))
    exact = _logprobs(args.model, results, {})
    for options in [{"quantization": "int8"}] + [{"kernels": AVX512_BF16}] * (AVX512_BF16 in named_builds()):
        near = _logprobs(args.model, results, options)
        divergence, agrees = (exact.exp() * (exact - near)).sum(1), exact.argmax(1) == near.argmax(1)
        print(
            f"{options}: KL divergence in nats over {len(exact)} tokens: mean {divergence.mean():.2g}, 99th percentile "
            f"{divergence.quantile(0.99):.2g}; the same likeliest token at {agrees.float().mean():.1%}"
        )


if __name__ == "__main__":
    main()

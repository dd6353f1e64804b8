"""Measures how far rounding moves a model's distributions, as the KL divergence at each token before any grammar.

The model answers each row greedily, and each variant is then forced through the same replies.

For a checkpoint, the variants are int8 weights and the avx512bf16 kernels, and the baseline is Surefoot in 16 bits.
For a GGUF file, they are Surefoot and llama.cpp, and the baseline is transformers on the dequantized float32 weights.
"""

import argparse
import shutil
from pathlib import Path

import torch
from torch import Tensor

from surefoot import LLM, SamplingParams
from surefoot.bench.common.model_size import is_gguf
from surefoot.bench.peer_logprobs import Reply, check_transformers_reads_all, dequantized_logprobs, llama_cpp_logprobs
from surefoot.errors import SurefootError
from surefoot.kernels.cpu.bindings import AVX512_BF16, named_builds
from surefoot.workloads import Row, read_workload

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


def _greedy_replies(llm: LLM, rows: list[Row]) -> list[Reply]:
    results = llm.chat([row.messages for row in rows], SamplingParams(temperature=0, max_tokens=_MAX_TOKENS))
    for result in results:
        if result.error:
            raise result.error
    return [Reply(result.prompt_token_ids, result.outputs[0].token_ids) for result in results]


def _forced_logprobs(llm: LLM, replies: list[Reply]) -> Tensor:
    """Returns the logprobs at every token of the replies: [tokens, vocab]. The engine must not speculate."""
    processors = [_TeacherForcing(reply.token_ids) for reply in replies]
    params = [
        SamplingParams(max_tokens=len(processor.tokens), logits_processors=[processor]) for processor in processors
    ]
    llm.generate([reply.prompt_ids for reply in replies], params)
    return torch.stack([logprobs for processor in processors for logprobs in processor.logprobs])


def kl_divergence(baseline: Tensor, logprobs: Tensor) -> Tensor:
    """[tokens]: the divergence from the baseline, in nats. Both are [tokens, outcomes], and are normalized first."""
    baseline = baseline.double().log_softmax(1)
    return (baseline.exp() * (baseline - logprobs.double().log_softmax(1))).sum(1)


def _report(name: object, baseline: Tensor, logprobs: Tensor) -> None:
    divergence = kl_divergence(baseline, logprobs)
    same_top_token = baseline.argmax(1) == logprobs.argmax(1)
    print(
        f"{name}: KL divergence in nats over {len(baseline)} tokens: mean {divergence.mean():.2g}, "
        f"99th percentile {divergence.quantile(0.99):.2g}; "
        f"the same likeliest token at {same_top_token.float().mean():.1%}",
        flush=True,
    )


def _measure_checkpoint(model: str, rows: list[Row]) -> None:
    with LLM(model) as llm:
        replies = _greedy_replies(llm, rows)
    with LLM(model, speculative_config="off") as llm:
        baseline = _forced_logprobs(llm, replies)
    variants = [{"quantization": "int8"}]
    if AVX512_BF16 in named_builds():
        variants.append({"kernels": AVX512_BF16})
    for options in variants:
        with LLM(model, speculative_config="off", **options) as llm:
            _report(options, baseline, _forced_logprobs(llm, replies))


def _measure_gguf(path: Path, rows: list[Row], llama_server: Path | None) -> None:
    check_transformers_reads_all(path)  # before minutes are spent on the replies
    with LLM(path, speculative_config="off") as llm:
        replies = _greedy_replies(llm, rows)
        logprobs = _forced_logprobs(llm, replies)
    baseline = dequantized_logprobs(path, replies)
    _report("Surefoot", baseline, logprobs)
    if llama_server is None:
        return
    top = llama_cpp_logprobs(llama_server, path, replies)
    baseline = baseline.gather(1, top.token_ids)
    print(
        f"llama.cpp gives its {top.token_ids.shape[1]} likeliest tokens, which have on average "
        f"{baseline.exp().sum(1).mean():.2%} of the baseline's probability. On those alone:"
    )
    _report("  Surefoot", baseline, logprobs.gather(1, top.token_ids))
    _report("  llama.cpp", baseline, top.logprobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name, a folder or a GGUF file")
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=8, help="rows of each workload")
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server, to measure it too on a GGUF file")
    args = parser.parse_args()
    if args.count < 1:
        parser.error("--count must be at least 1")
    if args.llama_server and not is_gguf(args.model):
        parser.error("--llama-server needs the model to be a GGUF file; give its path")
    if args.llama_server and not shutil.which(args.llama_server):
        parser.error(f"{str(args.llama_server)!r} is not a program; give the path of llama.cpp's llama-server")
    try:
        rows = [row for path in args.workloads for row in read_workload(path)[: args.count]]
        if is_gguf(args.model):
            _measure_gguf(Path(args.model).expanduser(), rows, args.llama_server)
        else:
            _measure_checkpoint(args.model, rows)
    except (SurefootError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()

"""Times penalties, a grammar mask, top-k, top-p and the draw against transformers' processors with torch.multinomial.

It runs the logits path by itself, with no model, so unlike the other benchmarks it reaches below the public interface.
transformers has no frequency or presence penalty, so only our side pays for those.
"""

import argparse
import functools
import math
import statistics
from collections.abc import Callable

import torch
import transformers

from surefoot import SamplingParams
from surefoot.bench.common.machine import describe, seconds
from surefoot.kernels.select import select_kernels
from surefoot.kernels.types import Masks
from surefoot.sampling import noise
from surefoot.sampling.pipeline import LogitRows, LogitsPipeline, PipelineFlags
from surefoot.sampling.state import SamplingMetadata, SlotState

Sampler = Callable[[torch.Tensor], object]
CPU = torch.device("cpu")


def ours(params: SamplingParams, history: torch.Tensor, allowed: torch.Tensor) -> Sampler:
    (batch, length), vocab = history.shape, allowed.shape[1]
    kernels, state = select_kernels(CPU), SlotState(batch, length + 1, vocab, CPU)
    samplings = [SamplingMetadata(params, seed=slot, prompt_length=length // 2, coupled=True) for slot in range(batch)]
    for slot, sampling in enumerate(samplings):
        state.admit(slot, history[slot].tolist(), sampling)
    slots, pipeline = torch.arange(batch), LogitsPipeline(kernels, state)
    masks = Masks((allowed.view(batch, -1, 32) << torch.arange(32)).sum(2).int(), slots)

    def sample(logits: torch.Tensor) -> object:
        scores = pipeline(
            logits, LogitRows(slots, torch.zeros_like(slots), masks), PipelineFlags.of(samplings, depth=0)
        )
        return kernels.draw(scores, state.seeds[slots], noise.by_position(state.lengths[slots]), state.greedy[slots])

    return sample


def theirs(params: SamplingParams, history: torch.Tensor, allowed: torch.Tensor) -> Sampler:
    forbidden = ~allowed
    processors: list[Callable[..., torch.Tensor]] = [
        transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
        transformers.TemperatureLogitsWarper(params.temperature),
        *([transformers.TopKLogitsWarper(params.top_k)] if params.top_k else []),
        transformers.TopPLogitsWarper(params.top_p),
    ]

    def sample(logits: torch.Tensor) -> object:
        scores = logits.masked_fill_(forbidden, -math.inf)
        for processor in processors:
            scores = processor(history, scores)
        return torch.multinomial(scores.softmax(1), 1)

    return sample


def race(params: SamplingParams, vocab: int, batch: int, history_length: int, repeats: int) -> list[float]:
    """Median milliseconds, ours and theirs, taking turns on the same logits."""
    history = torch.randint(0, vocab, (batch, history_length))
    allowed = torch.rand(batch, vocab) < 0.9  # as inside a JSON string, where a mask spares the least work
    samplers = [side(params, history, allowed) for side in (ours, theirs)]
    times: list[list[float]] = [[], []]
    for _ in range(repeats):
        logits = torch.randn(batch, vocab) * 3
        for own, sampler in zip(times, samplers, strict=True):
            own.append(seconds(functools.partial(sampler, logits.clone())))
    return [statistics.median(own) * 1e3 for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--top-k", type=int, default=50, help="0 leaves top-p the whole vocabulary")
    parser.add_argument("--history", type=int, default=512, help="tokens of prompt and reply so far")
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.2}
    params = SamplingParams.model_validate({"temperature": 0.8, "top_k": args.top_k, "top_p": 0.9, **penalties})
    print(describe())
    print("| Vocabulary | Batch | Surefoot, ms | transformers, ms | Ratio |\n|---|---|---|---|---|")
    torch.manual_seed(0)
    for vocab in (49_152, 151_936):
        for batch in (1, 16, 64):
            fast, slow = race(params, vocab, batch, args.history, args.repeats)
            print(f"| {vocab:,} | {batch} | {fast:.2f} | {slow:.1f} | {slow / fast:.0f} |")


if __name__ == "__main__":
    main()

"""Times penalties, a grammar mask, top-k, top-p and the draw against transformers' processors with torch.multinomial.

It runs the logits pipeline by itself, with no model, so it reaches below the public interface. transformers has no
frequency or presence penalty, so only Surefoot pays for those.
"""

import argparse
import functools
import math
import statistics
from collections.abc import Callable

import torch
import transformers
from torch import Tensor

from surefoot import SamplingParams
from surefoot.bench.common.machine import describe_machine, time_call
from surefoot.bench.common.tables import print_markdown_header, print_markdown_row
from surefoot.kernels.select import select_kernels
from surefoot.kernels.types import Masks
from surefoot.sampling import noise
from surefoot.sampling.metadata import SamplingMetadata
from surefoot.sampling.pipeline import LogitRows, LogitsPipeline, PipelineFlags
from surefoot.sampling.slot_state import SlotState

SampleFunction = Callable[[Tensor], Tensor]  # from logits [batch, vocab], which it may overwrite, to tokens

_CPU = torch.device("cpu")
_VOCAB_SIZES = (49_152, 151_936)
_BATCH_SIZES = (1, 16, 64)
_ALLOWED_SHARE = 0.9  # of the vocabulary: as inside a JSON string, where a mask saves the least work
_BITS_PER_WORD = 32


def _surefoot_sampler(params: SamplingParams, history: Tensor, allowed: Tensor) -> SampleFunction:
    """`history` is the tokens so far, [batch, length], and `allowed` is the grammar's mask, [batch, vocab]."""
    batch_size, length = history.shape
    vocab_size = allowed.shape[1]
    kernels = select_kernels(_CPU)
    state = SlotState(batch_size, length + 1, vocab_size, _CPU)
    pipeline = LogitsPipeline(kernels, state)
    metadata = [SamplingMetadata(params, seed=slot, prompt_length=length // 2) for slot in range(batch_size)]
    for slot in range(batch_size):
        state.admit(slot, history[slot].tolist(), metadata[slot])
    slots = torch.arange(batch_size)
    bitmask = (allowed.view(batch_size, -1, _BITS_PER_WORD) << torch.arange(_BITS_PER_WORD)).sum(2).int()
    masks = Masks(bitmask, slots)

    def sample(logits: Tensor) -> Tensor:
        rows = LogitRows(slots, torch.zeros_like(slots), masks)
        scores = pipeline(logits, rows, PipelineFlags.of(metadata, max_offset=0))
        counters = noise.by_position(state.lengths[slots])
        tokens, _ = kernels.draw(scores, state.seeds[slots], counters, state.greedy[slots])
        return tokens

    return sample


def _transformers_sampler(params: SamplingParams, history: Tensor, allowed: Tensor) -> SampleFunction:
    forbidden = ~allowed
    processors: list[Callable[..., Tensor]] = [
        transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
        transformers.TemperatureLogitsWarper(params.temperature),
    ]
    if params.top_k:
        processors.append(transformers.TopKLogitsWarper(params.top_k))
    processors.append(transformers.TopPLogitsWarper(params.top_p))

    def sample(logits: Tensor) -> Tensor:
        scores = logits.masked_fill_(forbidden, -math.inf)
        for processor in processors:
            scores = processor(history, scores)
        return torch.multinomial(scores.softmax(1), 1)

    return sample


def _time_samplers(
    params: SamplingParams, vocab_size: int, batch_size: int, history_len: int, repeats: int
) -> tuple[float, float]:
    """Returns the median milliseconds of Surefoot and of transformers, which take turns on the same logits."""
    history = torch.randint(0, vocab_size, (batch_size, history_len))
    allowed = torch.rand(batch_size, vocab_size) < _ALLOWED_SHARE
    surefoot_sample = _surefoot_sampler(params, history, allowed)
    transformers_sample = _transformers_sampler(params, history, allowed)
    surefoot_seconds = []
    transformers_seconds = []
    for _ in range(repeats):
        logits = torch.randn(batch_size, vocab_size) * 3
        surefoot_seconds.append(time_call(functools.partial(surefoot_sample, logits.clone())))
        transformers_seconds.append(time_call(functools.partial(transformers_sample, logits.clone())))
    return statistics.median(surefoot_seconds) * 1e3, statistics.median(transformers_seconds) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--top-k", type=int, default=50, help="with 0, top-p works on the whole vocabulary")
    parser.add_argument("--history", type=int, default=512, help="tokens of prompt and reply so far")
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    params = SamplingParams(
        temperature=0.8,
        top_k=args.top_k,
        top_p=0.9,
        repetition_penalty=1.1,
        frequency_penalty=0.3,
        presence_penalty=0.2,
    )
    print(describe_machine())
    print_markdown_header(["Vocabulary", "Batch", "Surefoot, ms", "transformers, ms", "Ratio"])
    torch.manual_seed(0)
    for vocab_size in _VOCAB_SIZES:
        for batch_size in _BATCH_SIZES:
            surefoot_ms, transformers_ms = _time_samplers(params, vocab_size, batch_size, args.history, args.repeats)
            times = [f"{surefoot_ms:.2f}", f"{transformers_ms:.1f}", f"{transformers_ms / surefoot_ms:.0f}"]
            print_markdown_row([f"{vocab_size:,}", batch_size, *times])


if __name__ == "__main__":
    main()

"""Times single parts of a step on the device: a read of memory, attention, a GEMM, and the logits pipeline."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from surefoot.engine.selfcheck.random_inputs import copy_to, random_bitmasks, random_verify_batch, sequences_by_rule
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import blocks_for
from surefoot.kernels.quantization import QuantSpec
from surefoot.kernels.random_weights import random_quantized
from surefoot.kernels.runtime.cuda_graphs import CudaCapture
from surefoot.kernels.runtime.device import Stopwatch
from surefoot.kernels.runtime.launcher import Launcher
from surefoot.kernels.runtime.timeline import Timeline
from surefoot.kernels.runtime.transfer import upload
from surefoot.kernels.types import AttentionSpec, Masks, PagedBatch, Rule
from surefoot.kernels.weights import LinearWeight
from surefoot.sampling.device_state import DeviceState
from surefoot.sampling.metadata import SamplingMetadata
from surefoot.sampling.params import SamplingParams
from surefoot.sampling.pipeline import LogitRows, PipelineFlags
from surefoot.spec_decode.verifier import verify

_REPEATS = 9  # of a short measurement, whose median is reported
_ATTENTION_LAYERS = 8  # each with its own cache, so that the L2 cache does not serve the reads
_GEMM_LAYERS = 16  # for the same reason
_DISTINCT_OUTPUTS = 64  # rows of a timed matrix, which repeats them

# The batch on which the logits pipeline is timed.
PIPELINE_SEQS = 64
PIPELINE_DRAFT_LEN = 4
_SEQ_LEN = 256


def _median_seconds(
    device: torch.device, action: Callable[[], object], reset: Callable[[], object] = lambda: None
) -> float:
    """The median time of `action` on the device. `reset` runs before each repeat, and is not timed."""
    stopwatches = []
    for _ in range(_REPEATS):
        reset()
        stopwatch = Stopwatch(device)
        action()
        stopwatch.stop()
        stopwatches.append(stopwatch)
    return statistics.median(stopwatch.seconds for stopwatch in stopwatches)


def _as_graph(device: torch.device, run: Callable[[], object]) -> Callable[[], object]:
    """On a GPU, captures a function, so that the time to launch its kernels is not measured."""
    return CudaCapture()(run) if device.type == "cuda" else run


def memory_bandwidth(device: torch.device) -> float:
    """Bytes a second, from a read or from a copy, whichever is faster. A copy moves each byte twice."""
    num_floats = 1 << 28 if device.type == "cuda" else 1 << 22
    source, destination = torch.zeros((2, num_floats), device=device)
    read_seconds = _median_seconds(device, source.sum)
    copy_seconds = _median_seconds(device, partial(destination.copy_, source))
    return int(source.nbytes) / min(read_seconds, copy_seconds / 2)


@torch.inference_mode()
def attention_seconds(kernels: Kernels, config: Any, seqs: Sequence[tuple[int, int]]) -> float:
    """Times one layer's attention for a model's config. `seqs` has each sequence's rows, and its length with them."""
    device = kernels.device
    query_lens, seq_lens = zip(*seqs, strict=True)
    longest = max(seq_lens)
    heads, kv_heads, head_dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    spec = AttentionSpec(heads, kv_heads, head_dim, torch.rand(longest, head_dim, device=device), window=longest)

    num_blocks = [blocks_for(length) for length in seq_lens]
    block_table = torch.zeros((len(seqs), max(num_blocks)), dtype=torch.int64)
    for row, blocks in zip(block_table, torch.randperm(sum(num_blocks)).split(num_blocks), strict=True):
        row[: len(blocks)] = blocks
    slots = torch.arange(len(seqs), device=device)
    starts = upload([seq_len - query_len for query_len, seq_len in seqs], device)
    batch = PagedBatch.of(block_table.to(device), slots, starts, query_lens, longest)

    qkv = torch.randn(sum(query_lens), (heads + 2 * kv_heads) * head_dim, device=device)
    layers = [kernels.attention(spec, sum(num_blocks), torch.bfloat16) for _ in range(_ATTENTION_LAYERS)]
    return _median_seconds(device, _as_graph(device, lambda: [layer(qkv, batch) for layer in layers])) / len(layers)


@torch.inference_mode()
def gemm_seconds(kernels: Kernels, spec: QuantSpec | None, outputs: int, inputs: int, rows: int) -> float:
    """Times a bfloat16 model's linear layer. Its weights are dense if there is no `spec`."""
    device = kernels.device
    if spec is None:
        weight = LinearWeight(torch.randn(_DISTINCT_OUTPUTS, inputs, device=device))
    else:
        weight = LinearWeight(random_quantized(spec, _DISTINCT_OUTPUTS, inputs).to(device))
    weight = weight.cast(torch.bfloat16).select_outputs(torch.arange(outputs, device=device) % _DISTINCT_OUTPUTS)
    layers = [kernels.linear(weight) for _ in range(_GEMM_LAYERS)]
    x = torch.randn(rows, inputs, device=device, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32)
    return _median_seconds(device, _as_graph(device, lambda: [layer(x) for layer in layers])) / len(layers)


@torch.inference_mode()
def logits_pipeline_seconds(kernels: Kernels, vocab: int, rule: Rule) -> float:
    """Times a bitmask, penalties, top-k, top-p and the verifier together."""
    device = kernels.device
    device_state = DeviceState(
        kernels,
        Launcher(Timeline(device)),
        PIPELINE_SEQS,
        2 * _SEQ_LEN,
        vocab,
        PIPELINE_DRAFT_LEN,
    )
    params = SamplingParams(temperature=0.8, top_k=50, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.3)
    sampling = SamplingMetadata(params, seed=0, prompt_length=_SEQ_LEN // 2, rule=rule)
    for slot in range(PIPELINE_SEQS):
        device_state.slot_state.admit(slot, torch.randint(vocab, (_SEQ_LEN,)).tolist(), sampling)

    batch = random_verify_batch(vocab, [PIPELINE_DRAFT_LEN] * PIPELINE_SEQS, [rule] * PIPELINE_SEQS)
    batch = copy_to(batch._replace(greedy=torch.zeros_like(batch.greedy)), device)
    row = torch.arange(len(batch.scores))
    masks = Masks(random_bitmasks(len(row), vocab) | random_bitmasks(len(row), vocab), row)  # 3 tokens in 4
    rows_per_seq = PIPELINE_DRAFT_LEN + 1
    logit_rows = copy_to(LogitRows(row // rows_per_seq, row % rows_per_seq, masks), device)
    flags = PipelineFlags.of([sampling], PIPELINE_DRAFT_LEN)
    seqs_by_rule = sequences_by_rule(batch)
    reset_logits = partial(batch.scores.copy_, batch.scores.clone())  # the pipeline works in place

    def run() -> list[Any]:
        device_state.logits_pipeline(batch.scores, logit_rows, flags)
        return [verify(device_state.kernels, batch, seqs_by_rule)]

    return _median_seconds(device, _as_graph(device, run), reset_logits)

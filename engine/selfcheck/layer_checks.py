"""Checks a backend's linear layers and attention against the reference backend, which runs on the CPU."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.testing import assert_close

from surefoot.engine.selfcheck.checks import Check, Skipped, expect
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.kernels.base import Kernels
from surefoot.kernels.op_types import LinearOp, MixerOp, Op
from surefoot.kernels.paging import BLOCK_SIZE, blocks_for
from surefoot.kernels.quantization import INT8, QuantSpec
from surefoot.kernels.reference.ops import ReferenceKernels
from surefoot.kernels.runtime.launcher import Launcher
from surefoot.kernels.runtime.timeline import Timeline
from surefoot.kernels.types import AttentionSpec, Norm, PagedBatch
from surefoot.kernels.weights import LinearWeight

REFERENCE = ReferenceKernels(torch.device("cpu"))

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_LINEAR_CASES = (  # outputs, inputs, rows, and whether the layer is gated
    (37, 61, 5, False),
    (45, 150, 3, True),
    (1, 1, 1, False),
    (16, 8, 0, True),
)
_PADDING_ROWS = 2
_PADDING_SEQS = 2
_VERIFY_BOUND = 17  # a graph's query bound for drafts of up to 16 tokens

_Passes = Sequence[Sequence[int]]
"""For each forward pass, the number of tokens that each sequence has in it."""


class _AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    window: int = 99_999  # longer than any sequence here
    has_qk_norm: bool = False


def _assert_near(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Allows for a GPU's rounding of activations to the weights' dtype, which the reference does not do."""
    tolerance = max(3e-5, 3 * torch.finfo(dtype).eps)
    assert_close(actual.cpu().float(), expected, atol=tolerance, rtol=tolerance)


def _check_linear(kernels: Kernels, dtype: torch.dtype, is_invariant: bool, quant: QuantSpec | None = None) -> None:
    place = Launcher(Timeline(kernels.device)).to_device
    for outputs, inputs, rows, is_gated in _LINEAR_CASES:
        matrices = (torch.randn(2, outputs, inputs) / inputs**0.5).to(dtype)
        weight, gate = (
            LinearWeight(matrix, torch.randn(outputs)).quantized(quant, REFERENCE.device) for matrix in matrices
        )
        layer = kernels.linear(weight, gate if is_gated else None)
        reference = REFERENCE.linear(weight, gate if is_gated else None)
        x = torch.randn(rows, inputs)
        residual = torch.randn(rows, outputs)
        norm = Norm(torch.rand(inputs), 1e-5)
        placed_norm = norm._replace(weight=place(norm.weight))
        _assert_near(layer(place(x)), reference(x), dtype)
        _assert_near(layer(place(x), placed_norm, place(residual)), reference(x, norm, residual), dtype)
        if not is_gated:
            ids = torch.randint(outputs, (rows,))
            expect(layer.embed(place(ids)).cpu().equal(reference.embed(ids)), "the same embeddings")
        if is_invariant and rows > 1:
            in_a_batch = layer(place(torch.cat([torch.randn(65, inputs), x])))[-1:]
            expect(in_a_batch.equal(layer(place(x[-1:]))), "a row to be the same alone and in a batch")


def _random_spec(shape: _AttentionShape, context_length: int, device: torch.device) -> AttentionSpec:
    """The same spec on every device."""
    place = Launcher(Timeline(device)).to_device
    generator = torch.Generator().manual_seed(0)
    angles = torch.rand(context_length, shape.head_dim // 2, generator=generator) * 6
    rope = place(torch.cat([angles.cos(), angles.sin()], 1))
    norms = []
    if shape.has_qk_norm:
        norms = [Norm(place(torch.rand(shape.head_dim, generator=generator) + 0.5), 1e-6) for _ in range(2)]
    return AttentionSpec(shape.heads, shape.kv_heads, shape.head_dim, rope, shape.window, *norms)


def _graph_bounds(lengths: Sequence[int], num_rows: int) -> list[int]:
    """A CUDA graph's query bounds: one for all sequences, which is that of decoding, of verification or of prefill."""
    longest = max(lengths)
    return [next(bound for bound in (1, _VERIFY_BOUND, num_rows) if longest <= bound)] * len(lengths)


def _attend(
    kernels: Kernels,
    shape: _AttentionShape,
    dtype: torch.dtype,
    passes: _Passes,
    qkvs: Sequence[Tensor],
    first_block: int = 0,
    as_graph: bool = False,
) -> Tensor:
    """Sends each sequence's QKV rows through attention, and returns their outputs, one sequence after another.

    The blocks are scattered. A backend that supports padding also gets loose bounds, and padding rows full of NaN.
    With `as_graph` it gets a CUDA graph's bounds, and padding sequences that have no rows.
    """
    place = Launcher(Timeline(kernels.device)).to_device
    context_length = max(len(qkv) for qkv in qkvs)
    pad_slot = len(qkvs)
    num_blocks = (pad_slot + 1) * blocks_for(context_length)
    block_ids = first_block + torch.tensor(random.Random(0).sample(range(num_blocks), num_blocks))
    block_table = place(block_ids.view(pad_slot + 1, -1))
    layer = kernels.attention(_random_spec(shape, context_length, kernels.device), first_block + num_blocks, dtype)
    num_pad = _PADDING_ROWS if kernels.supports_padding else 0

    num_computed = [0] * len(qkvs)
    outputs: dict[tuple[int, int], Tensor] = {}  # by slot and position
    for sizes in passes:
        rows = [(slot, num_computed[slot] + offset) for slot, size in enumerate(sizes) for offset in range(size)]
        padded_rows = rows + [(pad_slot, 0)] * num_pad if rows else []
        lengths = [size for size in sizes if size]
        bounds = [length + num_pad for length in lengths]
        if as_graph and kernels.supports_padding and rows:
            lengths += [0] * _PADDING_SEQS
            bounds = _graph_bounds(lengths, len(padded_rows))
        batch = PagedBatch(
            positions=place([position for _, position in padded_rows]),
            slots=place([slot for slot, _ in padded_rows]),
            query_start=place([0, *accumulate(lengths)]),
            block_table=block_table,
            query_bounds=bounds,
            context_bound=context_length,
        )
        chunks = [qkv[start : start + size] for qkv, start, size in zip(qkvs, num_computed, sizes, strict=True)]
        padded_qkv = pad(torch.cat(chunks), (0, 0, 0, len(padded_rows) - len(rows)), value=math.nan)
        out = layer(place(padded_qkv), batch)
        outputs.update(zip(rows, out.cpu().float(), strict=False))
        num_computed = [start + size for start, size in zip(num_computed, sizes, strict=True)]
    return torch.stack([outputs[row] for row in sorted(outputs)])


def _random_qkvs(shape: _AttentionShape, passes: _Passes) -> list[Tensor]:
    """For each sequence, the QKV rows of all its tokens."""
    width = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
    return [torch.randn(sum(sizes), width) for sizes in zip(*passes, strict=True)]


def _check_attention(
    kernels: Kernels,
    shape: _AttentionShape,
    dtype: torch.dtype,
    passes: _Passes,
    is_invariant: bool,
    as_graph: bool = False,
) -> None:
    qkvs = _random_qkvs(shape, passes)
    actual = _attend(kernels, shape, dtype, passes, qkvs, as_graph=as_graph)
    _assert_near(actual, _attend(REFERENCE, shape, dtype, passes, qkvs), dtype)
    if is_invariant:
        in_one_pass = _attend(kernels, shape, dtype, [[len(qkv) for qkv in qkvs]], qkvs)
        expect(in_one_pass.equal(actual), "the same bits however the tokens were batched")


def _check_overflow(kernels: Kernels) -> None:
    shape = _AttentionShape(2, 1, 8, window=3)
    passes = [[9]]
    [qkv] = _random_qkvs(shape, passes)
    qkv[4, -1] = 1e6  # a value past float16's range
    is_finite = _attend(kernels, shape, torch.float16, passes, [qkv]).isfinite().all(1)
    affected = (~is_finite).nonzero().flatten().tolist()
    expect(affected == [4, 5, 6], "only the tokens that see the value to be affected")


def _check_large_cache(kernels: Kernels) -> None:
    if kernels.device.type == "cuda" and free_bytes(kernels.device) < 10e9:
        raise Skipped("it needs 10 GB of free GPU memory")
    shape = _AttentionShape(2, 2, 64, window=99)
    passes = [[3], [1]]
    first_block = 2**31 // (shape.kv_heads * shape.head_dim * BLOCK_SIZE)
    qkvs = _random_qkvs(shape, passes)
    actual = _attend(kernels, shape, torch.bfloat16, passes, qkvs, first_block)
    _assert_near(actual, _attend(REFERENCE, shape, torch.bfloat16, passes, qkvs), torch.bfloat16)


def _random_layers(kernels: Kernels, shape: _AttentionShape, hidden: int, windows: Sequence[int]) -> list[Op]:
    """The ops of a float32 decoder layer for each window. They have the same weights on every backend."""
    generator = torch.Generator().manual_seed(0)

    def weight(outputs: int, inputs: int) -> LinearWeight:
        return LinearWeight(torch.randn(outputs, inputs, generator=generator) / inputs**0.5)

    def norm() -> Norm:
        return Norm((torch.rand(hidden, generator=generator) + 0.5).to(kernels.device), 1e-5)

    ops: list[Op] = []
    for window in windows:
        spec = _random_spec(shape._replace(window=window), BLOCK_SIZE, kernels.device)
        ops += [
            LinearOp(kernels.linear(weight((shape.heads + 2 * shape.kv_heads) * shape.head_dim, hidden)), norm()),
            MixerOp(kernels.attention(spec, 2, torch.float32)),
            LinearOp(kernels.linear(weight(hidden, shape.heads * shape.head_dim)), adds_residual=True),
            LinearOp(kernels.linear(weight(hidden, hidden), weight(hidden, hidden)), norm()),
            LinearOp(kernels.linear(weight(hidden, hidden)), adds_residual=True),
        ]
    return ops


def _check_op_list(kernels: Kernels) -> None:
    """Runs two layers with different windows, in one call and in two, on a residual that is not their input."""
    shape = _AttentionShape(2, 1, 8)
    x, residual = torch.randn(2, 4, 24)

    def run(backend: Kernels, cuts: Sequence[int]) -> Tensor:
        place = Launcher(Timeline(backend.device)).to_device
        op_list = backend.op_list(_random_layers(backend, shape, x.shape[1], windows=(2, BLOCK_SIZE)))
        batch = PagedBatch.of(place(torch.tensor([[1], [0]])), place([0, 1]), place([0, 0]), [3, 1], BLOCK_SIZE)
        inputs = place(x.clone()), place(residual.clone())
        stream = op_list(*inputs, batch, 0, cuts[0])
        expect(inputs[0].cpu().equal(x) and inputs[1].cpu().equal(residual), "the inputs to be left as they were")
        for start, end in pairwise(cuts):
            stream = op_list(stream, stream, batch, start, end)
        return stream

    actual = run(kernels, [10])
    _assert_near(actual, run(REFERENCE, [10]), torch.float32)
    expect(run(kernels, [5, 10]).equal(actual), "the same bits wherever the list is cut")


def layer_checks(kernels: Kernels, is_invariant: bool) -> Iterator[Check]:
    """With `is_invariant`, the checks also require a row to have the same bits in any batch."""
    for name, dtype in _DTYPES.items():
        yield Check(f"linear, {name}", partial(_check_linear, kernels, dtype, is_invariant))
    yield Check("linear, int8", partial(_check_linear, kernels, torch.bfloat16, is_invariant, INT8))

    ragged = [[18, 1, 0], [0, 0, 0], [1, 4, 2], [1, 1, 1]]
    long_prompt = 270 if kernels.device.type == "cpu" else 990
    cases: dict[str, tuple[_AttentionShape, torch.dtype, _Passes]] = {
        "odd sizes, sliding window": (_AttentionShape(6, 2, 12, window=7), torch.float32, ragged),
        "grouped heads of 128, normed": (_AttentionShape(8, 2, 128, has_qk_norm=True), torch.bfloat16, ragged),
        "heads of 256": (_AttentionShape(2, 2, 256), torch.float16, [[3, 2], [1, 1]]),
        "long context": (_AttentionShape(2, 1, 16), torch.float32, [[long_prompt], [3], [1]]),
    }
    for name, (shape, dtype, passes) in cases.items():
        yield Check(f"attention, {name}", partial(_check_attention, kernels, shape, dtype, passes, is_invariant))

    # The interpreter takes about 15 ms a token, so only a GPU gets contexts that split a prefill tile.
    long, chunk = (130, 34) if kernels.device.type == "cpu" else (4200, 150)
    uneven = [[long, 1, 2], [1, 1, 1], [2, 5, 0], [1, 2, chunk]]
    chunked = [[chunk, 1], [chunk, 3]] if kernels.device.type == "cpu" else [[long, 1], [chunk, 3], [1, 1]]
    graph_cases: dict[str, tuple[_AttentionShape, torch.dtype, _Passes]] = {
        "uneven lengths in a graph": (_AttentionShape(4, 1, 64), torch.bfloat16, uneven),
        "prefill tiles under a window": (_AttentionShape(5, 1, 32, window=long // 3), torch.float16, chunked),
    }
    for name, case in graph_cases.items():
        yield Check(f"attention, {name}", partial(_check_attention, kernels, *case, is_invariant, as_graph=True))
    yield Check("attention, a value that overflows", partial(_check_overflow, kernels))
    yield Check("attention, offsets past 32 bits", partial(_check_large_cache, kernels))
    yield Check("a list of ops", partial(_check_op_list, kernels))

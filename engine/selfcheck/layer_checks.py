"""A back end's layers against the reference's, which run on the CPU."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.testing import assert_close

from surefoot.engine.selfcheck.checks import Check, Skipped, expect
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import BLOCK_SIZE, blocks_for
from surefoot.kernels.runtime.launcher import Launcher
from surefoot.kernels.types import AttentionSpec, Norm, PagedBatch, Projection

REFERENCE = Kernels(torch.device("cpu"))
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_Shape = tuple[int, int, int, int, bool]  # heads, KV heads, head size, window, whether heads are normed
_Passes = Sequence[Sequence[int]]  # the rows of each sequence in each pass


def _assert_near(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> None:
    """A GPU rounds activations to the weights' type before it multiplies, which the reference does not."""
    tolerance = max(3e-5, 3 * torch.finfo(dtype).eps)
    assert_close(ours.cpu().float(), theirs, atol=tolerance, rtol=tolerance)


def _linear(kernels: Kernels, dtype: torch.dtype, is_invariant: bool, as_int8: bool = False) -> None:
    place = Launcher(kernels.device).place
    for outputs, inputs, rows, is_gated in ((37, 61, 5, False), (45, 150, 3, True), (1, 1, 1, False), (16, 8, 0, True)):
        weights = (torch.randn(2, outputs, inputs) / inputs**0.5).to(dtype)
        parts = [Projection(weight, torch.randn(outputs), as_int8) for weight in weights]
        ours, theirs = (side.linear(parts[0], parts[1] if is_gated else None) for side in (kernels, REFERENCE))
        x, residual, norm = torch.randn(rows, inputs), torch.randn(rows, outputs), Norm(torch.rand(inputs), 1e-5)
        placed_norm = norm._replace(weight=place(norm.weight))
        _assert_near(ours(place(x)), theirs(x), dtype)
        _assert_near(ours(place(x), placed_norm, place(residual)), theirs(x, norm, residual), dtype)
        if not is_gated:
            ids = torch.randint(outputs, (rows,))
            expect(ours.embed(place(ids)).cpu().equal(theirs.embed(ids)), "the same embeddings")
        if is_invariant and rows > 1:
            crowd = place(torch.cat([torch.randn(65, inputs), x]))
            expect(ours(crowd)[-1:].equal(ours(place(x[-1:]))), "a row to be the same alone and in a batch")


def _attend(
    kernels: Kernels, shape: _Shape, dtype: torch.dtype, passes: _Passes, texts: Sequence[Tensor], first_block: int = 0
) -> Tensor:
    """Through scattered blocks, with loose bounds and rows of padding. Returns each text's outputs in order."""
    place, generator = Launcher(kernels.device).place, torch.Generator().manual_seed(0)
    (heads, kv_heads, head_dim, window, is_normed), context = shape, max(map(len, texts))
    angles = torch.rand(context, head_dim // 2, generator=generator) * 6
    norms = [Norm(place(torch.rand(head_dim, generator=generator) + 0.5), 1e-6) for _ in range(2 * is_normed)]
    spec = AttentionSpec(heads, kv_heads, head_dim, place(torch.cat([angles.cos(), angles.sin()], 1)), window, *norms)
    count = (len(texts) + 1) * blocks_for(context)
    table = first_block + torch.tensor(random.Random(0).sample(range(count), count)).view(len(texts) + 1, -1)
    layer, done = kernels.attention(spec, first_block + count, dtype), [0] * len(texts)
    outputs: list[tuple[tuple[int, int], Tensor]] = []
    slack = 2 * (kernels.name in ("triton", "reference"))  # the CPU's kernels are never replayed, so never padded
    for sizes in passes:
        spans = {slot: range(done[slot], done[slot] + size) for slot, size in enumerate(sizes) if size}
        rows = [(slot, at) for slot, span in spans.items() for at in span]
        slots, positions = zip(*rows, *[(len(texts), 0)] * slack, strict=True) if rows else ((), ())
        bounds, query_start = [len(span) + slack for span in spans.values()], [0, *accumulate(map(len, spans.values()))]
        batch = PagedBatch(place([*positions]), place([*slots]), place(query_start), place(table), bounds, context)
        qkv = torch.cat([texts[0][:0], *(texts[slot][span.start : span.stop] for slot, span in spans.items())])
        out = layer(place(pad(qkv, (0, 0, 0, len(slots) - len(rows)), value=math.nan)), batch)
        outputs += zip(rows, out.cpu().float(), strict=False)
        done = [before + size for before, size in zip(done, sizes, strict=True)]
    return torch.stack([row for _, row in sorted(outputs, key=lambda entry: entry[0])])


def _texts(shape: _Shape, passes: _Passes) -> list[Tensor]:
    return [torch.randn(sum(sizes), (shape[0] + 2 * shape[1]) * shape[2]) for sizes in zip(*passes, strict=True)]


def _attention(kernels: Kernels, shape: _Shape, dtype: torch.dtype, passes: _Passes, is_invariant: bool) -> None:
    texts = _texts(shape, passes)
    ours = _attend(kernels, shape, dtype, passes, texts)
    _assert_near(ours, _attend(REFERENCE, shape, dtype, passes, texts), dtype)
    if is_invariant:
        at_once = _attend(kernels, shape, dtype, [[len(text) for text in texts]], texts)
        expect(at_once.equal(ours), "the same bits however the tokens were batched")


def _overflow(kernels: Kernels) -> None:
    shape, passes = (2, 1, 8, 3, False), [[9]]
    [text] = _texts(shape, passes)
    text[4, -1] = 1e6
    spoilt = ~_attend(kernels, shape, torch.float16, passes, [text]).isfinite().all(1)
    expect(spoilt.nonzero().flatten().tolist() == [4, 5, 6], "only the tokens that see the value to be spoilt")


def _large_cache(kernels: Kernels) -> None:
    shape, passes = (2, 2, 64, 99, False), [[3], [1]]
    first_block = 2**31 // (2 * 64 * BLOCK_SIZE)
    if kernels.device.type == "cuda" and free_bytes(kernels.device) < 10e9:
        raise Skipped("it needs 10 GB of free GPU memory")
    texts = _texts(shape, passes)
    ours = _attend(kernels, shape, torch.bfloat16, passes, texts, first_block)
    _assert_near(ours, _attend(REFERENCE, shape, torch.bfloat16, passes, texts), torch.bfloat16)


def layer_checks(kernels: Kernels, is_invariant: bool) -> Iterator[Check]:
    ragged = [[18, 1, 0], [0, 0, 0], [1, 4, 2], [1, 1, 1]]
    cases: dict[str, tuple[_Shape, str, _Passes]] = {
        "odd sizes, sliding window": ((6, 2, 12, 7, False), "float32", ragged),
        "grouped heads of 128, normed": ((8, 2, 128, 999, True), "bfloat16", ragged),
        "heads of 256": ((2, 2, 256, 999, False), "float16", [[3, 2], [1, 1]]),
        "long context": ((2, 1, 16, 999, False), "float32", [[270 if kernels.device.type == "cpu" else 990], [3], [1]]),
    }
    for name, dtype in _DTYPES.items():
        yield Check(f"linear, {name}", partial(_linear, kernels, dtype, is_invariant))
    yield Check("linear, int8", partial(_linear, kernels, torch.bfloat16, is_invariant, as_int8=True))
    for name, (shape, kind, passes) in cases.items():
        yield Check(f"attention, {name}", partial(_attention, kernels, shape, _DTYPES[kind], passes, is_invariant))
    yield Check("attention, a value that overflows", partial(_overflow, kernels))
    yield Check("attention, offsets past 32 bits", partial(_large_cache, kernels))

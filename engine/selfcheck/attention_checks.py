"""Checks a backend's attention against the reference backend, which runs on the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.engine.selfcheck.checks import Check, Skipped, expect
from surefoot.engine.selfcheck.layer_checks import REFERENCE, assert_near
from surefoot.engine.selfcheck.passes import Passes, in_one_pass, random_rows, run_passes
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.kernels.base import Kernels
from surefoot.kernels.op_types import Mixer
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.types import AttentionSpec, Norm, PagedBatch


class AttentionShape(NamedTuple):
    """An `AttentionSpec` without its tensors."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int = 99_999  # longer than any sequence here
    normed: str = ""  # which of "q", "k" and "v" have a norm
    rope_pairs: int | None = None  # if not head_dim / 2
    scale: float | None = None
    soft_cap: float | None = None
    has_query_scales: bool = False
    has_sinks: bool = False
    has_output_gate: bool = False
    uses_window_table: bool = False
    is_shared: bool = False  # a second layer reads the cache
    is_causal: bool = True
    is_filled_apart: bool = False  # an op without queries fills the cache, and another reads it

    @property
    def input_width(self) -> int:
        return ((1 + self.has_output_gate) * self.heads + 2 * self.kv_heads) * self.head_dim

    def random_spec(self, context_length: int, device: torch.device) -> AttentionSpec:
        """The same spec on every device."""
        generator = torch.Generator().manual_seed(0)

        def near_one(size: int) -> Tensor:
            return (torch.rand(size, generator=generator) + 0.5).to(device)

        angles = torch.rand(context_length, self.rope_pairs or self.head_dim // 2, generator=generator) * 6
        return AttentionSpec(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            rope=torch.cat([angles.cos(), angles.sin()], 1).to(device),
            window=self.window,
            query_norm=Norm(near_one(self.head_dim), 1e-6) if "q" in self.normed else None,
            key_norm=Norm(near_one(self.head_dim), 1e-6) if "k" in self.normed else None,
            norms_values="v" in self.normed,
            scale=self.scale,
            query_scales=near_one(context_length) if self.has_query_scales else None,
            soft_cap=self.soft_cap,
            sinks=3 * near_one(self.heads) if self.has_sinks else None,
            has_output_gate=self.has_output_gate,
            uses_window_table=self.uses_window_table,
            is_causal=self.is_causal,
        )


def _layer_and_reader(kernels: Kernels, spec: AttentionSpec, dtype: torch.dtype, num_blocks: int) -> Mixer:
    """A layer, and a later one that reads its cache with other queries. Their outputs lie end to end."""
    layer = kernels.attention(spec, num_blocks, dtype)
    reader = layer.sharing_cache(replace(spec, reuses_kv=True, key_norm=None, norms_values=False))
    reader_width = sum(spec.input_heads[:2]) * spec.head_dim

    def run(qkv: Tensor, batch: PagedBatch) -> Tensor:
        return torch.cat([layer(qkv, batch), reader(qkv[:, -reader_width:].contiguous(), batch)], dim=1)

    return run


def _filler_and_reader(kernels: Kernels, spec: AttentionSpec, dtype: torch.dtype, num_blocks: int) -> Mixer:
    """One layer as two ops, of which the first only caches."""
    reader = kernels.attention(replace(spec, reuses_kv=True), num_blocks, dtype)
    filler = reader.sharing_cache(replace(spec, heads=0))
    query_width = spec.heads * spec.head_dim

    def run(qkv: Tensor, batch: PagedBatch) -> Tensor:
        filler(qkv[:, query_width:].contiguous(), batch)
        return reader(qkv[:, :query_width].contiguous(), batch)

    return run


def _attend(
    kernels: Kernels,
    shape: AttentionShape,
    dtype: torch.dtype,
    passes: Passes,
    qkvs: Sequence[Tensor],
    first_block: int = 0,
    as_graph: bool = False,
) -> Tensor:
    """`run_passes` on a new layer of this shape."""
    spec = shape.random_spec(max(map(len, qkvs)), kernels.device)

    def make_mixer(num_blocks: int) -> Mixer:
        if shape.is_shared:
            return _layer_and_reader(kernels, spec, dtype, num_blocks)
        if shape.is_filled_apart and kernels is not REFERENCE:
            return _filler_and_reader(kernels, spec, dtype, num_blocks)
        return kernels.attention(spec, num_blocks, dtype)

    freed_behind = shape.window if shape.uses_window_table else None
    return run_passes(kernels, make_mixer, passes, qkvs, first_block, as_graph, freed_behind)


def _check_attention(
    kernels: Kernels,
    shape: AttentionShape,
    dtype: torch.dtype,
    passes: Passes,
    is_invariant: bool,
    as_graph: bool = False,
) -> None:
    qkvs = random_rows(passes, shape.input_width)
    actual = _attend(kernels, shape, dtype, passes, qkvs, as_graph=as_graph)
    assert_near(actual, _attend(REFERENCE, shape, dtype, passes, qkvs), dtype)
    if is_invariant and shape.is_causal:
        at_once = _attend(kernels, shape, dtype, in_one_pass(passes), qkvs)
        expect(at_once.equal(actual), "the same bits however the tokens were batched")


def _check_overflow(kernels: Kernels) -> None:
    shape = AttentionShape(2, 1, 8, window=3)
    passes = [[9]]
    [qkv] = random_rows(passes, shape.input_width)
    qkv[4, -1] = 1e6  # a value past float16's range
    is_finite = _attend(kernels, shape, torch.float16, passes, [qkv]).isfinite().all(1)
    affected = (~is_finite).nonzero().flatten().tolist()
    expect(affected == [4, 5, 6], "only the tokens that see the value to be affected")


def _check_large_cache(kernels: Kernels) -> None:
    if kernels.device.type == "cuda" and free_bytes(kernels.device) < 10e9:
        raise Skipped("it needs 10 GB of free GPU memory")
    shape = AttentionShape(2, 2, 64, window=99)
    passes = [[3], [1]]
    first_block = 2**31 // (shape.kv_heads * shape.head_dim * BLOCK_SIZE)
    qkvs = random_rows(passes, shape.input_width)
    actual = _attend(kernels, shape, torch.bfloat16, passes, qkvs, first_block)
    assert_near(actual, _attend(REFERENCE, shape, torch.bfloat16, passes, qkvs), torch.bfloat16)


def attention_checks(kernels: Kernels, is_invariant: bool) -> Iterator[Check]:
    """With `is_invariant`, the checks also require a row to have the same bits in any batch."""
    ragged = [[18, 1, 0], [0, 0, 0], [1, 4, 2], [1, 1, 1]]
    long_prompt = 270 if kernels.device.type == "cpu" else 990
    widest = AttentionShape(2, 1, 512, normed="qkv", rope_pairs=64, is_shared=True)
    scaled = AttentionShape(2, 1, 12, normed="q", rope_pairs=2, scale=0.7, soft_cap=2.0, has_query_scales=True)
    sunk = AttentionShape(2, 1, 16, has_sinks=True, has_output_gate=True)
    freeing = sunk._replace(window=4, uses_window_table=True)
    block = AttentionShape(6, 1, 16, window=14, normed="qk", is_causal=False, is_filled_apart=True)
    cases: dict[str, tuple[AttentionShape, torch.dtype, Passes]] = {
        "bidirectional, on a cache filled apart": (block, torch.float32, [[13, 1], [7, 4]]),
        "odd sizes, sliding window": (AttentionShape(6, 2, 12, window=7), torch.float32, ragged),
        "grouped heads of 128, normed": (AttentionShape(8, 2, 128, normed="qk"), torch.bfloat16, ragged),
        "heads of 256": (AttentionShape(2, 2, 256), torch.float16, [[3, 2], [1, 1]]),
        "heads of 512, normed values, a shared cache": (widest, torch.bfloat16, [[2], [1]]),
        "partial RoPE, scaled queries, a soft cap": (scaled, torch.float32, [[3, 1], [1, 2]]),
        "sinks and gates, blocks freed behind a window": (freeing, torch.float32, [[19, 1], [2, 1]]),
        "long context, with sinks and gates": (sunk, torch.float32, [[long_prompt], [3], [1]]),
    }
    for name, (shape, dtype, passes) in cases.items():
        yield Check(f"attention, {name}", partial(_check_attention, kernels, shape, dtype, passes, is_invariant))

    # The interpreter takes about 15 ms a token, so only a GPU gets contexts that split a prefill tile.
    long, chunk = (130, 34) if kernels.device.type == "cpu" else (4200, 150)
    uneven = [[long, 1, 2], [1, 1, 1], [2, 5, 0], [1, 2, chunk]]
    chunked = [[chunk, 1], [chunk, 3]] if kernels.device.type == "cpu" else [[long, 1], [chunk, 3], [1, 1]]
    graph_cases: dict[str, tuple[AttentionShape, torch.dtype, Passes]] = {
        "uneven lengths in a graph": (AttentionShape(4, 1, 64), torch.bfloat16, uneven),
        "prefill tiles under a window": (AttentionShape(5, 1, 32, window=long // 3), torch.float16, chunked),
    }
    for name, case in graph_cases.items():
        yield Check(f"attention, {name}", partial(_check_attention, kernels, *case, is_invariant, as_graph=True))
    yield Check("attention, a value that overflows", partial(_check_overflow, kernels))
    yield Check("attention, offsets past 32 bits", partial(_check_large_cache, kernels))

"""Paged attention. One kernel serves decoding, verification and prefill, which differ only in their tile shape.

The key and value caches are [blocks, kv_heads, BLOCK_SIZE, head_dim]. attention_tiles.py chooses the tile shapes, and
attention_plan.py lists the tiles that have work.
"""

import copy
import math
from collections.abc import Hashable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.triton.arithmetic import INF, dot, downcast, tanh
from surefoot.kernels.triton.attention_merge import merge_splits
from surefoot.kernels.triton.attention_output import apply_sinks_and_gates
from surefoot.kernels.triton.attention_plan import (
    END_ROW,
    FIRST_ROW,
    ITEM_COLUMNS,
    KEYS_END,
    KEYS_START,
    PARTIAL_BASE,
    SLOT,
    SPLITS,
    WorkList,
    plan_work,
)
from surefoot.kernels.triton.attention_tiles import choose_tilings
from surefoot.kernels.triton.launch import ceil_div, launch, no_spill_options, specializing, tile_size
from surefoot.kernels.triton.rope import rotate_and_cache
from surefoot.kernels.types import AttentionSpec, PagedBatch

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
# The host knows only a bound on the items. Past this many programs each takes several, so few start only to exit.
_MAX_PROGRAMS = 1024
# Triton divides num_stages - 1 between the levels of an indirect load. So it copies keys and values two tiles ahead of
# the arithmetic, and the block table two tiles ahead of those.
_NUM_STAGES = 5


@triton.jit
def _attend_to_keys(
    query: tl.tensor,  # [ROWS, DIM_TILE]
    position: tl.tensor,  # [ROWS]
    first_position: tl.tensor,
    last_position: tl.tensor,
    keys: tl.tensor,  # the caches, from one KV head of block 0
    values: tl.tensor,
    blocks: tl.tensor,  # the sequence's row of the block table
    keys_start: tl.tensor,
    keys_end: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    tanh_scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Flash attention, with an online softmax in base 2. Returns each row's output and log-sum-exp.

    Key tiles lie at fixed positions, and one that a row cannot see changes none of its bits. So with one split and one
    tile shape, a row does not depend on the rows beside it.
    """
    dims = tl.arange(0, query.shape[1])
    row_max = tl.full(position.shape, -INF, tl.float32)
    row_sum = tl.zeros(position.shape, tl.float32)
    acc = tl.zeros(query.shape, tl.float32)
    for first in range(keys_start, keys_end, KEYS):
        # Past the end this reads block 0, and behind a window perhaps a block that now has another owner. Those keys
        # are masked, and a cached value is always finite.
        key_pos = first + tl.arange(0, KEYS)
        block = tl.load(blocks + key_pos // _BLOCK_SIZE, key_pos < keys_end, 0)
        offsets = (block * (KV_HEADS * _BLOCK_SIZE) + tl.arange(0, KEYS) % _BLOCK_SIZE)[:, None] * DIM + dims[None, :]
        key = tl.load(keys + offsets, (dims < DIM)[None, :], 0.0)
        scores = dot(query, tl.trans(key), tl.zeros([query.shape[0], KEYS], tl.float32))
        if tanh_scale is not None:
            scores = tanh(scores * tanh_scale)
        # Only a tile on the diagonal, or on a window's edge, is masked. The second `where` changes no value: Triton
        # looks for a path from one dot to the next in order to give them one layout, and finds none through an `if`.
        is_edge = (first + KEYS - 1 > first_position) | (last_position - first >= window)
        masked = scores
        if is_edge:
            distance = position[:, None] - key_pos[None, :]
            is_reached = distance >= 0 if IS_CAUSAL else (key_pos < keys_end)[None, :]
            masked = tl.where(is_reached & (distance < window), scores, -INF)
        scores = tl.where(is_edge, masked, scores)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        shift = tl.where(new_max == -INF, 0.0, new_max)
        probs = tl.exp2(tl.fma(scores, scale, -shift[:, None]))
        rescale = tl.exp2(row_max - shift)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        value = tl.load(values + offsets, (dims < DIM)[None, :], 0.0)
        acc = dot(downcast(probs, values), value, acc * rescale[:, None])
    # A row may see no key of a split. That gives zeros, with a log-sum-exp of -inf.
    return acc / tl.where(row_sum == 0, 1.0, row_sum)[:, None], row_max + tl.log2(row_sum)


@specializing("out", "queries", "keys", "values", "partial_outputs", "gates", "gate_stride")
def attention_kernel(
    out: tl.tensor,  # [tokens, heads, DIM]
    queries: tl.tensor,  # [tokens, heads, DIM]
    keys: tl.tensor,
    values: tl.tensor,
    items: tl.tensor,  # this and the next three are the fields of WorkList
    num_items: tl.tensor,
    partial_outputs: tl.tensor,
    partial_lse: tl.tensor,
    positions: tl.tensor,  # [tokens]
    block_table: tl.tensor,  # [slots, table_width]
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,  # turns a score into a power of 2
    tanh_scale: tl.tensor,  # under a soft cap, a score is first replaced by tanh(score * tanh_scale); otherwise None
    sinks: tl.tensor,  # this and the next two are for apply_sinks_and_gates
    gates: tl.tensor,
    gate_stride: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
) -> None:
    """Computes items of a `WorkList` for one KV head. A row is a token and one of that head's GROUP query heads."""
    kv_head = tl.program_id(0)
    keys += kv_head * _BLOCK_SIZE * DIM
    values += kv_head * _BLOCK_SIZE * DIM
    dims = tl.arange(0, DIM_TILE)[None, :]
    # Most programs take one item, so hoisting out of this loop would only hold registers.
    for index in tl.range(tl.program_id(1), tl.load(num_items), tl.num_programs(1), disable_licm=True):
        item = items + index * ITEM_COLUMNS
        first_row = tl.load(item + FIRST_ROW)
        last_row = tl.load(item + END_ROW) - 1
        rows = first_row + tl.arange(0, ROWS)
        token = tl.minimum(rows, last_row) // GROUP
        head = kv_head * GROUP + rows % GROUP
        offsets = (token.to(tl.int64) * (KV_HEADS * GROUP) + head)[:, None] * DIM + dims
        output, lse = _attend_to_keys(
            tl.load(queries + offsets, dims < DIM, 0.0),
            tl.load(positions + token).to(tl.int32),
            tl.load(positions + first_row // GROUP).to(tl.int32),
            tl.load(positions + last_row // GROUP).to(tl.int32),
            keys,
            values,
            block_table + tl.load(item + SLOT).to(tl.int64) * table_width,
            tl.load(item + KEYS_START),
            tl.load(item + KEYS_END),
            window,
            scale,
            tanh_scale,
            KV_HEADS,
            DIM,
            KEYS,
            IS_CAUSAL,
        )

        is_output = (rows <= last_row)[:, None] & (dims < DIM)
        splits = tl.load(item + SPLITS)
        if splits == 1:
            output = apply_sinks_and_gates(
                output, lse[:, None], sinks, gates, gate_stride, token[:, None], head[:, None], dims, DIM
            )
            tl.store(out + offsets, downcast(output, out), is_output)
        else:
            partial = (tl.load(item + PARTIAL_BASE) + token * splits) * (KV_HEADS * GROUP) + head
            tl.store(partial_lse + partial, lse, rows <= last_row)
            tl.store(partial_outputs + partial[:, None] * DIM + dims, output, is_output)


class TritonAttention:
    """An `Attention` in two steps, `plan` and `run`, so that the layers of a pass can share a plan."""

    def __init__(
        self, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype, device: torch.device, batch_invariant: bool
    ) -> None:
        self._spec = spec
        self._batch_invariant = batch_invariant
        shape = (num_blocks, spec.kv_heads, BLOCK_SIZE, spec.head_dim)
        self._keys = lazy_zeros(shape, dtype, device)
        self._values = lazy_zeros(shape, dtype, device)

    @property
    def plan_key(self) -> Hashable:
        """Layers with equal keys make equal plans."""
        spec = self._spec
        shape = spec.heads, spec.kv_heads, spec.head_dim
        return shape, spec.window, spec.is_causal, self._keys.dtype, self._batch_invariant

    def sharing_cache(self, spec: AttentionSpec) -> "TritonAttention":
        reader = copy.copy(self)
        reader._spec = spec
        return reader

    def __call__(self, qkv: Tensor, batch: PagedBatch) -> Tensor:
        return self.run(qkv, batch, self.plan(batch))

    def plan(self, batch: PagedBatch) -> list[WorkList]:
        """Lists the batch's work, for each tile shape that its sequences may need."""
        spec = self._spec
        if not spec.heads:
            return []
        group = spec.heads // spec.kv_heads
        query_bound = max(batch.query_bounds, default=0)
        tilings = choose_tilings(group, spec.head_dim, self._keys.dtype, query_bound, self._batch_invariant)
        return [plan_work(spec, tiling, batch) for tiling in tilings]

    def run(self, qkv: Tensor, batch: PagedBatch, plan: Sequence[WorkList]) -> Tensor:
        spec = self._spec
        qkv = qkv.contiguous()
        queries = rotate_and_cache(spec, qkv, self._keys, self._values, batch)
        gates = qkv if spec.has_output_gate else None
        out = torch.empty_like(queries)
        for work in plan:
            self._attend(out, queries, gates, batch, work)
            merge_splits(out, work, spec.sinks, gates)
        return out.flatten(1)

    def _attend(self, out: Tensor, queries: Tensor, gates: Tensor | None, batch: PagedBatch, work: WorkList) -> None:
        spec = self._spec
        table = batch.table(spec.uses_window_table)
        scale = math.log2(math.e) * (spec.score_scale if spec.soft_cap is None else spec.soft_cap)
        tanh_scale = None if spec.soft_cap is None else spec.score_scale / spec.soft_cap
        launch(
            attention_kernel,
            (spec.kv_heads, min(len(work.items), ceil_div(_MAX_PROGRAMS, spec.kv_heads))),
            *(out, queries, self._keys, self._values),
            *(work.items, work.num_items, work.partial_outputs, work.partial_lse),
            *(batch.positions, table, table.shape[1], spec.window, scale, tanh_scale),
            *(spec.sinks, gates, 0 if gates is None else gates.shape[1]),
            GROUP=spec.heads // spec.kv_heads,
            KV_HEADS=spec.kv_heads,
            DIM=spec.head_dim,
            DIM_TILE=tile_size(spec.head_dim, 16),
            ROWS=work.tiling.rows,
            KEYS=work.tiling.keys,
            IS_CAUSAL=spec.is_causal,
            num_stages=_NUM_STAGES if work.tiling.is_pipelined else 1,
            **no_spill_options(work.tiling.num_warps),
        )

"""Paged attention. One kernel serves decoding, verifying and prefill, as they differ only in their rows.

Keys and values are [blocks, kv_heads, BLOCK_SIZE, head_dim]. Every length is read on the device.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.triton.arithmetic import INF, dot, narrow, program
from surefoot.kernels.triton.launch import launch, tile, tiles, unspilt
from surefoot.kernels.types import AttentionSpec, PagedBatch

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_BUSY_PROGRAMS = 256  # about two for each multiprocessor of a large GPU
_MOST_SPLITS = 32
_KEYS_WORTH_A_SPLIT = 256


@triton.jit
def _rotated(
    heads: tl.tensor,
    is_real: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`heads` points to the first half of each head. Returns both halves."""
    low, high = tl.load(heads, is_real, 0.0), tl.load(heads + HALF, is_real, 0.0)
    if norm is not None:
        at = tl.arange(0, HALF_TILE)[None, :]
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * tl.load(norm + at, at < HALF, 0.0)
        high *= scale * tl.load(norm + HALF + at, at < HALF, 0.0)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit(do_not_specialize=["table_width"])
def rope_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    qkv: tl.tensor,
    rope: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> None:
    """Norms and rotates one token's queries and keys, and writes its keys and values to the cache."""
    token, at = program(0), tl.arange(0, HALF_TILE)[None, :]
    position = tl.load(positions + token)
    cos = tl.load(rope + position * 2 * HALF + at, at < HALF, 0.0)
    sin = tl.load(rope + position * 2 * HALF + HALF + at, at < HALF, 0.0)
    qkv += token * (HEADS + 2 * KV_HEADS) * 2 * HALF

    head = tl.arange(0, HEADS_TILE)[:, None]
    is_query = (head < HEADS) & (at < HALF)
    query_low, query_high = _rotated(qkv + head * 2 * HALF + at, is_query, cos, sin, query_norm, eps, HALF, HALF_TILE)
    query = queries + (token * HEADS + head) * 2 * HALF + at
    tl.store(query, narrow(query_low, queries), is_query)
    tl.store(query + HALF, narrow(query_high, queries), is_query)

    kv_head = tl.arange(0, KV_TILE)[:, None]
    is_key, key = (kv_head < KV_HEADS) & (at < HALF), qkv + (HEADS + kv_head) * 2 * HALF + at
    key_low, key_high = _rotated(key, is_key, cos, sin, key_norm, eps, HALF, HALF_TILE)
    low, high = tl.load(key + KV_HEADS * 2 * HALF, is_key, 0.0), tl.load(key + (2 * KV_HEADS + 1) * HALF, is_key, 0.0)
    # Zero times NaN is NaN, so a value that is not finite would reach queries that do not see it. It is kept as zero,
    # and its key as NaN, which the causal mask does hide.
    is_low_finite = tl.abs(narrow(low, values).to(tl.float32)) < INF
    is_high_finite = tl.abs(narrow(high, values).to(tl.float32)) < INF
    key_low = tl.where(is_low_finite & is_high_finite, key_low, float("nan"))
    block = tl.load(table + tl.load(slots + token) * table_width + position // _BLOCK_SIZE)
    place = ((block * KV_HEADS + kv_head) * _BLOCK_SIZE + position % _BLOCK_SIZE) * 2 * HALF + at
    tl.store(keys + place, narrow(key_low, keys), is_key)
    tl.store(keys + place + HALF, narrow(key_high, keys), is_key)
    tl.store(values + place, narrow(tl.where(is_low_finite, low, 0.0), values), is_key)
    tl.store(values + place + HALF, narrow(tl.where(is_high_finite, high, 0.0), values), is_key)


@triton.jit(do_not_specialize=["table_width", "window", "row_tiles"])
def attention_kernel(
    out: tl.tensor,
    tops: tl.tensor,
    totals: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    query_start: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    row_tiles: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A tile of rows, each a token and one of the query heads that share a KV head, against one split of the keys.

    Without `tops` there is one split, and `out` is final. Key tiles lie at fixed positions, and one that a row cannot
    see changes none of its bits. So with one split and one tile shape, a row does not depend on its company.
    """
    sequence, kv_head = tl.program_id(0) // row_tiles, tl.program_id(1)
    start, end = tl.load(query_start + sequence), tl.load(query_start + sequence + 1)
    first_row = tl.program_id(0) % row_tiles * ROWS
    if first_row >= (end - start) * GROUP:
        return
    rows, at = first_row + tl.arange(0, ROWS), tl.arange(0, DIM_TILE)
    token = tl.minimum(start + rows // GROUP, end - 1)
    head = (token * KV_HEADS + kv_head) * GROUP + rows % GROUP
    query = tl.load(queries + head[:, None] * DIM + at[None, :], (at < DIM)[None, :], 0.0)
    position = tl.load(positions + token).to(tl.int32)
    table += tl.load(slots + start) * table_width

    seen_from, seen_to = tl.maximum(tl.min(position) - window + 1, 0) // KEYS * KEYS, tl.max(position) + 1
    share = tl.cdiv(tl.cdiv(seen_to - seen_from, KEYS), tl.num_programs(2)) * KEYS
    begin = seen_from + tl.program_id(2) * share
    top, total = tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, DIM_TILE], tl.float32)
    for first in range(begin, tl.minimum(begin + share, seen_to), KEYS):
        key_at = first + tl.arange(0, KEYS)
        block = tl.load(table + key_at // _BLOCK_SIZE, key_at < seen_to, 0)
        place = ((block * KV_HEADS + kv_head) * _BLOCK_SIZE + key_at % _BLOCK_SIZE)[:, None] * DIM + at[None, :]
        is_cached = (key_at < seen_to)[:, None] & (at < DIM)[None, :]
        scores = dot(query, tl.trans(tl.load(keys + place, is_cached, 0.0)), tl.zeros([ROWS, KEYS], tl.float32))
        age = position[:, None] - key_at[None, :]
        scores = tl.where((age >= 0) & (age < window), scores * scale, -INF)
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == -INF, 0.0, new_top)
        weights, fade = tl.exp2(scores - shift[:, None]), tl.exp2(top - shift)
        top, total = new_top, total * fade + tl.sum(weights, 1)
        mixed = dot(narrow(weights, values), tl.load(values + place, is_cached, 0.0), mixed * fade[:, None])

    is_row = rows < (end - start) * GROUP
    if tops is None:
        mixed = mixed / total[:, None]
    else:
        head = head * tl.num_programs(2) + tl.program_id(2)
        tl.store(tops + head, top, is_row)
        tl.store(totals + head, total, is_row)
    tl.store(out + head[:, None] * DIM + at[None, :], narrow(mixed, out), is_row[:, None] & (at < DIM)[None, :])


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    out: tl.tensor,
    parts: tl.tensor,
    tops: tl.tensor,
    totals: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    """Joins the splits of one token's head."""
    head, split, at = program(0), tl.arange(0, SPLITS_TILE), tl.arange(0, DIM_TILE)
    place, is_split = head * splits + split, split < splits
    top = tl.load(tops + place, is_split, -INF)
    weights = tl.exp2(top - tl.max(top))
    mixed = tl.load(parts + place[:, None] * DIM + at[None, :], is_split[:, None] & (at < DIM)[None, :], 0.0)
    total = tl.sum(weights * tl.load(totals + place, is_split, 0.0))
    tl.store(out + head * DIM + at, narrow(tl.sum(mixed * weights[:, None], 0) / total, out), at < DIM)


class TritonAttention:
    def __init__(
        self, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype, device: torch.device, invariant: bool
    ) -> None:
        self._spec, self._is_invariant = spec, invariant
        shape = (num_blocks, spec.kv_heads, BLOCK_SIZE, spec.head_dim)
        self._keys, self._values = lazy_zeros(shape, dtype, device), lazy_zeros(shape, dtype, device)

    def __call__(self, qkv: Tensor, batch: PagedBatch) -> Tensor:
        return self._attend(self._rotate_and_cache(qkv.contiguous(), batch), batch).flatten(1)

    def _rotate_and_cache(self, qkv: Tensor, batch: PagedBatch) -> Tensor:
        spec = self._spec
        queries = qkv.new_empty((len(qkv), spec.heads, spec.head_dim), dtype=self._keys.dtype)
        norms: tuple[Tensor | None, Tensor | None, float] = None, None, 0.0
        if spec.query_norm is not None and spec.key_norm is not None:
            norms = spec.query_norm.weight, spec.key_norm.weight, spec.query_norm.eps
        launch(
            rope_kernel,
            (len(qkv),),
            *(queries, self._keys, self._values, qkv, spec.rope, *norms),
            *(batch.positions, batch.slots, batch.block_table, batch.block_table.shape[1]),
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            HALF=spec.head_dim // 2,
            HEADS_TILE=tile(spec.heads),
            KV_TILE=tile(spec.kv_heads),
            HALF_TILE=tile(spec.head_dim // 2),
            num_warps=8,
        )
        return queries

    def _attend(self, queries: Tensor, batch: PagedBatch) -> Tensor:
        spec, out = self._spec, torch.empty_like(queries)
        group, dims = spec.heads // spec.kv_heads, {"DIM": spec.head_dim, "DIM_TILE": tile(spec.head_dim, 16)}
        longest = max(batch.query_bounds, default=0) * group
        is_wide = queries.itemsize == 4 or spec.head_dim > 128  # large tiles of these would spill
        rows = 16 if is_wide or (longest <= 16 and not self._is_invariant) else 64
        grid = len(batch.query_bounds) * tiles(longest, rows), spec.kv_heads
        worthwhile = tiles(min(batch.context_bound, spec.window), _KEYS_WORTH_A_SPLIT)
        splits = max(1, min(_MOST_SPLITS, worthwhile, _BUSY_PROGRAMS // max(1, math.prod(grid))))
        splits = 1 if self._is_invariant else splits

        outputs: tuple[Tensor, Tensor | None, Tensor | None] = out, None, None
        if splits > 1:
            parts = out.new_empty((len(out), spec.heads, splits, spec.head_dim), dtype=torch.float32)
            outputs = parts, parts.new_empty(parts.shape[:-1]), parts.new_empty(parts.shape[:-1])
        launch(
            attention_kernel,
            (*grid, splits),
            *(*outputs, queries, self._keys, self._values),
            *(batch.positions, batch.slots, batch.query_start, batch.block_table, batch.block_table.shape[1]),
            *(spec.window, math.log2(math.e) / math.sqrt(spec.head_dim), tiles(longest, rows)),
            **dims,
            GROUP=group,
            KV_HEADS=spec.kv_heads,
            ROWS=rows,
            KEYS=32 if is_wide or rows * spec.head_dim > 64 * 64 else 64,
            **unspilt(8 if queries.itemsize == 4 else 4),
            num_stages=2,
        )
        if splits > 1:
            launch(merge_kernel, (len(out) * spec.heads,), out, *outputs, splits, **dims, SPLITS_TILE=_MOST_SPLITS)
        return out

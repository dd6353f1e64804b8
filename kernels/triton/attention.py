"""Paged attention. One kernel serves decoding, verification and prefill, which differ only in their number of rows.

The key and value caches are [blocks, kv_heads, BLOCK_SIZE, head_dim]. Every length is read on the device.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.triton.arithmetic import INF, dot, downcast, program_id64
from surefoot.kernels.triton.launch import ceil_div, launch, no_spill_options, tile_size
from surefoot.kernels.types import AttentionSpec, PagedBatch

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_PROGRAMS_TO_FILL_A_GPU = 256  # about two for each multiprocessor of a large GPU
_MAX_SPLITS = 32
_MIN_KEYS_PER_SPLIT = 256


@triton.jit
def _norm_and_rotate(
    heads: tl.tensor,
    is_real: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Applies the RMS norm, if any, and RoPE. `heads` points to the first half of each head; both are returned."""
    low = tl.load(heads, is_real, 0.0)
    high = tl.load(heads + HALF, is_real, 0.0)
    if norm is not None:
        dims = tl.arange(0, HALF_TILE)[None, :]
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * tl.load(norm + dims, dims < HALF, 0.0)
        high *= scale * tl.load(norm + HALF + dims, dims < HALF, 0.0)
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
    block_table: tl.tensor,
    table_width: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> None:
    """Norms and rotates one token's queries and keys, and writes its keys and values to the cache.

    HALF is half of head_dim. A name that ends in _TILE is a size rounded up to a power of two.
    """
    token = program_id64(0)
    dims = tl.arange(0, HALF_TILE)[None, :]
    position = tl.load(positions + token)
    cos = tl.load(rope + position * 2 * HALF + dims, dims < HALF, 0.0)
    sin = tl.load(rope + position * 2 * HALF + HALF + dims, dims < HALF, 0.0)
    qkv += token * (HEADS + 2 * KV_HEADS) * 2 * HALF

    head = tl.arange(0, HEADS_TILE)[:, None]
    is_query = (head < HEADS) & (dims < HALF)
    query_in = qkv + head * 2 * HALF + dims
    query_low, query_high = _norm_and_rotate(query_in, is_query, cos, sin, query_norm, eps, HALF, HALF_TILE)
    query_out = queries + (token * HEADS + head) * 2 * HALF + dims
    tl.store(query_out, downcast(query_low, queries), is_query)
    tl.store(query_out + HALF, downcast(query_high, queries), is_query)

    kv_head = tl.arange(0, KV_TILE)[:, None]
    is_key = (kv_head < KV_HEADS) & (dims < HALF)
    key_in = qkv + (HEADS + kv_head) * 2 * HALF + dims
    key_low, key_high = _norm_and_rotate(key_in, is_key, cos, sin, key_norm, eps, HALF, HALF_TILE)
    value_low = tl.load(key_in + KV_HEADS * 2 * HALF, is_key, 0.0)
    value_high = tl.load(key_in + (2 * KV_HEADS + 1) * HALF, is_key, 0.0)
    # Zero times NaN is NaN, so a value that is not finite would reach queries that cannot see it. It is cached as
    # zero, and its key as NaN, which the causal mask does hide.
    is_low_finite = tl.abs(downcast(value_low, values).to(tl.float32)) < INF
    is_high_finite = tl.abs(downcast(value_high, values).to(tl.float32)) < INF
    key_low = tl.where(is_low_finite & is_high_finite, key_low, float("nan"))
    block = tl.load(block_table + tl.load(slots + token) * table_width + position // _BLOCK_SIZE)
    offsets = ((block * KV_HEADS + kv_head) * _BLOCK_SIZE + position % _BLOCK_SIZE) * 2 * HALF + dims
    tl.store(keys + offsets, downcast(key_low, keys), is_key)
    tl.store(keys + offsets + HALF, downcast(key_high, keys), is_key)
    tl.store(values + offsets, downcast(tl.where(is_low_finite, value_low, 0.0), values), is_key)
    tl.store(values + offsets + HALF, downcast(tl.where(is_high_finite, value_high, 0.0), values), is_key)


@triton.jit(do_not_specialize=["table_width", "window", "row_tiles"])
def attention_kernel(
    out: tl.tensor,
    split_maxima: tl.tensor,
    split_sums: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    query_start: tl.tensor,
    block_table: tl.tensor,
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
    """Flash attention from a tile of rows to one split of the keys, with an online softmax in base 2.

    A row is a token and one of the GROUP query heads that share a KV head. Without `split_maxima` there is one split,
    and `out` is final. Key tiles lie at fixed positions, and a tile that a row cannot see changes none of its bits. So
    with one split and one tile shape, a row does not depend on the rest of the batch.
    """
    seq_idx = tl.program_id(0) // row_tiles
    kv_head = tl.program_id(1)
    start = tl.load(query_start + seq_idx)
    end = tl.load(query_start + seq_idx + 1)
    first_row = tl.program_id(0) % row_tiles * ROWS
    if first_row >= (end - start) * GROUP:
        return
    rows = first_row + tl.arange(0, ROWS)
    dims = tl.arange(0, DIM_TILE)
    token = tl.minimum(start + rows // GROUP, end - 1)
    head = (token * KV_HEADS + kv_head) * GROUP + rows % GROUP  # an index into [tokens * heads]
    query = tl.load(queries + head[:, None] * DIM + dims[None, :], (dims < DIM)[None, :], 0.0)
    position = tl.load(positions + token).to(tl.int32)
    block_table += tl.load(slots + start) * table_width

    keys_start = tl.maximum(tl.min(position) - window + 1, 0) // KEYS * KEYS
    keys_end = tl.max(position) + 1
    split_size = tl.cdiv(tl.cdiv(keys_end - keys_start, KEYS), tl.num_programs(2)) * KEYS
    split_start = keys_start + tl.program_id(2) * split_size
    row_max = tl.full([ROWS], -INF, tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, DIM_TILE], tl.float32)
    for first in range(split_start, tl.minimum(split_start + split_size, keys_end), KEYS):
        key_pos = first + tl.arange(0, KEYS)
        block = tl.load(block_table + key_pos // _BLOCK_SIZE, key_pos < keys_end, 0)
        offsets = ((block * KV_HEADS + kv_head) * _BLOCK_SIZE + key_pos % _BLOCK_SIZE)[:, None] * DIM + dims[None, :]
        is_cached = (key_pos < keys_end)[:, None] & (dims < DIM)[None, :]
        scores = dot(query, tl.trans(tl.load(keys + offsets, is_cached, 0.0)), tl.zeros([ROWS, KEYS], tl.float32))
        distance = position[:, None] - key_pos[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores * scale, -INF)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        shift = tl.where(new_max == -INF, 0.0, new_max)
        probs = tl.exp2(scores - shift[:, None])
        rescale = tl.exp2(row_max - shift)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        acc = dot(downcast(probs, values), tl.load(values + offsets, is_cached, 0.0), acc * rescale[:, None])

    is_row = rows < (end - start) * GROUP
    if split_maxima is None:
        acc = acc / row_sum[:, None]
    else:
        head = head * tl.num_programs(2) + tl.program_id(2)
        tl.store(split_maxima + head, row_max, is_row)
        tl.store(split_sums + head, row_sum, is_row)
    tl.store(out + head[:, None] * DIM + dims[None, :], downcast(acc, out), is_row[:, None] & (dims < DIM)[None, :])


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    out: tl.tensor,
    split_outputs: tl.tensor,
    split_maxima: tl.tensor,
    split_sums: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    """Merges the splits' partial results for one head of one token."""
    head = program_id64(0)
    split = tl.arange(0, SPLITS_TILE)
    dims = tl.arange(0, DIM_TILE)
    index = head * splits + split
    is_split = split < splits
    maxima = tl.load(split_maxima + index, is_split, -INF)
    rescale = tl.exp2(maxima - tl.max(maxima))
    acc = tl.load(split_outputs + index[:, None] * DIM + dims[None, :], is_split[:, None] & (dims < DIM)[None, :], 0.0)
    total = tl.sum(rescale * tl.load(split_sums + index, is_split, 0.0))
    tl.store(out + head * DIM + dims, downcast(tl.sum(acc * rescale[:, None], 0) / total, out), dims < DIM)


class TritonAttention:
    """An `Attention` that splits the keys over several programs when the batch alone would not fill the GPU."""

    def __init__(
        self, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype, device: torch.device, batch_invariant: bool
    ) -> None:
        self._spec = spec
        self._batch_invariant = batch_invariant
        shape = (num_blocks, spec.kv_heads, BLOCK_SIZE, spec.head_dim)
        self._keys = lazy_zeros(shape, dtype, device)
        self._values = lazy_zeros(shape, dtype, device)

    def __call__(self, qkv: Tensor, batch: PagedBatch) -> Tensor:
        queries = self._rotate_and_cache(qkv.contiguous(), batch)
        return self._attend(queries, batch).flatten(1)

    def _rotate_and_cache(self, qkv: Tensor, batch: PagedBatch) -> Tensor:
        """Writes the keys and values to the cache, and returns the [tokens, heads, head_dim] queries."""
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
            HEADS_TILE=tile_size(spec.heads),
            KV_TILE=tile_size(spec.kv_heads),
            HALF_TILE=tile_size(spec.head_dim // 2),
            num_warps=8,
        )
        return queries

    def _num_splits(self, programs_per_split: int, context_bound: int) -> int:
        if self._batch_invariant:
            return 1
        worthwhile = ceil_div(min(context_bound, self._spec.window), _MIN_KEYS_PER_SPLIT)
        to_fill_the_gpu = _PROGRAMS_TO_FILL_A_GPU // max(1, programs_per_split)
        return max(1, min(_MAX_SPLITS, worthwhile, to_fill_the_gpu))

    def _attend(self, queries: Tensor, batch: PagedBatch) -> Tensor:
        spec = self._spec
        group = spec.heads // spec.kv_heads
        max_rows = max(batch.query_bounds, default=0) * group
        is_float32 = queries.dtype == torch.float32
        needs_small_tiles = is_float32 or spec.head_dim > 128  # large ones would spill registers
        row_tile = 16 if needs_small_tiles or (max_rows <= 16 and not self._batch_invariant) else 64
        key_tile = 32 if needs_small_tiles or row_tile * spec.head_dim > 64 * 64 else 64
        row_tiles = ceil_div(max_rows, row_tile)
        grid = len(batch.query_bounds) * row_tiles, spec.kv_heads
        splits = self._num_splits(math.prod(grid), batch.context_bound)
        scale = math.log2(math.e) / math.sqrt(spec.head_dim)
        dims = {"DIM": spec.head_dim, "DIM_TILE": tile_size(spec.head_dim, 16)}

        out = torch.empty_like(queries)
        results: tuple[Tensor, Tensor | None, Tensor | None] = out, None, None
        if splits > 1:  # each split's output, maximum and sum
            partial = out.new_empty((len(out), spec.heads, splits, spec.head_dim), dtype=torch.float32)
            results = partial, partial.new_empty(partial.shape[:-1]), partial.new_empty(partial.shape[:-1])
        launch(
            attention_kernel,
            (*grid, splits),
            *(*results, queries, self._keys, self._values),
            *(batch.positions, batch.slots, batch.query_start, batch.block_table, batch.block_table.shape[1]),
            *(spec.window, scale, row_tiles),
            **dims,
            GROUP=group,
            KV_HEADS=spec.kv_heads,
            ROWS=row_tile,
            KEYS=key_tile,
            **no_spill_options(8 if is_float32 else 4),
            num_stages=2,
        )
        if splits > 1:
            launch(merge_kernel, (len(out) * spec.heads,), out, *results, splits, **dims, SPLITS_TILE=_MAX_SPLITS)
        return out

"""RoPE, fused with the write to the KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.triton.arithmetic import INF, downcast, program_id64
from surefoot.kernels.triton.launch import launch, specializing, tile_size
from surefoot.kernels.types import AttentionSpec, PagedBatch

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)


@triton.jit
def _rms_scale(low: tl.tensor, high: tl.tensor, eps: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """[heads, 1]: what an RMS norm multiplies each head by, given its two halves."""
    return tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]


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
        scale = _rms_scale(low, high, eps, HALF)
        low *= scale * tl.load(norm + dims, dims < HALF, 0.0)
        high *= scale * tl.load(norm + HALF + dims, dims < HALF, 0.0)
    return low * cos - high * sin, high * cos + low * sin


@specializing("queries", "keys", "values", "qkv", "rope", "query_norm", "key_norm")
def rope_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    qkv: tl.tensor,
    rope: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    query_scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.tensor,
    HEADS: tl.constexpr,  # 0 if it only fills the cache
    GATE_HEADS: tl.constexpr,  # before the queries in a row of `qkv`
    KV_HEADS: tl.constexpr,  # 0 if another layer caches the keys and values
    NORMS_VALUES: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,  # those of the HALF that are rotated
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
    cos = tl.load(rope + position * 2 * PAIRS + dims, dims < PAIRS, 1.0)
    sin = tl.load(rope + position * 2 * PAIRS + PAIRS + dims, dims < PAIRS, 0.0)
    qkv += (token * (GATE_HEADS + HEADS + 2 * KV_HEADS) + GATE_HEADS) * 2 * HALF

    if HEADS > 0:
        head = tl.arange(0, HEADS_TILE)[:, None]
        is_query = (head < HEADS) & (dims < HALF)
        query_in = qkv + head * 2 * HALF + dims
        query_low, query_high = _norm_and_rotate(query_in, is_query, cos, sin, query_norm, eps, HALF, HALF_TILE)
        if query_scales is not None:
            query_scale = tl.load(query_scales + position)
            query_low *= query_scale
            query_high *= query_scale
        query_out = queries + (token * HEADS + head) * 2 * HALF + dims
        tl.store(query_out, downcast(query_low, queries), is_query)
        tl.store(query_out + HALF, downcast(query_high, queries), is_query)

    if KV_HEADS > 0:
        kv_head = tl.arange(0, KV_TILE)[:, None]
        is_key = (kv_head < KV_HEADS) & (dims < HALF)
        key_in = qkv + (HEADS + kv_head) * 2 * HALF + dims
        key_low, key_high = _norm_and_rotate(key_in, is_key, cos, sin, key_norm, eps, HALF, HALF_TILE)
        value_low = tl.load(key_in + KV_HEADS * 2 * HALF, is_key, 0.0)
        value_high = tl.load(key_in + (2 * KV_HEADS + 1) * HALF, is_key, 0.0)
        if NORMS_VALUES:
            value_scale = _rms_scale(value_low, value_high, eps, HALF)
            value_low *= value_scale
            value_high *= value_scale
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


def rotate_and_cache(spec: AttentionSpec, qkv: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch) -> Tensor:
    """Writes a pass's keys and values to the caches, and returns its [tokens, heads, head_dim] queries."""
    queries = qkv.new_empty((len(qkv), spec.heads, spec.head_dim), dtype=keys.dtype)
    norms = spec.query_norm, spec.key_norm
    norm_weights = [None if norm is None else norm.weight for norm in norms]
    eps = next((norm.eps for norm in norms if norm is not None), 0.0)
    gate_heads, _, kv_heads, _ = spec.input_heads
    table = batch.table(spec.uses_window_table)
    launch(
        rope_kernel,
        (len(qkv),),
        *(queries, keys, values, qkv, spec.rope, *norm_weights, eps, spec.query_scales),
        *(batch.positions, batch.slots, table, table.shape[1]),
        HEADS=spec.heads,
        GATE_HEADS=gate_heads,
        KV_HEADS=kv_heads,
        NORMS_VALUES=spec.norms_values and spec.key_norm is not None,
        HALF=spec.head_dim // 2,
        PAIRS=spec.rope.shape[1] // 2,
        HEADS_TILE=tile_size(spec.heads),
        KV_TILE=tile_size(spec.kv_heads),
        HALF_TILE=tile_size(spec.head_dim // 2),
        num_warps=8,
    )
    return queries

"""The model's layers in plain torch, on any device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.kernels.interface import AttentionSpec, Norm, PagedBatch, Projection
from surefoot.kernels.memory import lazy_zeros
from surefoot.kernels.paging import BLOCK_SIZE, blocks_for

_WIDENED_AT_ONCE = 1 << 20  # weights

_MOST_SCORES = 1 << 25  # at once; those of a whole prefill against a long context would take gigabytes


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)


def _project(x: Tensor, projection: Projection) -> Tensor:
    weight, bias = projection
    if x.device.type == "cpu" and weight.dtype != torch.float32:
        # Sums stay in float32, as in the compiled kernels. Widening a slice at a time keeps the copy in cache.
        slices = weight.split(max(1, _WIDENED_AT_ONCE // weight.shape[1]))
        y = torch.cat([functional.linear(x, part.float()) for part in slices], dim=1)
    else:
        y = functional.linear(x.to(weight.dtype), weight).float()
    return y if bias is None else y + bias


class ReferenceLinear:
    def __init__(self, projection: Projection, gate: Projection | None, device: torch.device) -> None:
        def placed(part: Projection) -> Projection:
            bias = None if part.bias is None else part.bias.to(device, torch.float32, copy=True)
            return Projection(part.weight.to(device, copy=True), bias)

        self._projection = placed(projection)
        self._gate = None if gate is None else placed(gate)

    def __call__(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        x = _normed(x, norm)
        y = _project(x, self._projection)
        if self._gate is not None:
            y = functional.silu(_project(x, self._gate)) * y
        return y if residual is None else y + residual

    def embed(self, ids: Tensor) -> Tensor:
        return self._projection.weight[ids].float()


def _rotated(x: Tensor, rope: Tensor) -> Tensor:
    cos, sin = rope[:, None].chunk(2, dim=-1)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class ReferenceAttention:
    def __init__(self, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype, device: torch.device) -> None:
        self._spec = spec
        shape = (num_blocks, BLOCK_SIZE, spec.kv_heads, spec.head_dim)
        self._keys, self._values = lazy_zeros(shape, dtype, device), lazy_zeros(shape, dtype, device)

    def __call__(self, qkv: Tensor, batch: PagedBatch) -> Tensor:
        spec = self._spec
        heads = qkv.unflatten(1, (-1, spec.head_dim))
        queries, keys, values = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        rope = spec.rope[batch.positions]
        queries = _rotated(_normed(queries, spec.query_norm), rope)
        keys = _rotated(_normed(keys, spec.key_norm), rope)

        place = batch.block_table[batch.slots, batch.positions // BLOCK_SIZE], batch.positions % BLOCK_SIZE
        self._keys[place] = keys.to(self._keys.dtype)
        self._values[place] = values.to(self._values.dtype)

        table = batch.block_table[:, : blocks_for(batch.context_bound)]
        tokens, most_rows = len(qkv), max(1, _MOST_SCORES // (spec.heads * max(1, batch.context_bound)))
        out = qkv.new_zeros((tokens + 1, spec.heads * spec.head_dim))  # the last row takes what is past a true end
        for start, end, bound in zip(batch.query_start, batch.query_start[1:], batch.query_bounds, strict=False):
            for rows in (start + torch.arange(bound, device=qkv.device)).split(most_rows):
                own = rows.clamp(max=end - 1)
                mixed = self._attend(queries[own], batch.positions[own], table[batch.slots[own[:1]]].flatten())
                out.index_copy_(0, torch.where(rows < end, rows, tokens), mixed)
        return out[:tokens]

    def _attend(self, queries: Tensor, positions: Tensor, blocks: Tensor) -> Tensor:
        spec = self._spec
        keys, values = (cache[blocks].flatten(0, 1).float() for cache in (self._keys, self._values))
        age = positions[:, None] - torch.arange(len(keys), device=keys.device)  # [queries, context]
        visible = (age >= 0) & (age < spec.window)
        scores = torch.einsum("qhgd,khd->hgqk", queries.unflatten(1, (spec.kv_heads, -1)), keys)
        weights = torch.where(visible, scores / math.sqrt(spec.head_dim), -math.inf).softmax(-1)
        # Zero times NaN is NaN, so a value that is not finite is taken out, and spoils only the queries that see it.
        finite = values.isfinite()
        spoilt = (visible & ~finite.flatten(1).all(1)).any(1, keepdim=True)
        mixed = torch.einsum("hgqk,khd->qhgd", weights, torch.where(finite, values, 0))
        return torch.where(spoilt, math.nan, mixed.flatten(1))

"""The model's layers in plain torch, on any device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.kernels.paging import BLOCK_SIZE, blocks_for
from surefoot.kernels.quantization import quantize
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.types import Attention, AttentionSpec, Layer, Masks, Norm, PagedBatch, Projection

_WIDENED_AT_ONCE = 1 << 20  # weights

_MOST_SCORES = 1 << 25  # at once; those of a whole prefill against a long context would take gigabytes


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)


class _Weight:
    def __init__(self, projection: Projection, device: torch.device) -> None:
        weight, bias, as_int8 = projection
        self._outputs, self._inputs = weight.shape
        self._bias = None if bias is None else bias.to(device, torch.float32, copy=True)
        self._stored = quantize(weight.to(device)) if as_int8 else weight.to(device, copy=True)

    def widened(self, rows: Tensor | slice) -> Tensor:
        stored = self._stored
        return stored[rows].float() if isinstance(stored, Tensor) else stored.widened(rows)[:, : self._inputs]

    def project(self, x: Tensor) -> Tensor:
        stored = self._stored
        if isinstance(stored, Tensor) and (not x.is_cpu or stored.dtype == torch.float32):
            y = functional.linear(x.to(stored.dtype), stored).float()
        else:
            # Sums stay in float32, as in the compiled kernels. Widening a slice at a time keeps the copy in cache.
            step = max(1, _WIDENED_AT_ONCE // self._inputs)
            parts = (self.widened(slice(first, first + step)) for first in range(0, self._outputs, step))
            y = torch.cat([functional.linear(x, part) for part in parts], dim=1)
        return y if self._bias is None else y + self._bias


class ReferenceLinear:
    def __init__(self, projection: Projection, gate: Projection | None, device: torch.device) -> None:
        self._weight, self._gate = _Weight(projection, device), None if gate is None else _Weight(gate, device)

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, wanted: Masks | None = None
    ) -> Tensor:
        x = _normed(x, norm)
        y = self._weight.project(x)
        if self._gate is not None:
            y = functional.silu(self._gate.project(x)) * y
        return y if residual is None else y + residual

    def embed(self, ids: Tensor) -> Tensor:
        return self._weight.widened(ids).contiguous()


class ReferenceStack:
    def __init__(self, layers: Sequence[Layer], attentions: Sequence[Attention]) -> None:
        self._pairs = list(zip(layers, attentions, strict=True))

    def __call__(self, x: Tensor, batch: PagedBatch, first: int, end: int) -> Tensor:
        for layer, attention in self._pairs[first:end]:
            x = layer.forward(x, x, attention, batch)
        return x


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

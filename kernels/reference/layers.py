"""Linear layers and paged attention, in plain torch."""

import copy
import math

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.kernels.paging import BLOCK_SIZE, blocks_for
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.types import Activation, Attention, AttentionSpec, Masks, Norm, PagedBatch
from surefoot.kernels.weights import LinearWeight, to_dense

_CHUNK_WEIGHTS = 1 << 20  # converted to float32 at a time, so that the copy stays in cache
_CHUNK_SCORES = 1 << 25  # attention scores at a time; those of a whole prefill over a long context would take gigabytes


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    """Applies the norm, if there is one, to the last dimension."""
    return x if norm is None else functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)


def apply_gate(gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    slope, cubic, limit, offset = activation
    gates = gates.clamp(max=limit)
    return gates * torch.sigmoid(gates * (slope + cubic * gates * gates)) * (values.clamp(-limit, limit) + offset)


class _Projection:
    """A copy of one matrix and its bias on the device."""

    def __init__(self, weight: LinearWeight, device: torch.device) -> None:
        self._matrix = weight.matrix.to(device, copy=True)
        self._bias = None if weight.bias is None else weight.bias.to(device, torch.float32, copy=True)

    def float_rows(self, rows: Tensor | slice) -> Tensor:
        return to_dense(self._matrix[rows]).float()

    def __call__(self, x: Tensor) -> Tensor:
        matrix = self._matrix
        if isinstance(matrix, Tensor) and (not x.is_cpu or matrix.dtype == torch.float32):
            y = functional.linear(x.to(matrix.dtype), matrix).float()
        else:  # multiplies in float32, as the compiled CPU kernels do
            outputs, inputs = matrix.shape
            chunk_rows = max(1, _CHUNK_WEIGHTS // inputs)
            chunks = (self.float_rows(slice(start, start + chunk_rows)) for start in range(0, outputs, chunk_rows))
            y = torch.cat([functional.linear(x, chunk) for chunk in chunks], dim=1)
        return y if self._bias is None else y + self._bias


class ReferenceLinear:
    """A `Linear` that computes every output, wanted or not."""

    def __init__(
        self, weight: LinearWeight, gate: LinearWeight | None, activation: Activation, device: torch.device
    ) -> None:
        self._activation = activation
        self._projection = _Projection(weight, device)
        self._gate = None if gate is None else _Projection(gate, device)

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, wanted: Masks | None = None
    ) -> Tensor:
        x = rms_norm(x, norm)
        y = self._projection(x)
        if self._gate is not None:
            y = apply_gate(self._gate(x), y, self._activation)
        return y if residual is None else y + residual

    def embed(self, ids: Tensor) -> Tensor:
        return self._projection.float_rows(ids).contiguous()


def _apply_rope(x: Tensor, rope: Tensor) -> Tensor:
    """Rotates [tokens, heads, head_dim] by [tokens, 2 pairs] cosines and sines. Dimension i pairs with i + half."""
    first, second = x.chunk(2, dim=-1)
    cos, sin = rope[:, None].chunk(2, dim=-1)
    unrotated = (0, first.shape[-1] - cos.shape[-1])
    cos = functional.pad(cos, unrotated, value=1)
    sin = functional.pad(sin, unrotated, value=0)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class ReferenceAttention:
    """An `Attention` that gathers each sequence's blocks, and attends to them densely."""

    def __init__(self, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype, device: torch.device) -> None:
        self._spec = spec
        shape = (num_blocks, BLOCK_SIZE, spec.kv_heads, spec.head_dim)
        self._keys = lazy_zeros(shape, dtype, device)
        self._values = lazy_zeros(shape, dtype, device)

    def sharing_cache(self, spec: AttentionSpec) -> Attention:
        reader = copy.copy(self)
        reader._spec = spec
        return reader

    def __call__(self, qkv: Tensor, batch: PagedBatch) -> Tensor:
        spec = self._spec
        gates, queries, keys, values = qkv.unflatten(1, (-1, spec.head_dim)).split(spec.input_heads, dim=1)
        rope = spec.rope[batch.positions]
        queries = _apply_rope(rms_norm(queries, spec.query_norm), rope)
        if spec.query_scales is not None:
            queries = queries * spec.query_scales[batch.positions, None, None]
        if not spec.reuses_kv:
            self._cache(_apply_rope(rms_norm(keys, spec.key_norm), rope), values, batch)
        if not spec.heads:
            return queries.flatten(1)
        block_table = batch.table(spec.uses_window_table)[:, : blocks_for(batch.context_bound)]
        num_tokens = len(qkv)
        chunk_rows = max(1, _CHUNK_SCORES // (spec.heads * max(1, batch.context_bound)))
        # The host knows only a bound on each sequence's rows. Those past its true end are written to an extra row.
        out = qkv.new_zeros((num_tokens + 1, spec.heads * spec.head_dim))
        for start, end, bound in zip(batch.query_start, batch.query_start[1:], batch.query_bounds, strict=False):
            for rows in (start + torch.arange(bound, device=qkv.device)).split(chunk_rows):
                clamped = rows.clamp(max=end - 1)
                blocks = block_table[batch.slots[clamped[:1]]].flatten()
                last_seen = batch.positions[clamped if spec.is_causal else end[None] - 1]
                attended = self._attend(queries[clamped], batch.positions[clamped], last_seen, blocks)
                out.index_copy_(0, torch.where(rows < end, rows, num_tokens), attended)
        return out[:num_tokens] * gates.flatten(1).sigmoid() if spec.has_output_gate else out[:num_tokens]

    def _cache(self, keys: Tensor, values: Tensor, batch: PagedBatch) -> None:
        spec = self._spec
        if spec.norms_values and spec.key_norm is not None:
            values = functional.rms_norm(values, [spec.head_dim], eps=spec.key_norm.eps)
        blocks = batch.table(spec.uses_window_table)[batch.slots, batch.positions // BLOCK_SIZE]
        offsets = batch.positions % BLOCK_SIZE
        self._keys[blocks, offsets] = keys.to(self._keys.dtype)
        self._values[blocks, offsets] = values.to(self._values.dtype)

    def _attend(self, queries: Tensor, positions: Tensor, last_seen: Tensor, blocks: Tensor) -> Tensor:
        """Attends from some queries of one sequence to its blocks, up to the positions `last_seen`."""
        spec = self._spec
        keys = self._keys[blocks].flatten(0, 1).float()  # [context, kv_heads, head_dim]
        values = self._values[blocks].flatten(0, 1).float()
        key_positions = torch.arange(len(keys), device=keys.device)
        is_in_window = positions[:, None] - key_positions < spec.window
        visible = is_in_window & (key_positions <= last_seen[:, None])  # [queries, context]
        scores = torch.einsum("qhgd,khd->hgqk", queries.unflatten(1, (spec.kv_heads, -1)), keys)
        scores = scores * spec.score_scale
        if spec.soft_cap is not None:
            scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
        scores = torch.where(visible, scores, -math.inf)
        if spec.sinks is not None:
            sinks = spec.sinks.view(spec.kv_heads, -1, 1, 1).expand(-1, -1, len(queries), 1)
            scores = torch.cat([scores, sinks], dim=-1)
        probs = scores.softmax(-1)[..., : len(keys)]
        # Zero times NaN is NaN, so a value that is not finite would reach queries that cannot see it. It is replaced
        # by zero, and the queries that do see it are set to NaN.
        finite = values.isfinite()
        sees_fault = (visible & ~finite.flatten(1).all(1)).any(1, keepdim=True)
        attended = torch.einsum("hgqk,khd->qhgd", probs, torch.where(finite, values, 0))
        return torch.where(sees_fault, math.nan, attended.flatten(1))

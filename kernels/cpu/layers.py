"""The model's layers on the compiled kernels. src/api.h gives the layouts."""

import ctypes

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.kernels.cpu.bindings import (
    DTYPE_CODES,
    LAP,
    PANEL,
    AttentionStruct,
    BatchStruct,
    MatrixStruct,
    address,
    check,
)
from surefoot.kernels.interface import AttentionSpec, Norm, PagedBatch, Projection
from surefoot.kernels.memory import lazy_zeros, weight_buffer

CPU = torch.device("cpu")


def _in_panel_order(parts: list[Tensor]) -> Tensor:
    """[outputs, n] parts -> [panels, PANEL, n], each panel shared equally among the parts and padded with zeros."""
    share = PANEL // len(parts)
    missing = -len(parts[0]) % share
    groups = [
        (functional.pad(part, (0, 0, 0, missing)) if missing else part).unflatten(0, (-1, share)) for part in parts
    ]
    return torch.cat(groups, dim=1) if len(groups) > 1 else groups[0].contiguous()


class CpuLinear:
    def __init__(self, library: ctypes.CDLL, projection: Projection, gate: Projection | None) -> None:
        self._library = library
        self._outputs, self._inputs = projection.weight.shape
        parts = [projection] if gate is None else [gate, projection]
        weight = _in_panel_order([part.weight for part in parts])
        dtype, code = weight.dtype, DTYPE_CODES[weight.dtype]
        self._panels = weight_buffer((len(weight) * -(-self._inputs // LAP), LAP * PANEL), dtype)
        panels = address(self._panels, dtype)
        biases = [part.bias.to(torch.float32, copy=True)[:, None] for part in parts if part.bias is not None]
        self._bias = _in_panel_order(biases) if biases else None
        self._matrix = ctypes.pointer(
            MatrixStruct(panels, address(self._bias), len(weight), self._inputs, self._outputs, code, gate is not None)
        )
        library.sf_pack(self._matrix, address(weight, dtype), torch.get_num_threads())

    def __call__(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        out = x.new_empty((rows, self._outputs))
        weight, eps = (None, 0.0) if norm is None else norm
        threads = torch.get_num_threads()
        check(
            self._library.sf_linear(
                out.data_ptr(), address(x), rows, self._matrix, address(weight), eps, address(residual), threads
            )
        )
        return out

    def embed(self, ids: Tensor) -> Tensor:
        out = torch.empty((len(ids), self._inputs), dtype=torch.float32)
        self._library.sf_embed(out.data_ptr(), self._matrix, address(ids, torch.int64), len(ids))
        return out


class CpuAttention:
    def __init__(self, library: ctypes.CDLL, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype) -> None:
        self._library = library
        self._spec = spec
        value_panels = -(-spec.head_dim // PANEL)
        self._keys = lazy_zeros((num_blocks, spec.kv_heads, spec.head_dim, PANEL), dtype, CPU)
        self._values = lazy_zeros((num_blocks, spec.kv_heads, value_panels, PANEL, PANEL), dtype, CPU)
        layer = AttentionStruct(
            keys=self._keys.data_ptr(),
            values=self._values.data_ptr(),
            rope=address(spec.rope),
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            window=spec.window,
            dtype=DTYPE_CODES[dtype],
        )
        if spec.query_norm is not None and spec.key_norm is not None:
            layer.query_norm, layer.key_norm = address(spec.query_norm.weight), address(spec.key_norm.weight)
            layer.norm_eps = spec.query_norm.eps
        self._layer = ctypes.pointer(layer)

    def __call__(self, qkv: Tensor, batch: PagedBatch) -> Tensor:
        tokens = qkv.shape[0]
        out = qkv.new_empty((tokens, self._spec.heads * self._spec.head_dim))
        layout = BatchStruct(
            address(batch.positions, torch.int64),
            address(batch.slots, torch.int64),
            address(batch.query_start, torch.int64),
            address(batch.block_table, torch.int64),
            tokens,
            len(batch.query_bounds),
            batch.block_table.shape[1],
        )
        threads = torch.get_num_threads()
        check(self._library.sf_attend(out.data_ptr(), address(qkv), self._layer, ctypes.byref(layout), threads))
        return out

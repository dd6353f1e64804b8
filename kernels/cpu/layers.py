"""Paged attention and the loop over ops, on the compiled kernels. src/api.h gives the layouts."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.kernels.cpu.bindings import (
    ATTENTION_OP_CODE,
    DTYPE_CODES,
    LINEAR_OP_CODE,
    AttentionStruct,
    BatchStruct,
    MatrixStruct,
    OpStruct,
    address,
    check_status,
)
from surefoot.kernels.cpu.linear import CpuLinear
from surefoot.kernels.mixed import StackedLinear
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.types import AttentionOp, AttentionSpec, Linear, Op, PagedBatch

CPU = torch.device("cpu")


def _batch_struct(batch: PagedBatch, num_tokens: int) -> BatchStruct:
    return BatchStruct(
        address(batch.positions, torch.int64),
        address(batch.slots, torch.int64),
        address(batch.query_start, torch.int64),
        address(batch.block_table, torch.int64),
        num_tokens,
        len(batch.query_bounds),
        batch.block_table.shape[1],
    )


class CpuAttention:
    """An `Attention` whose values are cached in square tiles, so their head_dim is padded to whole tiles."""

    def __init__(self, library: ctypes.CDLL, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype) -> None:
        self._library = library
        self._spec = spec
        value_tiles = -(-spec.head_dim // BLOCK_SIZE)
        self._keys = lazy_zeros((num_blocks, spec.kv_heads, spec.head_dim, BLOCK_SIZE), dtype, CPU)
        self._values = lazy_zeros((num_blocks, spec.kv_heads, value_tiles, BLOCK_SIZE, BLOCK_SIZE), dtype, CPU)
        self.struct = AttentionStruct(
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
            self.struct.query_norm = address(spec.query_norm.weight)
            self.struct.key_norm = address(spec.key_norm.weight)
            self.struct.norm_eps = spec.query_norm.eps
        self.pointer = ctypes.pointer(self.struct)

    def __call__(self, qkv: Tensor, batch: PagedBatch) -> Tensor:
        num_tokens = qkv.shape[0]
        out = qkv.new_empty((num_tokens, self._spec.heads * self._spec.head_dim))
        status = self._library.sf_attend(
            out.data_ptr(),
            address(qkv),
            self.pointer,
            ctypes.byref(_batch_struct(batch, num_tokens)),
            torch.get_num_threads(),
        )
        check_status(status)
        return out


def _parts(linear: Linear) -> Sequence[Linear]:
    return linear.parts if isinstance(linear, StackedLinear) else [linear]


def _op_struct(op: Op) -> OpStruct:
    if isinstance(op, AttentionOp):
        assert isinstance(op.attention, CpuAttention)
        return OpStruct(kind=ATTENTION_OP_CODE, attention=op.attention.pointer)
    matrices = [part.struct for part in _parts(op.linear) if isinstance(part, CpuLinear)]
    return OpStruct(
        kind=LINEAR_OP_CODE,
        matrices=(MatrixStruct * len(matrices))(*matrices),
        num_matrices=len(matrices),
        norm=address(op.norm.weight) if op.norm else None,
        norm_eps=op.norm.eps if op.norm else 0.0,
        adds_residual=op.adds_residual,
    )


class CpuOpList:
    """An `OpList` that runs in one C call. In a small model, calling the ops from Python takes as long as they do."""

    def __init__(self, library: ctypes.CDLL, ops: Sequence[Op]) -> None:
        self._library = library
        self._ops = list(ops)  # owns the memory that the structs point to
        self._structs = (OpStruct * len(ops))(*map(_op_struct, ops))

    @staticmethod
    def can_run(op: Op) -> bool:
        """False for an op that has Python in it, such as the all-reduce of tensor parallelism."""
        if isinstance(op, AttentionOp):
            return isinstance(op.attention, CpuAttention)
        return all(isinstance(part, CpuLinear) for part in _parts(op.linear))

    def __call__(self, x: Tensor, residual: Tensor, batch: PagedBatch, start: int, end: int) -> Tensor:
        out = residual.clone()
        status = self._library.sf_run_ops(
            address(out),
            address(x),
            ctypes.byref(self._structs, start * ctypes.sizeof(OpStruct)),
            end - start,
            ctypes.byref(_batch_struct(batch, x.shape[0])),
            torch.get_num_threads(),
        )
        check_status(status)
        return out

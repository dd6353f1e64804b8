"""Linear layers, paged attention and the loop over ops, on the compiled kernels. src/api.h gives the layouts."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.kernels.cpu.bindings import (
    ATTENTION_OP_CODE,
    BFLOAT16_PAIRS_CODE,
    DTYPE_CODES,
    LINEAR_OP_CODE,
    QUANT_CODES,
    AttentionStruct,
    BatchStruct,
    MatrixStruct,
    OpStruct,
    address,
    check_status,
)
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.quantization import QuantizedMatrix
from surefoot.kernels.runtime.memory import lazy_zeros, weight_buffer
from surefoot.kernels.types import AttentionOp, AttentionSpec, Masks, Norm, Op, PagedBatch
from surefoot.kernels.weights import LinearWeight, Matrix, concat_biases

CPU = torch.device("cpu")


def _addresses(tensors: Sequence[Tensor]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(tensors))(*(address(tensor, tensors[0].dtype) for tensor in tensors))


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


def _storage_code(matrix: Matrix, use_bfloat16_pairs: bool) -> int:
    """The sf_dtype that a matrix is packed as."""
    if isinstance(matrix, QuantizedMatrix):
        return QUANT_CODES[matrix.spec]
    if use_bfloat16_pairs and matrix.dtype == torch.bfloat16:
        return BFLOAT16_PAIRS_CODE
    return DTYPE_CODES[matrix.dtype]


class CpuLinear:
    """A `Linear` whose weights are packed into panels. `use_bfloat16_pairs` needs a processor with AVX512-BF16."""

    def __init__(
        self, library: ctypes.CDLL, weight: LinearWeight, gate: LinearWeight | None, use_bfloat16_pairs: bool
    ) -> None:
        parts = [weight] if gate is None else [gate, weight]
        self._library = library
        self._outputs = weight.outputs
        self._inputs = weight.inputs
        self._bias = concat_biases(parts)
        self.struct = MatrixStruct(
            bias=address(self._bias),
            inputs=self._inputs,
            outputs=self._outputs,
            dtype=_storage_code(weight.matrix, use_bfloat16_pairs),
            gated=gate is not None,
        )
        self.pointer = ctypes.pointer(self.struct)
        self._panels = weight_buffer((library.sf_packed_bytes(self.pointer),), torch.uint8)
        self.struct.panels = self._panels.data_ptr()
        self._pack([part.matrix for part in parts], use_bfloat16_pairs)

    def _pack(self, matrices: Sequence[Matrix], use_bfloat16_pairs: bool) -> None:
        values: list[Tensor] = []
        scales: list[Tensor] = []
        for matrix in matrices:
            if _storage_code(matrix, use_bfloat16_pairs) != self.struct.dtype:
                raise TypeError("a CPU kernel needs a gate in the format of the matrix that it gates")
            if isinstance(matrix, QuantizedMatrix):
                values.append(matrix.integers.contiguous())
                scales.append(matrix.scales.contiguous())
            elif self.struct.dtype == BFLOAT16_PAIRS_CODE and self._inputs % 2:
                values.append(pad(matrix.contiguous(), (0, 1)))
            else:
                values.append(matrix.contiguous())
        self._library.sf_pack(self.pointer, _addresses(values), _addresses(scales), torch.get_num_threads())

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, wanted: Masks | None = None
    ) -> Tensor:
        rows = x.shape[0]
        out = x.new_empty((rows, self._outputs))
        status = self._library.sf_linear(
            out.data_ptr(),
            address(x),
            rows,
            self.pointer,
            address(norm.weight) if norm else None,
            norm.eps if norm else 0.0,
            address(residual),
            address(wanted.words, torch.int32) if wanted else None,
            address(wanted.rows, torch.int64) if wanted else None,
            torch.get_num_threads(),
        )
        check_status(status)
        return out

    def embed(self, ids: Tensor) -> Tensor:
        out = torch.empty((len(ids), self._inputs), dtype=torch.float32)
        self._library.sf_embed(out.data_ptr(), self.pointer, address(ids, torch.int64), len(ids))
        return out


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


def _op_struct(op: Op) -> OpStruct:
    if isinstance(op, AttentionOp):
        assert isinstance(op.attention, CpuAttention)
        return OpStruct(kind=ATTENTION_OP_CODE, attention=op.attention.pointer)
    assert isinstance(op.linear, CpuLinear)
    return OpStruct(
        kind=LINEAR_OP_CODE,
        matrix=op.linear.pointer,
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
        return isinstance(op.linear, CpuLinear)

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

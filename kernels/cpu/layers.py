"""The model's layers on the compiled kernels. src/api.h gives the layouts."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.kernels.cpu.bindings import (
    DTYPE_CODES,
    PAIRS_CODE,
    AttentionStruct,
    BatchStruct,
    LayerStruct,
    MatrixStruct,
    address,
    check,
)
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.quantization import quantize
from surefoot.kernels.runtime.memory import lazy_zeros, weight_buffer
from surefoot.kernels.types import Attention, AttentionSpec, Layer, Masks, Norm, PagedBatch, Projection

CPU = torch.device("cpu")


def _addresses(tensors: Sequence[Tensor]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(tensors))(*(address(tensor, tensors[0].dtype) for tensor in tensors))


def _layout(batch: PagedBatch, tokens: int) -> BatchStruct:
    return BatchStruct(
        address(batch.positions, torch.int64),
        address(batch.slots, torch.int64),
        address(batch.query_start, torch.int64),
        address(batch.block_table, torch.int64),
        tokens,
        len(batch.query_bounds),
        batch.block_table.shape[1],
    )


class CpuLinear:
    def __init__(self, library: ctypes.CDLL, projection: Projection, gate: Projection | None, in_pairs: bool) -> None:
        self._library = library
        self._outputs, self._inputs = projection.weight.shape
        parts = [projection] if gate is None else [gate, projection]
        weights, scales = [part.weight.contiguous() for part in parts], list[Tensor]()
        if projection.as_int8:
            weights, scales = map(list, zip(*map(quantize, weights), strict=True))
        self._bias = None
        if any(part.bias is not None for part in parts):
            self._bias = torch.stack([torch.zeros(self._outputs) if p.bias is None else p.bias.float() for p in parts])
        code = DTYPE_CODES[weights[0].dtype]
        if in_pairs and weights[0].dtype == torch.bfloat16:
            weights, code = [pad(w, (0, 1)) if self._inputs % 2 else w for w in weights], PAIRS_CODE
        self.struct = MatrixStruct(None, address(self._bias), self._inputs, self._outputs, code, gate is not None)
        self._matrix = ctypes.pointer(self.struct)
        self._panels = weight_buffer((library.sf_packed_bytes(self._matrix),), torch.uint8)
        self.struct.panels = self._panels.data_ptr()
        library.sf_pack(self._matrix, _addresses(weights), _addresses(scales), torch.get_num_threads())

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, wanted: Masks | None = None
    ) -> Tensor:
        rows = x.shape[0]
        out = x.new_empty((rows, self._outputs))
        weight, eps = (None, 0.0) if norm is None else norm
        masks = (address(wanted.words, torch.int32), address(wanted.rows, torch.int64)) if wanted else (None, None)
        operands = address(x), rows, self._matrix, address(weight), eps, address(residual)
        check(self._library.sf_linear(out.data_ptr(), *operands, *masks, torch.get_num_threads()))
        return out

    def embed(self, ids: Tensor) -> Tensor:
        out = torch.empty((len(ids), self._inputs), dtype=torch.float32)
        self._library.sf_embed(out.data_ptr(), self._matrix, address(ids, torch.int64), len(ids))
        return out


class CpuAttention:
    def __init__(self, library: ctypes.CDLL, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype) -> None:
        self._library = library
        self._spec = spec
        value_sheets = -(-spec.head_dim // BLOCK_SIZE)
        self._keys = lazy_zeros((num_blocks, spec.kv_heads, spec.head_dim, BLOCK_SIZE), dtype, CPU)
        self._values = lazy_zeros((num_blocks, spec.kv_heads, value_sheets, BLOCK_SIZE, BLOCK_SIZE), dtype, CPU)
        self.struct = layer = AttentionStruct(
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
        layout, threads = ctypes.byref(_layout(batch, tokens)), torch.get_num_threads()
        check(self._library.sf_attend(out.data_ptr(), address(qkv), self._layer, layout, threads))
        return out


class CpuStack:
    """The loop over layers is in C. A small model's layer takes about as long as five calls from Python do."""

    def __init__(self, library: ctypes.CDLL, layers: Sequence[Layer], attentions: Sequence[Attention]) -> None:
        self._library, self._owners = library, (layers, attentions)
        self._structs = (LayerStruct * len(layers))()
        for struct, layer, attention in zip(self._structs, layers, attentions, strict=True):
            for name in ("qkv", "attention_out", "gated_up", "down"):
                setattr(struct, name, ctypes.pointer(getattr(layer, name).struct))
            assert isinstance(attention, CpuAttention)
            struct.attention = ctypes.pointer(attention.struct)
            struct.mlp_norm, struct.mlp_eps = address(layer.mlp_norm.weight), layer.mlp_norm.eps
            if (norm := layer.attention_norm) is not None:
                struct.attention_norm, struct.attention_eps = address(norm.weight), norm.eps

    def __call__(self, x: Tensor, batch: PagedBatch, first: int, end: int) -> Tensor:
        out, layers = x.clone(), ctypes.byref(self._structs, first * ctypes.sizeof(LayerStruct))
        layout, threads = ctypes.byref(_layout(batch, x.shape[0])), torch.get_num_threads()
        check(self._library.sf_run_layers(address(out), layers, end - first, layout, threads))
        return out

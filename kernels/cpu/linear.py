"""Linear layers on the compiled kernels. src/gemm.h and src/quant.h give the layouts of their weights."""

import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.kernels.cpu.bindings import (
    BFLOAT16_PAIRS_CODE,
    DTYPE_CODES,
    INT8_CODE,
    OFFSET_CODES,
    QUANTIZED_CODE,
    ActivationStruct,
    MatrixStruct,
    QuantStruct,
    address,
    check_status,
)
from surefoot.kernels.quantization import INT8, QuantizedMatrix, QuantSpec
from surefoot.kernels.runtime.memory import weight_buffer
from surefoot.kernels.types import SILU, Activation, Masks, Norm
from surefoot.kernels.weights import LinearWeight, Matrix, concat_biases

_MAX_NARROW_BYTE = 63  # a wider range of values is unpacked with its sign, and takes a slower micro-kernel
_MAX_UNCENTERED_BYTE = 15  # a group's sum of larger ones would overflow 16 bits


class _Pointers:
    """The addresses of contiguous copies of some tensors, as a C array. A missing tensor is NULL."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._tensors = [None if tensor is None else tensor.contiguous() for tensor in tensors]
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in self._tensors]
        self._as_parameter_ = (ctypes.c_void_p * len(addresses))(*addresses)  # what ctypes passes


def _storage_code(matrix: Matrix, use_bfloat16_pairs: bool) -> int:
    """The sf_dtype that a matrix is packed as."""
    if isinstance(matrix, QuantizedMatrix):
        return INT8_CODE if matrix.spec == INT8 else QUANTIZED_CODE
    if use_bfloat16_pairs and matrix.dtype == torch.bfloat16:
        return BFLOAT16_PAIRS_CODE
    return DTYPE_CODES[matrix.dtype]


def quant_struct(spec: QuantSpec) -> QuantStruct:
    """Describes a format to C, with how its integers are unpacked to bytes."""
    values = spec.levels or range(spec.min_integer, spec.min_integer + 2**spec.bits)
    span = max(values) - min(values)
    is_wide = span > _MAX_NARROW_BYTE
    zero = 0 if is_wide else -min(values)
    needs_center = not is_wide and (zero != 0 or span > _MAX_UNCENTERED_BYTE)
    return QuantStruct(
        bits=spec.bits,
        min_integer=spec.min_integer,
        group_size=spec.group_size,
        groups_per_block=spec.groups_per_block,
        scale_dtype=DTYPE_CODES[spec.scale_dtype],
        offset=OFFSET_CODES[spec.offset],
        is_float8=spec.is_float8,
        is_wide=is_wide,
        zero=zero,
        center=(span + 1) // 2 if needs_center else 0,
        has_levels=spec.levels is not None,
        levels=tuple(level + zero for level in spec.levels or ()),
    )


class CpuLinear:
    """A `Linear` whose weights are packed into panels. `use_bfloat16_pairs` needs a processor with AVX512-BF16."""

    def __init__(
        self,
        library: ctypes.CDLL,
        weight: LinearWeight,
        gate: LinearWeight | None,
        use_bfloat16_pairs: bool,
        activation: Activation = SILU,
        allocate: Callable[[int], Tensor] | None = None,
    ) -> None:
        """`allocate` returns that many bytes of zeros for the panels. By default they get a buffer of their own."""
        if gate is not None and gate.format != weight.format:
            raise TypeError("a CPU kernel needs a gate in the format of the matrix that it gates")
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
            activation=ActivationStruct(*activation),
        )
        if isinstance(weight.matrix, QuantizedMatrix):
            self.struct.quant = quant_struct(weight.matrix.spec)
        self.pointer = ctypes.pointer(self.struct)
        num_bytes = library.sf_packed_bytes(self.pointer)
        self._panels = allocate(num_bytes) if allocate else weight_buffer((num_bytes,), torch.uint8)
        self.struct.panels = self._panels.data_ptr()
        self._pack([part.matrix for part in parts])

    def _pack(self, matrices: Sequence[Matrix]) -> None:
        threads = torch.get_num_threads()
        dense = [matrix for matrix in matrices if isinstance(matrix, Tensor)]
        quantized = [matrix for matrix in matrices if isinstance(matrix, QuantizedMatrix)]
        for matrix in quantized:
            matrix.check()  # C trusts the shapes and dtypes
        if self.struct.dtype == QUANTIZED_CODE:
            sources = [(m.integers, m.scales, m.offsets, m.sub_scales, m.sub_offsets) for m in quantized]
            tensors = [tensor for source in sources for tensor in source]
            self._library.sf_pack_quantized(self.pointer, _Pointers(tensors), threads)
        elif self.struct.dtype == INT8_CODE:
            integers = _Pointers([matrix.integers for matrix in quantized])
            scales = _Pointers([matrix.scales for matrix in quantized])
            self._library.sf_pack(self.pointer, integers, scales, threads)
        else:
            if self.struct.dtype == BFLOAT16_PAIRS_CODE and self._inputs % 2:
                dense = [pad(matrix, (0, 1)) for matrix in dense]
            self._library.sf_pack(self.pointer, _Pointers(dense), None, threads)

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

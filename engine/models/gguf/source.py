"""A GGUF file's tensors as a `WeightSource`."""

import math

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from surefoot.engine.models.gguf.blocks import BLOCK_TYPES, unpack_matrix
from surefoot.engine.models.gguf.families.base import GGUFFamily
from surefoot.engine.models.gguf.families.parts import Part
from surefoot.engine.models.gguf.families.registry import read_family
from surefoot.engine.models.gguf.header import Header, StoredTensor, unknown_type_error
from surefoot.engine.models.weights.source import WeightSource
from surefoot.kernels.quantization import Offset
from surefoot.kernels.weights import Matrix

_FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
# The gguf package can dequantize these, and they have no `QuantSpec`.
_EXPANDED_TYPES = {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0", "NVFP4"}
_F16_EXPONENT = 0x7C00  # all ones in an infinity or a NaN
_CHUNK_WEIGHTS = 1 << 20  # expanded at a time


class GGUFSource(WeightSource):
    """Reads each tensor by its own type. It is mapped only while it is unpacked, so the file is never resident."""

    mismatch_advice = "download it again"

    def __init__(self, model_name: str, header: Header, family: GGUFFamily | None = None) -> None:
        """By default the tensors are those of the model that the file holds. A head gives its own `family`."""
        self.family = family or read_family(header)
        super().__init__(model_name, self.family.parts)
        self._header = header
        self._tensors = self.family.tensors
        for name, tensor in self._tensors.items():
            if not (tensor.type in _FLOAT_TYPES or tensor.type in BLOCK_TYPES or tensor.type.name in _EXPANDED_TYPES):
                raise unknown_type_error(tensor.path, name, tensor.type.name)
        stacked_names = {part.stored_name for part in self.family.parts.values() if part.expert is not None}
        matrix_types = set()
        for name, tensor in self._tensors.items():
            rank = len(tensor.shape) - (name in stacked_names)
            if rank > 2 or (rank == 1 and tensor.type not in _FLOAT_TYPES):
                raise header.metadata.unsupported_error(f"{name!r} as {tensor.type.name} {list(tensor.shape)}")
            if rank == 2:
                matrix_types.add(tensor.type)
        self.dtype = _model_dtype(matrix_types, self.family.overflows_float16)
        """The type of the KV cache and of the matrices that are not packed, unless the user chooses another."""

    @property
    def nbytes(self) -> int:
        """Counts a matrix that is not packed at the size that it has in `dtype`."""
        dense = (tensor for tensor in self._tensors.values() if tensor.type not in BLOCK_TYPES)
        return self.packed_nbytes + self.dtype.itemsize * sum(math.prod(tensor.shape) for tensor in dense)

    @property
    def packed_nbytes(self) -> int:
        return sum(_loaded_nbytes(tensor) for tensor in self._tensors.values() if tensor.type in BLOCK_TYPES)

    @property
    def is_quantized(self) -> bool:
        return any(tensor.type not in _FLOAT_TYPES for tensor in self._tensors.values())

    def expansion_warning(self, dtype: torch.dtype) -> str | None:
        expanded = [tensor for tensor in self._tensors.values() if tensor.type.name in _EXPANDED_TYPES]
        if not expanded:
            return None
        types = ", ".join(sorted({tensor.type.name for tensor in expanded}))
        stored_bytes = sum(tensor.nbytes for tensor in expanded)
        expanded_bytes = dtype.itemsize * sum(math.prod(tensor.shape) for tensor in expanded)
        return (
            f"{self.model_name!r} has tensors in {types}, which have no kernels: their {stored_bytes / 1e6:,.1f} MB "
            f"are expanded to {expanded_bytes / 1e6:,.1f} MB of {str(dtype).removeprefix('torch.')}; "
            "a Q4_K_M or Q3_K_M file would stay packed"
        )

    def load(self, name: str) -> Matrix:
        return self.family.restore(name, self._load_part(self.family.parts[name]))

    def _load_part(self, part: Part) -> Matrix:
        tensor = self._tensors[part.stored_name]
        if part.expert is not None:
            tensor = tensor.select(part.expert)
        rows = tensor.map_rows()
        if part.rows is not None:
            rows = rows[part.rows]
        if tensor.type in _FLOAT_TYPES:
            values = torch.from_numpy(np.require(rows, requirements="W"))  # copies a mapped array, which is read-only
            return values.view(_FLOAT_TYPES[tensor.type]).view(len(rows), *tensor.shape[1:])
        if tensor.type not in BLOCK_TYPES:
            return _expand(tensor, rows)
        matrix = unpack_matrix(BLOCK_TYPES[tensor.type], rows, self.dtype)
        if not all(map(_is_finite, (matrix.scales, matrix.offsets))):
            raise self._header.metadata.damaged_error(f"{part.stored_name!r} has a scale that is not a number")
        return matrix


def _loaded_nbytes(tensor: StoredTensor) -> int:
    """The size of a packed matrix in memory, where the small scales of a K-quant take a whole byte each."""
    spec = BLOCK_TYPES[tensor.type].spec
    small_scale_bytes = spec.groups_per_block if spec.groups_per_block > 1 else 0
    scale_bytes = (spec.scale_dtype.itemsize + small_scale_bytes) * (1 if spec.offset is Offset.NONE else 2)
    return math.prod(tensor.shape) // spec.block_size * (spec.block_size * spec.bits // 8 + scale_bytes)


def _model_dtype(matrix_types: set[Type], overflows_float16: bool) -> torch.dtype:
    """A quantized file does not say what it was made from. It gets float16, as llama.cpp's KV cache has, if it can."""
    if matrix_types == {Type.F32}:
        return torch.float32
    return torch.bfloat16 if overflows_float16 or Type.BF16 in matrix_types else torch.float16


def _is_finite(values: Tensor | None) -> bool:
    """Tests the bits in numpy, as waking torch's threads for each tensor is slow on a busy machine."""
    if values is None or values.dtype != torch.float16:  # MXFP4's scales are always finite
        return True
    return bool((values.numpy().view(np.uint16) & _F16_EXPONENT).max() != _F16_EXPONENT)


def _expand(tensor: StoredTensor, rows: NDArray[np.uint8]) -> Tensor:
    """[rows, inputs] float32"""
    inputs = tensor.shape[1]
    values = torch.empty(len(rows), inputs)
    chunk_rows = max(1, _CHUNK_WEIGHTS // inputs)
    for start in range(0, len(rows), chunk_rows):
        chunk = slice(start, start + chunk_rows)
        values[chunk] = torch.from_numpy(gguf.dequantize(rows[chunk], tensor.type))
    return values

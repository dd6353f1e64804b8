"""Linear layers: an RMS norm, a GEMM, and a gate.

cuBLAS does the GEMM, unless the weights are quantized or the rows must be batch invariant. The `int8` option's weights
are multiplied here, and those of every other quantized format in packed_gemm.py.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from surefoot.kernels.quantization import INT8, QuantizedMatrix
from surefoot.kernels.triton.activations import gate_halves
from surefoot.kernels.triton.arithmetic import dot, downcast, program_id64
from surefoot.kernels.triton.launch import ceil_div, launch, no_spill_options, specializing, tile_size
from surefoot.kernels.triton.norm import rms_norm
from surefoot.kernels.triton.packed_gemm import packed_gemm, unpack
from surefoot.kernels.triton.packing import PackedMatrix, pack
from surefoot.kernels.types import Activation, Masks, Norm
from surefoot.kernels.weights import LinearWeight, Matrix, concat_biases

_OUTPUT_ALIGNMENT = 16  # cuBLAS's fast kernels need aligned rows, and a vocabulary's size may be odd
_OUTPUT_TILE = 32  # outputs for each program of gemm_kernel

# Past this many rows, it should be faster to unpack a matrix once, for cuBLAS, than once for each tile of rows.
_MAX_PACKED_GEMM_ROWS = 256
_MAX_UNPACKED_WEIGHTS = 1 << 28  # bounds that short-lived copy; a large lm_head is never unpacked


@specializing("out", "x", "weight", "scales", "outputs", "inputs")
def gemm_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Computes a [ROWS, OUTPUTS] tile of x @ weight.T.

    There is no split-K, so for a given tile shape each output is summed in one order, whatever the number of rows.
    With `scales`, the weights are int8 in groups of INPUTS, and they convert exactly to the activations' dtype.
    """
    row = program_id64(0) * ROWS + tl.arange(0, ROWS)
    output = program_id64(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
    for first in range(0, inputs, INPUTS):
        cols = first + tl.arange(0, INPUTS)
        x_tile = tl.load(
            x + row[:, None] * inputs + cols[None, :], (row < rows)[:, None] & (cols < inputs)[None, :], 0.0
        )
        if scales is None:
            is_weight = (cols < inputs)[:, None] & (output < outputs)[None, :]
            sums = dot(x_tile, tl.load(weight + output[None, :] * inputs + cols[:, None], is_weight, 0.0), sums)
        else:
            weight_row = tl.minimum(output, outputs - 1)
            groups = tl.cdiv(inputs, INPUTS)
            integers = tl.load(weight + weight_row[None, :] * groups * INPUTS + cols[:, None]).to(tl.float32)
            scale = tl.load(scales + weight_row * groups + first // INPUTS).to(tl.float32)
            sums += dot(x_tile, downcast(integers, x), tl.zeros_like(sums)) * scale[None, :]
    is_output = (row < rows)[:, None] & (output < outputs)[None, :]
    tl.store(out + row[:, None] * outputs + output[None, :], sums, is_output)


def _triton_gemm(
    x: Tensor, weight: Tensor, scales: Tensor | None, row_tile: int, input_tile: int, num_stages: int
) -> Tensor:
    rows, inputs = x.shape
    outputs = len(weight)
    out = x.new_empty((rows, outputs), dtype=torch.float32)
    launch(
        gemm_kernel,
        (ceil_div(rows, row_tile), ceil_div(outputs, _OUTPUT_TILE)),
        *(out, x, weight, scales, rows, outputs, inputs),
        ROWS=row_tile,
        OUTPUTS=_OUTPUT_TILE,
        INPUTS=input_tile,
        num_stages=num_stages,
        **no_spill_options(4),
    )
    return out


def _invariant_gemm(x: Tensor, weight: Tensor) -> Tensor:
    """The tile's shape depends only on the dtype, so a row has the same bits in any batch."""
    if weight.itemsize == 2:
        return _triton_gemm(x, weight, None, row_tile=64, input_tile=128, num_stages=3)
    return _triton_gemm(x, weight, None, row_tile=16, input_tile=32, num_stages=3)


def _int8_gemm(x: Tensor, matrix: QuantizedMatrix, batch_invariant: bool) -> Tensor:
    if x.dtype == torch.float32:
        row_tile = 16
    elif batch_invariant:
        row_tile = 64
    else:
        row_tile = tile_size(len(x), 16, 64)
    return _triton_gemm(x, matrix.integers, matrix.scales, row_tile, input_tile=matrix.spec.group_size, num_stages=4)


def _library_gemm(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cuda and weight.itemsize == 2:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return torch.mm(x.float(), weight.float().T)


def _stack_rows(parts: Sequence[Tensor], padding: int, device: torch.device) -> Tensor:
    """Copies the parts one after another to the device, followed by `padding` rows of zeros."""
    sizes = [len(part) for part in parts]
    stacked = parts[0].new_zeros((sum(sizes) + padding, *parts[0].shape[1:]), device=device)
    for destination, part in zip(stacked[: sum(sizes)].split(sizes), parts, strict=True):
        destination.copy_(part)
    return stacked


def _place(matrices: Sequence[Matrix], device: torch.device) -> Matrix | PackedMatrix:
    """Stacks matrices of one format on the device, in the layout of their GEMM, with rows of zeros after them."""
    padding = -sum(matrix.shape[0] for matrix in matrices) % _OUTPUT_ALIGNMENT
    quantized = [matrix for matrix in matrices if isinstance(matrix, QuantizedMatrix)]
    if not quantized:
        return _stack_rows([matrix for matrix in matrices if isinstance(matrix, Tensor)], padding, device)
    if quantized[0].spec != INT8:
        return pack(QuantizedMatrix.concat(quantized) if len(quantized) > 1 else quantized[0], device)
    integers = _stack_rows([matrix.integers for matrix in quantized], padding, device)
    scales = _stack_rows([matrix.scales for matrix in quantized], padding, device)
    return replace(quantized[0], integers=integers, scales=scales)


class _Gemm:
    """Layers of one format that read the same inputs, as one matrix and one bias."""

    def __init__(self, weights: Sequence[LinearWeight], device: torch.device, batch_invariant: bool) -> None:
        self.outputs = sum(weight.outputs for weight in weights)
        self._dtype = weights[0].matrix.dtype
        self._batch_invariant = batch_invariant
        self._matrix = matrix = _place([weight.matrix for weight in weights], device)
        padded_outputs = matrix.padded_outputs if isinstance(matrix, PackedMatrix) else matrix.shape[0]
        bias = concat_biases(weights)
        self._bias = None if bias is None else pad(bias.to(device), (0, padded_outputs - self.outputs))

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, inputs] -> [rows, outputs and padding] float32."""
        y = self._multiply(x.to(self._dtype))
        return y if self._bias is None else y.add_(self._bias)

    def float_rows(self, ids: Tensor) -> Tensor:
        if isinstance(self._matrix, PackedMatrix):
            return unpack(self._matrix, ids.contiguous(), torch.float32)
        if isinstance(self._matrix, QuantizedMatrix):
            return self._matrix[ids].dequantize().contiguous()
        return self._matrix.index_select(0, ids).float()

    def _multiply(self, x: Tensor) -> Tensor:
        matrix = self._matrix
        if isinstance(matrix, QuantizedMatrix):
            return _int8_gemm(x, matrix, self._batch_invariant)
        if isinstance(matrix, Tensor):
            return _invariant_gemm(x, matrix) if self._batch_invariant else _library_gemm(x, matrix)
        may_unpack = not self._batch_invariant and self.outputs * matrix.inputs <= _MAX_UNPACKED_WEIGHTS
        if may_unpack and len(x) > _MAX_PACKED_GEMM_ROWS:
            return _library_gemm(x, unpack(matrix, None, x.dtype))
        return packed_gemm(x, matrix, self._batch_invariant)


class TritonLinear:
    """A `Linear` that computes every output, wanted or not, of layers that read the same inputs.

    Their outputs lie end to end, or with an `activation` the first of two gates the second. Neighbours of one format
    share a GEMM, and all share the norm.
    """

    def __init__(
        self,
        weights: Sequence[LinearWeight],
        activation: Activation | None,
        device: torch.device,
        batch_invariant: bool,
    ) -> None:
        self._outputs = sum(weight.outputs for weight in weights) if activation is None else weights[-1].outputs
        self._activation = activation
        self._dtype = weights[0].matrix.dtype
        runs = groupby(weights, lambda weight: weight.format)
        self._gemms = [_Gemm(list(run), device, batch_invariant) for _, run in runs]

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, wanted: Masks | None = None
    ) -> Tensor:
        x = x.contiguous()
        y = self._project(x.to(self._dtype) if norm is None else rms_norm(x, None, norm, self._dtype)[0])
        return y if residual is None else y.float().add_(residual)

    def after_add(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """Returns layer(norm(x + residual)) and x + residual. The norm's kernel does the add."""
        normed, total = rms_norm(x.contiguous(), residual.contiguous(), norm, self._dtype)
        return self._project(normed), total

    def embed(self, ids: Tensor) -> Tensor:
        [gemm] = self._gemms
        return gemm.float_rows(ids)

    def _project(self, x: Tensor) -> Tensor:
        if len(self._gemms) == 1:
            y = self._gemms[0](x)
        else:
            y = torch.cat([gemm(x)[:, : gemm.outputs] for gemm in self._gemms], dim=1)
        if self._activation is None:
            return y[:, : self._outputs].contiguous()
        return gate_halves(y, self._outputs, self._activation, self._dtype)

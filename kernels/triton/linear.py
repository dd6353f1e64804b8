"""Linear layers: an RMS norm, a GEMM, and a SwiGLU kernel.

cuBLAS does the GEMM, unless the weights are quantized or the rows must be batch invariant.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from surefoot.kernels.quantization import QuantizedMatrix
from surefoot.kernels.triton.arithmetic import dot, downcast, program_id64
from surefoot.kernels.triton.launch import ceil_div, launch, no_spill_options, specializing, tile_size
from surefoot.kernels.triton.norm import rms_norm
from surefoot.kernels.types import Masks, Norm
from surefoot.kernels.weights import LinearWeight, Matrix, concat_biases

_OUTPUT_ALIGNMENT = 16  # cuBLAS's fast kernels need aligned rows, and a vocabulary's size may be odd
_OUTPUT_TILE = 32  # outputs for each program of gemm_kernel
_SWIGLU_LANES = 1024


@specializing("out", "gate_up", "width", "stride")
def swiglu_kernel(out: tl.tensor, gate_up: tl.tensor, width: tl.tensor, stride: tl.tensor, LANES: tl.constexpr) -> None:
    """Computes silu(gate) * up for part of a row. A row of `gate_up` has `width` gates, then the values they gate."""
    row = program_id64(0)
    cols = tl.program_id(1) * LANES + tl.arange(0, LANES)
    gate = tl.load(gate_up + row * stride + cols, cols < width, 0.0)
    up = tl.load(gate_up + row * stride + width + cols, cols < width, 0.0)
    tl.store(out + row * width + cols, downcast(gate * tl.sigmoid(gate) * up, out), cols < width)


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


def _quantized_gemm(x: Tensor, matrix: QuantizedMatrix, batch_invariant: bool) -> Tensor:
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


def _stack_matrices(matrices: Sequence[Matrix], padding: int, device: torch.device) -> Matrix:
    dense = [matrix for matrix in matrices if isinstance(matrix, Tensor)]
    if len(dense) == len(matrices):
        return _stack_rows(dense, padding, device)
    quantized = [matrix for matrix in matrices if isinstance(matrix, QuantizedMatrix)]
    if dense or any(matrix.spec != quantized[0].spec for matrix in quantized):
        raise TypeError("a Triton kernel needs a gate in the format of the matrix that it gates")
    integers = _stack_rows([matrix.integers for matrix in quantized], padding, device)
    scales = _stack_rows([matrix.scales for matrix in quantized], padding, device)
    return replace(quantized[0], integers=integers, scales=scales)


class TritonLinear:
    """A `Linear` that computes every output, wanted or not. A gate and the layer that it gates share one GEMM."""

    def __init__(
        self, weight: LinearWeight, gate: LinearWeight | None, device: torch.device, batch_invariant: bool
    ) -> None:
        parts = [weight] if gate is None else [gate, weight]
        self._outputs = weight.outputs
        self._is_gated = gate is not None
        self._batch_invariant = batch_invariant
        self._dtype = weight.matrix.dtype
        padding = -(weight.outputs * len(parts)) % _OUTPUT_ALIGNMENT
        self._matrix = _stack_matrices([part.matrix for part in parts], padding, device)
        bias = concat_biases(parts)
        self._bias = None if bias is None else pad(bias.to(device), (0, padding))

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
        if isinstance(self._matrix, QuantizedMatrix):
            return self._matrix[ids].dequantize().contiguous()
        return self._matrix.index_select(0, ids).float()

    def _project(self, x: Tensor) -> Tensor:
        y = self._gemm(x)
        if self._bias is not None:
            y += self._bias
        return self._swiglu(y) if self._is_gated else y[:, : self._outputs].contiguous()

    def _gemm(self, x: Tensor) -> Tensor:
        if isinstance(self._matrix, QuantizedMatrix):
            return _quantized_gemm(x, self._matrix, self._batch_invariant)
        if self._batch_invariant:
            return _invariant_gemm(x, self._matrix)
        return _library_gemm(x, self._matrix)

    def _swiglu(self, gate_up: Tensor) -> Tensor:
        rows, stride = gate_up.shape
        out = gate_up.new_empty((rows, self._outputs), dtype=self._dtype)
        grid = rows, ceil_div(self._outputs, _SWIGLU_LANES)
        launch(swiglu_kernel, grid, out, gate_up, self._outputs, stride, LANES=_SWIGLU_LANES)
        return out

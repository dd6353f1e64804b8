"""Linear layers: a fused norm, the product, and a fused gate. cuBLAS multiplies, except for int8 or invariant rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from surefoot.kernels.quantization import GROUP, Quantized, quantize
from surefoot.kernels.triton.arithmetic import dot, narrow, program
from surefoot.kernels.triton.launch import launch, tile, tiles, unspilt
from surefoot.kernels.types import Masks, Norm, Projection

_ALIGNMENT = 16  # outputs; cuBLAS's fast kernels want aligned rows, and a vocabulary may be odd


@triton.jit
def norm_kernel(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, eps: tl.tensor, width: tl.tensor, LANES: tl.constexpr
) -> None:
    row = program(0) * width
    squares = tl.zeros([LANES], tl.float32)
    for first in range(0, width, LANES):
        at = first + tl.arange(0, LANES)
        values = tl.load(x + row + at, at < width, 0.0)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / width + eps)
    for first in range(0, width, LANES):
        at = first + tl.arange(0, LANES)
        normed = tl.load(x + row + at, at < width, 0.0) * scale * tl.load(weight + at, at < width, 0.0)
        tl.store(out + row + at, narrow(normed, out), at < width)


@triton.jit
def gate_kernel(out: tl.tensor, both: tl.tensor, width: tl.tensor, stride: tl.tensor, LANES: tl.constexpr) -> None:
    """A row of `both` has the gate, then what it gates."""
    row, at = program(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    gate = tl.load(both + row * stride + at, at < width, 0.0)
    gated = tl.load(both + row * stride + width + at, at < width, 0.0)
    tl.store(out + row * width + at, narrow(gate * tl.sigmoid(gate) * gated, out), at < width)


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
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
    """One tile shape for any number of rows, and no split of the inputs: each output is summed in one order.

    With `scales` the weights are int8, in groups of INPUTS. They widen exactly to the activations' type.
    """
    row, output = program(0) * ROWS + tl.arange(0, ROWS), program(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
    for first in range(0, inputs, INPUTS):
        at = first + tl.arange(0, INPUTS)
        left = tl.load(x + row[:, None] * inputs + at[None, :], (row < rows)[:, None] & (at < inputs)[None, :], 0.0)
        if scales is None:
            is_weight = (at < inputs)[:, None] & (output < outputs)[None, :]
            sums = dot(left, tl.load(weight + output[None, :] * inputs + at[:, None], is_weight, 0.0), sums)
        else:
            line, groups = tl.minimum(output, outputs - 1), tl.cdiv(inputs, INPUTS)
            right = tl.load(weight + line[None, :] * groups * INPUTS + at[:, None]).to(tl.float32)
            scale = tl.load(scales + line * groups + first // INPUTS).to(tl.float32)
            sums += dot(left, narrow(right, x), tl.zeros_like(sums)) * scale[None, :]
    is_output = (row < rows)[:, None] & (output < outputs)[None, :]
    tl.store(out + row[:, None] * outputs + output[None, :], sums, is_output)


def _invariant_product(x: Tensor, weight: Tensor) -> Tensor:
    out = x.new_empty((len(x), len(weight)), dtype=torch.float32)
    rows, inputs = (64, 128) if weight.itemsize == 2 else (16, 32)
    grid, sizes = (tiles(len(x), rows), tiles(len(weight), 32)), (len(x), *weight.shape)
    options = {"ROWS": rows, "OUTPUTS": 32, "INPUTS": inputs, "num_stages": 3, **unspilt(4)}
    launch(product_kernel, grid, out, x, weight, None, *sizes, **options)
    return out


def _int8_product(x: Tensor, weight: Quantized, is_invariant: bool) -> Tensor:
    out = x.new_empty((len(x), len(weight.scales)), dtype=torch.float32)
    rows = 16 if x.itemsize == 4 else 64 if is_invariant else tile(len(x), 16, 64)
    options = {"ROWS": rows, "OUTPUTS": 32, "INPUTS": GROUP, "num_stages": 4, **unspilt(4)}
    grid = tiles(len(x), rows), tiles(out.shape[1], 32)
    launch(product_kernel, grid, out, x, *weight, *out.shape, x.shape[1], **options)
    return out


def _library_product(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cuda and weight.itemsize == 2:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return torch.mm(x.float(), weight.float().T)


class TritonLinear:
    def __init__(self, projection: Projection, gate: Projection | None, device: torch.device, invariant: bool) -> None:
        parts = [projection] if gate is None else [gate, projection]
        self._outputs, self._is_gated = len(projection.weight), gate is not None
        self._is_invariant, self._dtype, self._inputs = invariant, projection.weight.dtype, projection.weight.shape[1]
        total = self._outputs * len(parts)
        missing = -total % _ALIGNMENT
        weight = projection.weight.new_zeros((total + missing, self._inputs), device=device)
        for place, part in zip(weight[:total].chunk(len(parts)), parts, strict=True):
            place.copy_(part.weight)
        self._weight = quantize(weight) if projection.as_int8 else weight
        self._bias = None
        if any(part.bias is not None for part in parts):
            biases = [torch.zeros(self._outputs) if part.bias is None else part.bias for part in parts]
            self._bias = pad(torch.cat([bias.to(device, torch.float32) for bias in biases]), (0, missing))

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, wanted: Masks | None = None
    ) -> Tensor:
        y = self._product(self._narrowed(x.contiguous(), norm))
        if self._bias is not None:
            y += self._bias
        y = self._gated(y) if self._is_gated else y[:, : self._outputs].contiguous()
        return y if residual is None else y.float().add_(residual)

    def _product(self, x: Tensor) -> Tensor:
        if isinstance(self._weight, Quantized):
            return _int8_product(x, self._weight, self._is_invariant)
        return (_invariant_product if self._is_invariant else _library_product)(x, self._weight)

    def _narrowed(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return x.to(self._dtype)
        out, lanes = torch.empty_like(x, dtype=self._dtype), tile(x.shape[1], 32, 4096)
        launch(norm_kernel, (len(x),), out, x, *norm, x.shape[1], LANES=lanes, num_warps=max(1, lanes // 512))
        return out

    def _gated(self, both: Tensor) -> Tensor:
        out = both.new_empty((len(both), self._outputs), dtype=self._dtype)
        grid = len(both), tiles(self._outputs, 1024)
        launch(gate_kernel, grid, out, both, self._outputs, both.shape[1], LANES=1024)
        return out

    def embed(self, ids: Tensor) -> Tensor:
        if isinstance(self._weight, Quantized):
            return self._weight.widened(ids)[:, : self._inputs].contiguous()
        return self._weight.index_select(0, ids).float()

"""Checks a backend's linear layers in each kind of quantized format, against the dequantized matrix in float32."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle

import torch
from torch import Tensor
from torch.testing import assert_close

from surefoot.engine.selfcheck.checks import Check, expect
from surefoot.engine.selfcheck.layer_checks import REFERENCE
from surefoot.kernels.base import Kernels
from surefoot.kernels.quantization import QuantSpec
from surefoot.kernels.random_weights import SAMPLE_SPECS, random_quantized
from surefoot.kernels.types import Linear, Norm
from surefoot.kernels.weights import LinearWeight

_INT8_ACTIVATIONS_TOLERANCE = 0.015  # rounding them in groups of 32 costs about 0.5%, and twice that through a gate
_OTHER_ROWS = 33  # of a batch, which put a row in a GEMM's second tile
_PREFILL_ROWS = 260  # more than a GPU multiplies without unpacking the matrix


def quantized_tolerance(kernels: Kernels, dtype: torch.dtype) -> float:
    """The error that one quantized layer may have, as a share of its outputs' RMS."""
    is_compiled_for_cpu = kernels.device.type == "cpu" and not kernels.is_interpreted
    return _INT8_ACTIVATIONS_TOLERANCE if is_compiled_for_cpu else max(1e-5, torch.finfo(dtype).eps)


def _random_weight(spec: QuantSpec | None, outputs: int, inputs: int, dtype: torch.dtype) -> LinearWeight:
    """Dense if there is no `spec`."""
    matrix = (torch.randn(outputs, inputs) / 4).to(dtype) if spec is None else random_quantized(spec, outputs, inputs)
    return LinearWeight(matrix, torch.randn(outputs)).cast(dtype)


def _compare(kernels: Kernels, layer: Linear, reference: Linear, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Compares the layer with its reference, after a norm, and returns its output."""
    actual = _run(kernels, layer, x)
    expected = _run(REFERENCE, reference, x)
    expect(actual.shape == expected.shape, f"the shape {list(expected.shape)}, not {list(actual.shape)}")
    tolerance = quantized_tolerance(kernels, dtype)
    error = float((actual - expected).norm() / expected.norm())
    expect(error <= tolerance, f"an error of at most {tolerance:.2g} of the outputs' RMS, not {error:.2g}")
    return actual


def _run(kernels: Kernels, layer: Linear, x: Tensor) -> Tensor:
    norm = Norm(torch.linspace(0.5, 1.5, x.shape[1]).to(kernels.device), 1e-5)
    return layer(x.to(kernels.device), norm).cpu().float()


def _check_layer(
    kernels: Kernels, is_invariant: bool, spec: QuantSpec, dtype: torch.dtype, outputs: int, inputs: int, rows: int
) -> None:
    weight = _random_weight(spec, outputs, inputs, dtype)
    layer = kernels.linear(weight)
    reference = REFERENCE.linear(weight)
    ids = torch.tensor([outputs - 1, 0, outputs // 2, 0])
    rounding = 2e-7 if spec.scale_dtype == torch.float32 else 0  # a product with a 16-bit scale is exact in float32
    assert_close(layer.embed(ids.to(kernels.device)).cpu(), reference.embed(ids), atol=rounding, rtol=0)
    x = torch.randn(rows, inputs)
    in_a_batch = _compare(kernels, layer, reference, x, dtype)
    if is_invariant:
        expect(_run(kernels, layer, x[-1:]).equal(in_a_batch[-1:]), "a row to be the same alone and in a batch")


def _check_mixed_formats(kernels: Kernels) -> None:
    dtype = torch.bfloat16
    query, key, value, dense = (
        _random_weight(SAMPLE_SPECS.get(name), outputs, 96, dtype)
        for name, outputs in (("q5_0", 24), ("q5_0", 24), ("q8_0", 24), ("dense", 5))
    )
    x = torch.randn(3, 96)
    stacked = [query, key, value, dense]
    _compare(kernels, kernels.stacked_linear(stacked), REFERENCE.stacked_linear(stacked), x, dtype)
    for gate in (key, value):
        _compare(kernels, kernels.gated_linear(query, gate), REFERENCE.gated_linear(query, gate), x, dtype)


def format_checks(kernels: Kernels, is_invariant: bool) -> Iterator[Check]:
    """With `is_invariant`, the checks also require a row to have the same bits in any batch."""
    check_layer = partial(_check_layer, kernels, is_invariant)
    # The interpreter is slow, so it gets just enough for a second block and for a ragged edge.
    outputs, inputs = (37, 272) if kernels.is_interpreted else (203, 1312)
    dtypes = cycle((torch.bfloat16, torch.float16, torch.float32, torch.float16))
    for (name, spec), dtype in zip(SAMPLE_SPECS.items(), dtypes, strict=False):
        yield Check(f"quantized, {name}", partial(check_layer, spec, dtype, outputs, inputs, 5))
    narrow = SAMPLE_SPECS["awq"], torch.bfloat16, 20, 901, 1 + _OTHER_ROWS  # a GPU splits its inputs
    prefill = SAMPLE_SPECS["q4_0"], torch.float16, 70, 96, _PREFILL_ROWS
    yield Check("quantized, a narrow layer", partial(check_layer, *narrow))
    yield Check("quantized, prefill", partial(check_layer, *prefill))
    yield Check("quantized, fused layers of mixed formats", partial(_check_mixed_formats, kernels))

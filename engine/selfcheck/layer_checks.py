"""Checks a backend's linear layers, norms and gates against the reference backend, which runs on the CPU."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.testing import assert_close

from surefoot.engine.selfcheck.checks import Check, expect
from surefoot.engine.selfcheck.random_inputs import copy_to
from surefoot.kernels.base import Kernels
from surefoot.kernels.quantization import INT8, QuantSpec
from surefoot.kernels.reference.ops import ReferenceKernels
from surefoot.kernels.runtime.launcher import Launcher
from surefoot.kernels.runtime.timeline import Timeline
from surefoot.kernels.types import GELU_TANH, SILU, Activation, Norm
from surefoot.kernels.weights import LinearWeight

REFERENCE = ReferenceKernels(torch.device("cpu"))

CLAMPED_SWIGLU = Activation(slope=1.702, limit=1.5, offset=1.0)
"""As gpt-oss has it, but with a limit that random inputs reach."""

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_LINEAR_CASES = (  # outputs, inputs, rows, and whether the layer is gated
    (37, 61, 5, False),
    (45, 150, 3, True),
    (1, 1, 1, False),
    (16, 8, 0, True),
)


def assert_near(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Allows for a GPU's rounding of activations to the weights' dtype, which the reference does not do."""
    tolerance = max(3e-5, 3 * torch.finfo(dtype).eps)
    assert_close(actual.cpu().float(), expected, atol=tolerance, rtol=tolerance)


def _check_linear(kernels: Kernels, dtype: torch.dtype, is_invariant: bool, quant: QuantSpec | None = None) -> None:
    place = Launcher(Timeline(kernels.device)).to_device
    for outputs, inputs, rows, is_gated in _LINEAR_CASES:
        matrices = (torch.randn(2, outputs, inputs) / inputs**0.5).to(dtype)
        weight, gate = (
            LinearWeight(matrix, torch.randn(outputs)).quantized(quant, REFERENCE.device) for matrix in matrices
        )
        layer = kernels.linear(weight, gate if is_gated else None)
        reference = REFERENCE.linear(weight, gate if is_gated else None)
        x = torch.randn(rows, inputs)
        residual = torch.randn(rows, outputs)
        norm = Norm(torch.rand(inputs), 1e-5)
        placed_norm = norm._replace(weight=place(norm.weight))
        assert_near(layer(place(x)), reference(x), dtype)
        assert_near(layer(place(x), placed_norm, place(residual)), reference(x, norm, residual), dtype)
        if not is_gated:
            ids = torch.randint(outputs, (rows,))
            expect(layer.embed(place(ids)).cpu().equal(reference.embed(ids)), "the same embeddings")
        if is_invariant and rows > 1:
            in_a_batch = layer(place(torch.cat([torch.randn(65, inputs), x])))[-1:]
            expect(in_a_batch.equal(layer(place(x[-1:]))), "a row to be the same alone and in a batch")


def _check_activations(kernels: Kernels) -> None:
    """Each as an op of its own, and in a gated linear layer."""
    device = kernels.device
    gates, values = torch.randn(2, 2, 37) * 3
    gates[0, 0] = values[0, 1] = math.nan  # which no limit may hide
    weight, gate = (LinearWeight(matrix) for matrix in torch.randn(2, 21, 8))
    x = torch.randn(2, 8)
    for activation in (SILU, GELU_TANH, CLAMPED_SWIGLU):
        gated = kernels.gate(gates.to(device), values.to(device), activation).cpu()
        assert_close(gated, REFERENCE.gate(gates, values, activation), atol=1e-5, rtol=1e-5, equal_nan=True)
        expected = REFERENCE.gated_linear(weight, gate, activation)(x)
        assert_near(kernels.gated_linear(weight, gate, activation)(x.to(device)), expected, torch.float32)


def _check_rms_norm(kernels: Kernels) -> None:
    x, residual = torch.randn(2, 3, 75)
    norm = Norm(torch.rand(75), 0.01)
    for arguments in ((x, norm), (x, norm, residual, 0.7)):
        actual = kernels.rms_norm(*copy_to(arguments, kernels.device))
        assert_near(actual, REFERENCE.rms_norm(*arguments), torch.float32)


def _check_soft_cap(kernels: Kernels) -> None:
    logits = torch.randn(2, 1100) * 30
    logits[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    capped = copy_to(logits, kernels.device)
    kernels.soft_cap(capped, 30.0)
    assert_close(capped.cpu(), 30 * torch.tanh(logits / 30), atol=3e-5, rtol=0, equal_nan=True)


def layer_checks(kernels: Kernels, is_invariant: bool) -> Iterator[Check]:
    """With `is_invariant`, the checks also require a row to have the same bits in any batch."""
    for name, dtype in _DTYPES.items():
        yield Check(f"linear, {name}", partial(_check_linear, kernels, dtype, is_invariant))
    yield Check("linear, int8", partial(_check_linear, kernels, torch.bfloat16, is_invariant, INT8))
    yield Check("gates of each activation", partial(_check_activations, kernels))
    yield Check("a norm that adds the residual", partial(_check_rms_norm, kernels))
    yield Check("soft-capped logits", partial(_check_soft_cap, kernels))

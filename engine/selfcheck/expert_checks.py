"""Checks a backend's routing and its mixtures of experts against the reference backend, which runs on the CPU."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.testing import assert_close

from surefoot.engine.selfcheck.checks import Check, expect
from surefoot.engine.selfcheck.format_checks import quantized_tolerance
from surefoot.engine.selfcheck.layer_checks import CLAMPED_SWIGLU, REFERENCE
from surefoot.engine.selfcheck.random_inputs import copy_to
from surefoot.kernels.base import Kernels
from surefoot.kernels.experts import ExpertsSpec, ExpertWeights, Routing
from surefoot.kernels.quantization import INT8
from surefoot.kernels.random_weights import SAMPLE_SPECS, random_quantized
from surefoot.kernels.types import SILU, Activation, Norm
from surefoot.kernels.weights import LinearWeight

_NUM_GEMMS = 3  # of an expert, whose errors add up
_FORMATS = {**SAMPLE_SPECS, "int8": INT8}


class ExpertsCase(NamedTuple):
    """A mixture of experts without its weights. A format is a name in `_FORMATS`, or None for dense weights."""

    routing: Routing
    dtype: torch.dtype = torch.float32
    formats: tuple[str | None, ...] = (None, None, None)  # of the gate, up and down matrices
    shared_format: str | None = None
    held: Sequence[int] | None = None  # by default all
    activation: Activation = SILU
    has_biases: bool = False
    hidden_size: int = 40
    size: int = 24  # the inner units of a routed expert; a shared one has twice as many

    def random_spec(self, device: torch.device) -> ExpertsSpec:
        """The same spec on every device. The router is in float32, so that rounding seldom changes a choice."""
        hidden = self.hidden_size

        def read_expert(expert: int) -> ExpertWeights:
            is_shared = expert == self.routing.num_experts
            size = 2 * self.size if is_shared else self.size
            formats = [self.shared_format] * _NUM_GEMMS if is_shared else self.formats
            with torch.random.fork_rng([]):
                torch.manual_seed(expert)
                return ExpertWeights(*map(self._weight, formats, (size, size, hidden), (hidden, hidden, size)))

        generator = torch.Generator().manual_seed(0)
        router = LinearWeight(torch.randn(self.routing.num_logits, hidden, generator=generator) / hidden**0.5)
        router_norm, norm = (Norm(row.to(device), 1e-5) for row in torch.rand(2, hidden, generator=generator) + 0.5)
        held = range(self.routing.num_logits) if self.held is None else self.held
        return ExpertsSpec(self.routing, router, router_norm, norm, self.activation, held, read_expert)

    def _weight(self, name: str | None, outputs: int, inputs: int) -> LinearWeight:
        bias = torch.randn(outputs) if self.has_biases else None
        if name is None:
            return LinearWeight(torch.randn(outputs, inputs) / inputs**0.5, bias).cast(self.dtype)
        return LinearWeight(random_quantized(_FORMATS[name], outputs, inputs, self.dtype), bias)


def _check_routing(kernels: Kernels, routing: Routing, has_bias_and_scales: bool = False) -> None:
    experts = routing.num_experts
    vectors = (torch.rand(experts), torch.rand(experts)) if has_bias_and_scales else (None, None)

    def route(backend: Kernels, logits: Tensor) -> tuple[Tensor, Tensor]:
        bias, scales = copy_to(vectors, backend.device)
        ids, weights = backend.route(
            logits.to(backend.device), replace(routing, selection_bias=bias, expert_scales=scales)
        )
        return ids.cpu(), weights.cpu()

    logits = torch.randn(5, routing.num_logits)
    logits[0] = logits[0].round()  # so that some tie
    assert_close(route(kernels, logits), route(REFERENCE, logits), atol=1e-6, rtol=1e-5)

    logits[:3] = torch.tensor([math.nan, -math.inf, math.inf])[:, None]  # as padding rows may be
    logits[3, ::2] = math.nan
    for ids in route(kernels, logits)[0][:, : routing.top_k].tolist():
        expect(len(set(ids) & set(range(experts))) == routing.top_k, f"different experts for any logits, not {ids}")


def _check_experts(kernels: Kernels, is_invariant: bool, case: ExpertsCase, rows: int) -> None:
    """The first row is NaN, as padding may be, and must not reach the others."""
    device = kernels.device
    layer = kernels.experts(case.random_spec(device))
    x, residual = torch.randn(2, 1 + rows, case.hidden_size)
    x[0] = math.nan
    actual = layer(x.to(device), copy_to(residual, device)).cpu()[1:]
    expected = REFERENCE.experts(case.random_spec(REFERENCE.device))(x[1:])

    is_dense = not any([*case.formats, case.shared_format])
    per_gemm = max(1e-5, torch.finfo(case.dtype).eps) if is_dense else quantized_tolerance(kernels, case.dtype)
    tolerance = _NUM_GEMMS**0.5 * per_gemm
    error = float((actual - residual[1:] - expected).norm() / expected.norm())
    expect(error <= tolerance, f"an error of at most {tolerance:.2g} of the outputs' RMS, not {error:.2g}")
    if is_invariant:
        alone = layer(x[-1:].to(device)).cpu()
        expect((residual[-1:] + alone).equal(actual[-1:]), "a row to be the same alone and in a batch")


def expert_checks(kernels: Kernels, is_invariant: bool) -> Iterator[Check]:
    """With `is_invariant`, the checks also require a row to have the same bits in any batch."""
    check_routing = partial(_check_routing, kernels)
    yield Check("routing, with a shared expert", partial(check_routing, Routing(256, 8, has_shared_expert=True)))
    yield Check("routing, not normalized", partial(check_routing, Routing(7, 3, normalizes=False)))
    sigmoid = Routing(33, 4, uses_sigmoid=True)
    yield Check("routing, by sigmoids with a bias", partial(check_routing, sigmoid, has_bias_and_scales=True))

    two_of_three = Routing(3, 2)
    one_of_two = Routing(2, 1, normalizes=False)
    with_shared = Routing(4, 2, has_shared_expert=True)
    cases = {  # with their numbers of rows
        "dense, in several tiles": (ExpertsCase(two_of_three, hidden_size=70, size=35), 26),
        "one rank's share": (ExpertsCase(with_shared, torch.float16, shared_format="q8_0", held=range(0, 5, 2)), 3),
        "mxfp4 with biases": (
            ExpertsCase(one_of_two, torch.bfloat16, ("mxfp4",) * 3, activation=CLAMPED_SWIGLU, has_biases=True),
            3,
        ),
        "int8 and q6_k": (ExpertsCase(one_of_two, torch.bfloat16, ("int8", "int8", "q6_k"), hidden_size=136), 2),
        "a gate of another format": (ExpertsCase(one_of_two, formats=("q8_0", None, None)), 2),
    }
    if not kernels.is_interpreted:
        many = ExpertsCase(Routing(32, 8), torch.bfloat16, hidden_size=256, size=96)
        cases["dense, prefill"] = many, 150
        cases["q4_k, prefill"] = many._replace(formats=("q4_k", "q4_k", "q5_0")), 150
    for name, (case, rows) in cases.items():
        yield Check(f"experts, {name}", partial(_check_experts, kernels, is_invariant, case, rows))

"""Checks a backend's list of ops against the reference backend, which runs on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from surefoot.engine.selfcheck.attention_checks import AttentionShape
from surefoot.engine.selfcheck.checks import Check, expect
from surefoot.engine.selfcheck.expert_checks import ExpertsCase
from surefoot.engine.selfcheck.layer_checks import REFERENCE, assert_near
from surefoot.kernels.base import Kernels
from surefoot.kernels.experts import Routing
from surefoot.kernels.op_types import ExpertsOp, ForkOp, JoinOp, LayerInputOp, LinearOp, MixerOp, NormOp, Op
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.recurrent import ShortConvSpec
from surefoot.kernels.runtime.launcher import Launcher
from surefoot.kernels.runtime.timeline import Timeline
from surefoot.kernels.types import GELU_TANH, Linear, Norm, PagedBatch
from surefoot.kernels.weights import LinearWeight

_HIDDEN = 24
_LAYER_INPUT_WIDTH = 6
_NUM_BLOCKS = 2


class _RandomOps:
    """Makes two layers of float32 ops, which have the same weights on every backend."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._generator = torch.Generator().manual_seed(0)

    def llama_layers(self) -> list[list[Op]]:
        """They differ in their windows, and so cannot share a plan."""
        return [self._llama_layer(AttentionShape(2, 1, 8, window)) for window in (2, BLOCK_SIZE)]

    def other_layers(self) -> list[list[Op]]:
        """They have the kinds of op that Llama lacks."""
        kernels = self._kernels
        conv = ShortConvSpec(torch.randn(3, _HIDDEN, generator=self._generator).to(kernels.device))
        experts = kernels.experts(ExpertsCase(Routing(2, 1), hidden_size=_HIDDEN, size=8).random_spec(kernels.device))
        first: list[Op] = [
            LinearOp(self._linear(3 * _HIDDEN, _HIDDEN), self._norm()),
            MixerOp(kernels.short_conv(conv, _NUM_BLOCKS)),
            LinearOp(self._linear(_HIDDEN, _HIDDEN), adds_residual=True),
            ExpertsOp(experts, adds_residual=True),
        ]
        second: list[Op] = [
            NormOp(self._norm()),
            ForkOp(),
            ExpertsOp(experts),
            JoinOp(),
            NormOp(self._norm(), adds_residual=True),
            LinearOp(self._linear(_LAYER_INPUT_WIDTH, _HIDDEN)),
            LayerInputOp(1, GELU_TANH),
            LinearOp(self._linear(_HIDDEN, _LAYER_INPUT_WIDTH)),
            NormOp(self._norm(), adds_residual=True, scale=0.7),
        ]
        return [first, second]

    def _llama_layer(self, shape: AttentionShape) -> list[Op]:
        kernels = self._kernels
        return [
            LinearOp(self._linear(shape.input_width, _HIDDEN), self._norm()),
            MixerOp(kernels.attention(shape.random_spec(BLOCK_SIZE, kernels.device), _NUM_BLOCKS, torch.float32)),
            LinearOp(self._linear(_HIDDEN, shape.heads * shape.head_dim), adds_residual=True),
            LinearOp(kernels.linear(self._weight(_HIDDEN, _HIDDEN), self._weight(_HIDDEN, _HIDDEN)), self._norm()),
            LinearOp(self._linear(_HIDDEN, _HIDDEN), adds_residual=True),
        ]

    def _weight(self, outputs: int, inputs: int) -> LinearWeight:
        return LinearWeight(torch.randn(outputs, inputs, generator=self._generator) / inputs**0.5)

    def _linear(self, outputs: int, inputs: int) -> Linear:
        return self._kernels.linear(self._weight(outputs, inputs))

    def _norm(self) -> Norm:
        return Norm((torch.rand(_HIDDEN, generator=self._generator) + 0.5).to(self._kernels.device), 1e-5)


def _check_op_list(kernels: Kernels, make_layers: Callable[[_RandomOps], list[list[Op]]]) -> None:
    """Runs two layers in one call and in two, on a residual that is not their input."""
    x, residual = torch.randn(2, 4, _HIDDEN)
    layer_inputs = torch.randn(2, len(x), _LAYER_INPUT_WIDTH)

    def run(backend: Kernels, is_cut: bool) -> Tensor:
        place = Launcher(Timeline(backend.device)).to_device
        first, second = make_layers(_RandomOps(backend))
        op_list = backend.op_list(first + second)
        cuts: Sequence[int] = [len(first)] * is_cut + [len(first + second)]
        batch = PagedBatch.of(place(torch.tensor([[1], [0]])), place([0, 1]), place([0, 0]), [3, 1], BLOCK_SIZE)
        batch = replace(batch, layer_inputs=place(layer_inputs))
        inputs = place(x.clone()), place(residual.clone())
        stream = op_list(*inputs, batch, 0, cuts[0])
        expect(inputs[0].cpu().equal(x) and inputs[1].cpu().equal(residual), "the inputs to be left as they were")
        for start, end in pairwise(cuts):
            stream = op_list(stream, stream, batch, start, end)
        return stream

    actual = run(kernels, is_cut=False)
    assert_near(actual, run(REFERENCE, is_cut=False), torch.float32)
    expect(run(kernels, is_cut=True).equal(actual), "the same bits wherever the list is cut")


def op_list_checks(kernels: Kernels) -> Iterator[Check]:
    yield Check("a list of ops", partial(_check_op_list, kernels, _RandomOps.llama_layers))
    yield Check("a list of the ops that Llama lacks", partial(_check_op_list, kernels, _RandomOps.other_layers))

"""The Triton backend: the ops of base.py on a GPU, or under Triton's interpreter on a CPU."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.kernels.experts import Experts, ExpertsSpec, IrregularExpertsError, Routing
from surefoot.kernels.op_types import Op, OpList
from surefoot.kernels.recurrent import DeltaRule, DeltaRuleSpec, ShortConv, ShortConvSpec
from surefoot.kernels.reference.experts import LoopedExperts
from surefoot.kernels.reference.ops import ReferenceKernels
from surefoot.kernels.reordered import is_reordered
from surefoot.kernels.triton import activations, draw, launch, tables, truncate, verify
from surefoot.kernels.triton.adjust import adjust
from surefoot.kernels.triton.attention import TritonAttention
from surefoot.kernels.triton.delta_rule import TritonDeltaRule
from surefoot.kernels.triton.experts import TritonExperts
from surefoot.kernels.triton.linear import TritonLinear
from surefoot.kernels.triton.norm import add_norm
from surefoot.kernels.triton.op_list import TritonOpList
from surefoot.kernels.triton.routing import route
from surefoot.kernels.triton.short_conv import TritonShortConv
from surefoot.kernels.triton.softmax import log_softmax
from surefoot.kernels.types import SILU, Activation, Attention, AttentionSpec, Bias, Linear, Masks, Norm, Penalties
from surefoot.kernels.weights import LinearWeight


class TritonKernels(ReferenceKernels):
    """With `batch_invariant`, GEMMs and attention give up some speed to sum in one order for every batch."""

    name = "triton"

    def __init__(self, device: torch.device, batch_invariant: bool) -> None:
        super().__init__(device)
        self.is_batch_invariant = batch_invariant
        self.supports_cuda_graphs = device.type == "cuda"
        self.rounds_activations = True
        self.is_interpreted = device.type == "cpu"
        self.verify = verify.verify

    @property
    def num_jit_compiles(self) -> int:
        return len(launch.compiled_hashes)

    def linear(self, weight: LinearWeight, gate: LinearWeight | None = None, activation: Activation = SILU) -> Linear:
        if gate is None:
            return TritonLinear([weight], None, self.device, self.is_batch_invariant)
        return TritonLinear([gate, weight], activation, self.device, self.is_batch_invariant)

    def gated_linear(self, weight: LinearWeight, gate: LinearWeight, activation: Activation = SILU) -> Linear:
        if is_reordered(weight) or is_reordered(gate):
            return super().gated_linear(weight, gate, activation)
        return self.linear(weight, gate, activation)  # which takes mixed formats here

    def stacked_linear(self, weights: Sequence[LinearWeight]) -> Linear:
        if any(map(is_reordered, weights)):
            return super().stacked_linear(weights)
        return TritonLinear(weights, None, self.device, self.is_batch_invariant)

    def attention(self, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype) -> Attention:
        return TritonAttention(spec, num_blocks, dtype, self.device, self.is_batch_invariant)

    def short_conv(self, spec: ShortConvSpec, num_blocks: int) -> ShortConv:
        return TritonShortConv(spec, num_blocks)

    def delta_rule(self, spec: DeltaRuleSpec, num_states: int, num_snapshots: int) -> DeltaRule:
        return TritonDeltaRule(spec, self.delta_rule_state_floats(spec), num_states, num_snapshots)

    def experts(self, spec: ExpertsSpec) -> Experts:
        with contextlib.suppress(IrregularExpertsError):
            return TritonExperts(self, spec)
        return LoopedExperts(self, spec, gathers_rows=False)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return route(logits, routing)

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        return add_norm(x, norm, residual, scale)

    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        return activations.gate(gates, values, activation)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        activations.soft_cap(logits, cap)

    def op_list(self, ops: Sequence[Op]) -> OpList:
        return TritonOpList(ops)

    def adjust(
        self, logits: Tensor, slots: Tensor, masks: Masks | None, bias: Bias | None, penalties: Penalties | None
    ) -> None:
        if masks or bias or penalties:
            adjust(logits, slots, masks, bias, penalties)

    def truncate(self, logits: Tensor, truncation_params: Tensor) -> None:
        truncate.truncate(logits, truncation_params)

    def log_softmax(self, scores: Tensor) -> Tensor:
        return log_softmax(scores)

    def draw(self, scores: Tensor, seeds: Tensor, counters: Tensor, greedy: Tensor) -> tuple[Tensor, Tensor]:
        return draw.draw(scores, seeds, counters, greedy)

    def prepare_inputs(
        self, table: Tensor, slots: Tensor, starts: Tensor, query_start: Tensor, rows: int, lookahead: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        return tables.prepare_inputs(table, slots, starts, query_start, rows, lookahead)

    def commit(
        self,
        table: Tensor,
        lengths: Tensor,
        slots: Tensor,
        tokens: Tensor,
        kept: Tensor,
        tally: tuple[Tensor, Tensor] | None,
    ) -> None:
        tables.commit(table, lengths, slots, tokens, kept, tally)

    def find_ngram(
        self, tokens: Tensor, slots: Tensor, lengths: Tensor, length_bound: int, shortest: int, longest: int
    ) -> Tensor:
        return tables.find_ngram(tokens, slots, lengths, shortest, longest)

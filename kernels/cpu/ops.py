"""The CPU backend: the ops of base.py on the compiled kernels. They use as many threads as torch does."""

import contextlib
import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor, int32, int64

from surefoot.kernels.cpu.bindings import AVX512_BF16, STATE_STRIP, BatchStruct, address, check_status
from surefoot.kernels.cpu.experts import CpuExperts, routing_struct
from surefoot.kernels.cpu.linear import CpuLinear
from surefoot.kernels.cpu.mixers import CPU, CpuAttention, CpuDeltaRule, CpuShortConv
from surefoot.kernels.cpu.op_list import CpuOpList
from surefoot.kernels.cpu.op_structs import layer_input_struct, norm_struct, run_op
from surefoot.kernels.experts import Experts, ExpertsSpec, IrregularExpertsError, Routing
from surefoot.kernels.op_types import LayerInputOp, NormOp, Op, OpList
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.recurrent import DeltaRule, DeltaRuleSpec, ShortConv, ShortConvSpec
from surefoot.kernels.reference.experts import LoopedExperts
from surefoot.kernels.reference.ops import ReferenceKernels
from surefoot.kernels.types import SILU, Activation, Attention, AttentionSpec, Bias, Linear, Masks, Norm
from surefoot.kernels.weights import LinearWeight


class CpuKernels(ReferenceKernels):
    """One build of the C kernels, as `bindings.named_builds` lists them."""

    is_batch_invariant = True
    supports_padding = False

    def __init__(self, name: str, library: ctypes.CDLL) -> None:
        super().__init__(CPU)
        self.name = name
        self._library = library
        self._use_bfloat16_pairs = name == AVX512_BF16
        self.int8_is_faster = name.startswith("avx")
        self.rounds_activations = self._use_bfloat16_pairs
        self.required_dtype = torch.bfloat16 if self._use_bfloat16_pairs else None

    def linear(self, weight: LinearWeight, gate: LinearWeight | None = None, activation: Activation = SILU) -> Linear:
        return CpuLinear(self._library, weight, gate, self._use_bfloat16_pairs, activation)

    def attention(self, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype) -> Attention:
        return CpuAttention(self._library, spec, num_blocks, dtype)

    def kv_elements_per_token(self, spec: AttentionSpec) -> int:
        value_padding = -spec.head_dim % BLOCK_SIZE
        return spec.kv_heads * (2 * spec.head_dim + value_padding)

    def short_conv(self, spec: ShortConvSpec, num_blocks: int) -> ShortConv:
        return CpuShortConv(self._library, spec, num_blocks)

    def delta_rule(self, spec: DeltaRuleSpec, num_states: int, num_snapshots: int) -> DeltaRule:
        return CpuDeltaRule(self._library, spec, self.delta_rule_state_floats(spec), num_states, num_snapshots)

    def delta_rule_state_floats(self, spec: DeltaRuleSpec) -> int:
        return spec.value_heads * spec.key_dim * (spec.value_dim + -spec.value_dim % STATE_STRIP)

    def experts(self, spec: ExpertsSpec) -> Experts:
        with contextlib.suppress(IrregularExpertsError):
            return CpuExperts(self._library, spec, self._use_bfloat16_pairs)
        return LoopedExperts(self, spec, gathers_rows=True)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        weights = logits.new_empty((len(logits), routing.num_chosen))
        ids = torch.empty_like(weights, dtype=int64)
        struct = ctypes.byref(routing_struct(routing))
        self._library.sf_route(address(ids, int64), address(weights), address(logits), len(logits), struct)
        return ids, weights

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        op = norm_struct(NormOp(norm, residual is not None, scale))
        return run_op(self._library, op, x, BatchStruct(tokens=len(x)), residual)

    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        op = layer_input_struct(LayerInputOp(0, activation), width=gates.shape[1])
        return run_op(self._library, op, gates, BatchStruct(tokens=len(gates), layer_inputs=address(values)))

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._library.sf_soft_cap(address(logits), logits.numel(), cap, torch.get_num_threads())

    def op_list(self, ops: Sequence[Op]) -> OpList:
        if all(CpuOpList.can_run(op) for op in ops):
            return CpuOpList(self._library, ops)
        return super().op_list(ops)

    def mask(self, logits: Tensor, masks: Tensor, mask_rows: Tensor) -> None:
        self._library.sf_mask(
            address(logits), *logits.shape, address(masks, int32), address(mask_rows, int64), torch.get_num_threads()
        )

    def add_bias(self, logits: Tensor, slots: Tensor, bias: Bias) -> None:
        rows = bias.is_used[slots].nonzero()[:, 0]
        logits.index_add_(0, rows, bias.table.index_select(0, slots[rows]))

    def penalize(
        self,
        logits: Tensor,
        slots: Tensor,
        penalties: Tensor,
        counts: Tensor,
        drafts: Tensor,
        counted: Tensor,
        subject: Masks | None = None,
    ) -> None:
        self._library.sf_penalize(
            address(logits),
            *logits.shape,
            address(slots, int64),
            address(penalties),
            address(counts, int32),
            address(drafts, int64),
            address(counted, torch.bool),
            drafts.shape[1],
            address(subject.words if subject else None, int32),
            address(subject.rows if subject else None, int64),
            torch.get_num_threads(),
        )

    def truncate(self, logits: Tensor, truncation_params: Tensor) -> None:
        status = self._library.sf_truncate(
            address(logits), *logits.shape, address(truncation_params), torch.get_num_threads()
        )
        check_status(status)

    def log_softmax(self, scores: Tensor) -> Tensor:
        out = torch.empty_like(scores)
        self._library.sf_log_softmax(address(out), address(scores), *scores.shape, torch.get_num_threads())
        return out

    def uniform(self, seeds: Tensor, counters: Tensor) -> Tensor:
        out = torch.empty(seeds.shape, dtype=torch.float32)
        self._library.sf_uniform(address(out), address(seeds, int64), address(counters, int64), out.numel())
        return out

    def draw(self, scores: Tensor, seeds: Tensor, counters: Tensor, greedy: Tensor) -> tuple[Tensor, Tensor]:
        tokens = torch.empty_like(seeds)
        faults = torch.empty_like(seeds, dtype=torch.uint8)
        self._library.sf_draw(
            address(tokens, int64),
            address(faults, torch.uint8),
            address(scores),
            *scores.shape,
            address(seeds, int64),
            address(counters, int64),
            address(greedy, torch.bool),
            torch.get_num_threads(),
        )
        return tokens, faults

    def find_ngram(
        self, tokens: Tensor, slots: Tensor, lengths: Tensor, length_bound: int, shortest: int, longest: int
    ) -> Tensor:
        starts = torch.empty_like(slots)
        self._library.sf_find_ngram(
            address(starts, int64),
            address(tokens, int64),
            tokens.shape[1],
            address(slots, int64),
            address(lengths, int64),
            len(slots),
            shortest,
            longest,
        )
        return starts

"""The interface of a backend: what it can do, and what each op means.

reference/ implements every op in plain torch. The cpu/ and triton/ backends are tested against it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from surefoot.kernels.experts import Experts, ExpertsSpec, Routing
from surefoot.kernels.mixed import GatedLinear, StackedLinear
from surefoot.kernels.op_types import Op, OpList
from surefoot.kernels.recurrent import DeltaRule, DeltaRuleSpec, ShortConv, ShortConvSpec
from surefoot.kernels.reordered import GatheredLinear, as_stored, is_reordered, shared_order
from surefoot.kernels.types import (
    SILU,
    Activation,
    Attention,
    AttentionSpec,
    Bias,
    Linear,
    Masks,
    Norm,
    Penalties,
    VerifyBatch,
    VerifyResult,
)
from surefoot.kernels.weights import LinearWeight


class Kernels(ABC):
    """A backend on one device. Code outside kernels/ asks for a capability, and never tests the name."""

    name: str
    """The value of the `kernels` option that selects this backend."""

    is_batch_invariant: bool = False
    """Whether a row's result has the same bits in any batch."""

    supports_cuda_graphs: bool = False
    """Whether steps can be captured in CUDA graphs, and are worth capturing."""

    supports_padding: bool = True
    """Whether attention takes a `PagedBatch` with padding tokens and loose `query_bounds`, as a graph gives it."""

    rounds_activations: bool = False
    """Whether activations are rounded to 16 bits before they are multiplied by 16-bit weights."""

    int8_is_faster: bool = False
    """Whether int8 weights are known to run faster than 16-bit ones."""

    required_dtype: torch.dtype | None = None
    """The one dtype that the target's weights must have, if the backend is made for one."""

    is_interpreted: bool = False
    """Whether the kernels run in an interpreter, which is fast enough only for tiny inputs."""

    verify: Callable[[VerifyBatch], VerifyResult] | None = None
    """Applies every verification rule at once, if the backend can. The reference is spec_decode/verifier.py."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def num_jit_compiles(self) -> int:
        """Counts the kernels that were compiled or loaded on first use."""
        return 0

    # The model's layers.

    @abstractmethod
    def linear(self, weight: LinearWeight, gate: LinearWeight | None = None, activation: Activation = SILU) -> Linear:
        """A linear layer that owns a copy of its weights. With a gate, it applies gate(x) to weight(x).

        The gate must have the weight's format. `gated_linear` takes any. A caller with a checkpoint's matrix uses
        `single_linear`, as that matrix's columns may be reordered.
        """

    def single_linear(self, weight: LinearWeight) -> Linear:
        """As `linear`, but it also takes a matrix whose columns are reordered."""
        return self.stacked_linear([weight]) if is_reordered(weight) else self.linear(weight)

    def gated_linear(self, weight: LinearWeight, gate: LinearWeight, activation: Activation = SILU) -> Linear:
        """Applies gate(x) to weight(x), in one GEMM if the two have one format."""
        if (order := shared_order([weight, gate])) is not None:
            stored = self.gated_linear(as_stored(weight), as_stored(gate), activation)
            return GatheredLinear(stored, order.to(self.device), weight.inputs)
        if weight.format == gate.format and not (is_reordered(weight) or is_reordered(gate)):
            return self.linear(weight, gate, activation)
        return GatedLinear(self.single_linear(weight), self.single_linear(gate), activation, self.gate)

    def stacked_linear(self, weights: Sequence[LinearWeight]) -> Linear:
        """Layers that read the same inputs, with their outputs end to end. Neighbours of one format share a GEMM."""
        if (order := shared_order(weights)) is not None:
            stored = self.stacked_linear([as_stored(weight) for weight in weights])
            return GatheredLinear(stored, order.to(self.device), weights[0].inputs)
        if any(map(is_reordered, weights)):
            return StackedLinear([self.single_linear(weight) for weight in weights])
        runs = groupby(weights, lambda weight: weight.format)
        parts = [self.linear(LinearWeight.concat(list(run))) for _, run in runs]
        return parts[0] if len(parts) == 1 else StackedLinear(parts)

    @abstractmethod
    def attention(self, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype) -> Attention:
        """One layer's attention, with a new KV cache of `num_blocks` blocks in `dtype`."""

    @abstractmethod
    def kv_elements_per_token(self, spec: AttentionSpec) -> int:
        """How many numbers `attention` caches for each token, the layout's padding included."""

    @abstractmethod
    def short_conv(self, spec: ShortConvSpec, num_blocks: int) -> ShortConv:
        """One layer's gated short convolution, with a new cache of `num_blocks` blocks."""

    @abstractmethod
    def delta_rule(self, spec: DeltaRuleSpec, num_states: int, num_snapshots: int) -> DeltaRule:
        """One layer's gated delta rule, with a state for each of the first `num_states` slots."""

    def delta_rule_state_floats(self, spec: DeltaRuleSpec) -> int:
        """How many numbers are in one state of `delta_rule`, the layout's padding included."""
        return spec.value_heads * spec.key_dim * spec.value_dim

    @abstractmethod
    def experts(self, spec: ExpertsSpec) -> Experts:
        """One layer's mixture of experts, which owns a copy of its weights."""

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """[rows, routing.num_logits] -> the ids and the weights of each row's experts, both [rows, num_chosen].

        The best expert comes first, and of two that tie, the lower id. A row's ids differ, whatever its logits are.
        """

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """[rows, width] -> (residual + norm(x)) * scale, in float32."""

    @abstractmethod
    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        """Applies gates to values of the same shape, [rows, width]."""

    @abstractmethod
    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """Replaces [rows, vocab] logits with cap * tanh(logits / cap)."""

    @abstractmethod
    def op_list(self, ops: Sequence[Op]) -> OpList:
        """Prepares ops to be run one after another."""

    # The logits pipeline. `logits` and `scores` are [rows, vocab], and `slots` is [rows].

    def adjust(
        self, logits: Tensor, slots: Tensor, masks: Masks | None, bias: Bias | None, penalties: Penalties | None
    ) -> None:
        """Applies `mask`, `add_bias` and `penalize`, in that order and in place. A backend may fuse them."""
        if masks is not None:
            self.mask(logits, *masks)
        if bias is not None:
            self.add_bias(logits, slots, bias)
        if penalties is not None:
            self.penalize(logits, slots, *penalties)

    @abstractmethod
    def mask(self, logits: Tensor, masks: Tensor, mask_rows: Tensor) -> None:
        """Sets logits[r, t] to -inf unless bit t of masks[mask_rows[r]] is set. `masks` is int32, low bit first."""

    @abstractmethod
    def add_bias(self, logits: Tensor, slots: Tensor, bias: Bias) -> None:
        """Adds each slot's logit bias in place."""

    @abstractmethod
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
        """Applies the penalties in place. The arguments after `slots` are the fields of `Penalties`, in order."""

    @abstractmethod
    def truncate(self, logits: Tensor, truncation_params: Tensor) -> None:
        """Applies temperature, min-p, top-k and top-p in place, and leaves each row's highest score at zero.

        `truncation_params` is [rows, 4], in that order. A row at temperature 0 is left alone, and top-k 0 keeps all.
        Each cut is a threshold, so tokens that tie with the last one kept are kept too.
        """

    @abstractmethod
    def log_softmax(self, scores: Tensor) -> Tensor: ...

    @abstractmethod
    def uniform(self, seeds: Tensor, counters: Tensor) -> Tensor:
        """Hashes each pair of a seed and a counter to a number in [0, 1). All three tensors have one shape."""

    @abstractmethod
    def draw(self, scores: Tensor, seeds: Tensor, counters: Tensor, greedy: Tensor) -> tuple[Tensor, Tensor]:
        """Samples a token from each row's softmax, or takes the row's first maximum where `greedy` is set.

        Returns the tokens and each row's `Fault`. A row with a fault gives token 0.
        """

    # The token table, which is [slots, positions].

    @abstractmethod
    def prepare_inputs(
        self, table: Tensor, slots: Tensor, starts: Tensor, query_start: Tensor, rows: int, lookahead: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the token, the position and the slot of each row of a forward pass.

        Sequence i begins at row query_start[i] and position starts[i]. A row takes the token `lookahead` past its
        position. Padding rows, which follow the last sequence, get position 0 of the table's last slot.
        """

    @abstractmethod
    def commit(
        self,
        table: Tensor,
        lengths: Tensor,
        slots: Tensor,
        tokens: Tensor,
        kept: Tensor,
        tally: tuple[Tensor, Tensor] | None,
    ) -> None:
        """Appends tokens[i, :kept[i]] to slot slots[i] of the table, and advances `lengths`.

        Table entries past the new length may change too. A slot that keeps nothing may appear more than once.
        `tally` is `Penalties.counts`, and a [sequences, width] bool that says which tokens add to it if they are kept.
        """

    @abstractmethod
    def find_ngram(
        self, tokens: Tensor, slots: Tensor, lengths: Tensor, length_bound: int, shortest: int, longest: int
    ) -> Tensor:
        """For each sequence tokens[slot, :length], finds the position that follows an earlier copy of its suffix.

        The longest match wins, up to `longest` tokens, and among those the latest. Without a match of at least
        `shortest` tokens the result is 0, which no match can precede.
        """

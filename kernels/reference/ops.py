"""Every op in plain torch. The other backends inherit from this one, and override the ops that they have kernels for.

Nothing here reads a value back to the host, or has a shape that depends on a value, so it runs on any device.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.kernels import noise
from surefoot.kernels.base import Kernels
from surefoot.kernels.experts import Experts, ExpertsSpec, Routing
from surefoot.kernels.op_types import Op, OpList
from surefoot.kernels.recurrent import DeltaRule, DeltaRuleSpec, ShortConv, ShortConvSpec
from surefoot.kernels.reference.experts import LoopedExperts, route
from surefoot.kernels.reference.layers import ReferenceAttention, ReferenceLinear, apply_gate, rms_norm
from surefoot.kernels.reference.op_list import ReferenceOpList
from surefoot.kernels.reference.recurrent import ReferenceDeltaRule, ReferenceShortConv
from surefoot.kernels.types import SILU, Activation, Attention, AttentionSpec, Bias, Fault, Linear, Masks, Norm
from surefoot.kernels.weights import LinearWeight


def _unpack_bits(masks: Tensor, mask_rows: Tensor, vocab: int) -> Tensor:
    """[rows, vocab] int32: 1 where a row's bitmask has the token."""
    bits = masks[mask_rows, :, None] >> torch.arange(32, dtype=torch.int32, device=masks.device)
    return bits.flatten(1)[:, :vocab] & 1


class ReferenceKernels(Kernels):
    """Is not captured in CUDA graphs: there its attention would read every KV cache to the end of the context."""

    name = "reference"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.rounds_activations = device.type != "cpu"

    def linear(self, weight: LinearWeight, gate: LinearWeight | None = None, activation: Activation = SILU) -> Linear:
        return ReferenceLinear(weight, gate, activation, self.device)

    def attention(self, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype) -> Attention:
        return ReferenceAttention(spec, num_blocks, dtype, self.device)

    def kv_elements_per_token(self, spec: AttentionSpec) -> int:
        return 2 * spec.kv_heads * spec.head_dim

    def short_conv(self, spec: ShortConvSpec, num_blocks: int) -> ShortConv:
        return ReferenceShortConv(spec, num_blocks)

    def delta_rule(self, spec: DeltaRuleSpec, num_states: int, num_snapshots: int) -> DeltaRule:
        return ReferenceDeltaRule(spec, self.delta_rule_state_floats(spec), num_states, num_snapshots)

    def experts(self, spec: ExpertsSpec) -> Experts:
        return LoopedExperts(self, spec, gathers_rows=False)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return route(logits, routing)

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        normed = rms_norm(x.float(), norm)
        return (normed if residual is None else residual + normed) * scale

    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        return apply_gate(gates.float(), values.float(), activation)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def op_list(self, ops: Sequence[Op]) -> OpList:
        return ReferenceOpList(self, ops)

    def mask(self, logits: Tensor, masks: Tensor, mask_rows: Tensor) -> None:
        logits.masked_fill_(_unpack_bits(masks, mask_rows, logits.shape[1]) == 0, -math.inf)

    def add_bias(self, logits: Tensor, slots: Tensor, bias: Bias) -> None:
        logits += torch.where(bias.is_used[slots, None], bias.table[slots], 0)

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
        counts = counts[slots].scatter_add(1, drafts, 2 * counted.int())
        if subject is not None:
            counts *= _unpack_bits(subject.words, subject.rows, logits.shape[1])
        repetition, frequency, presence = penalties[slots].split([1, 1, 1], dim=1)
        scaled = torch.where(logits > 0, logits / repetition, logits * repetition)
        # The low bit of a count is for the prompt, which only the repetition penalty looks at.
        penalized = scaled - frequency * (counts >> 1) - presence * (counts > 1)
        logits.copy_(torch.where(counts > 0, penalized, logits))

    def truncate(self, logits: Tensor, truncation_params: Tensor) -> None:
        temperature, min_p, top_k, top_p = truncation_params.split([1, 1, 1, 1], dim=1)
        row_max = logits.amax(1, keepdim=True)
        scores = (logits - row_max) / temperature
        ranked = scores.sort(descending=True).values

        top_k_rank = torch.where(top_k > 0, top_k, math.inf).clamp(max=logits.shape[1]).long() - 1
        threshold = torch.maximum(min_p.log(), ranked.gather(1, top_k_rank))

        mass = torch.where(ranked < threshold, 0, ranked.exp()).double().cumsum(1)
        top_p_rank = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
        threshold = torch.where(top_p < 1, ranked.gather(1, top_p_rank), threshold)

        scores = torch.where(scores < threshold, -math.inf, scores)
        logits.copy_(torch.where((temperature > 0) & row_max.isfinite(), scores, logits))

    def log_softmax(self, scores: Tensor) -> Tensor:
        return scores.log_softmax(1)

    def uniform(self, seeds: Tensor, counters: Tensor) -> Tensor:
        return noise.uniform(seeds, counters)

    def draw(self, scores: Tensor, seeds: Tensor, counters: Tensor, greedy: Tensor) -> tuple[Tensor, Tensor]:
        row_max = scores.amax(1)
        noisy = scores - row_max[:, None] + noise.gumbel(seeds, counters, scores.shape[1])
        tokens = torch.where(greedy[:, None], scores, noisy).argmax(1)
        causes = torch.where(row_max == -math.inf, Fault.EMPTY, Fault.NOT_FINITE)
        faults = torch.where(row_max.isfinite(), Fault.NONE, causes)
        return torch.where(faults == Fault.NONE, tokens, 0), faults.byte()

    def prepare_inputs(
        self, table: Tensor, slots: Tensor, starts: Tensor, query_start: Tensor, rows: int, lookahead: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        row = torch.arange(rows, device=self.device)
        seq_idx = torch.searchsorted(query_start[1:-1], row, right=True)
        is_real = row < query_start[-1]
        positions = torch.where(is_real, row + (starts - query_start[:-1])[seq_idx], 0)
        row_slots = torch.where(is_real, slots[seq_idx], len(table) - 1)
        return table[row_slots, positions + lookahead], positions, row_slots

    def commit(
        self,
        table: Tensor,
        lengths: Tensor,
        slots: Tensor,
        tokens: Tensor,
        kept: Tensor,
        tally: tuple[Tensor, Tensor] | None,
    ) -> None:
        offsets = torch.arange(tokens.shape[1], device=self.device)
        table[slots[:, None], lengths[slots, None] + offsets] = tokens
        lengths.index_add_(0, slots, kept)
        if tally is not None:
            counts, counted = tally
            added = 2 * (counted & (offsets < kept[:, None])).int()
            flat_indices = slots[:, None] * counts.shape[1] + tokens
            counts.view(-1).index_add_(0, flat_indices.flatten(), added.flatten())

    def find_ngram(
        self, tokens: Tensor, slots: Tensor, lengths: Tensor, length_bound: int, shortest: int, longest: int
    ) -> Tensor:
        texts = tokens[slots, :length_bound]
        positions = torch.arange(texts.shape[1], device=self.device)
        matching = positions < lengths[:, None]  # whether the `size` tokens before a position are the text's suffix
        found = torch.zeros_like(lengths)
        for size in range(1, longest + 1):
            suffix_token = texts.gather(1, (lengths[:, None] - size).clamp(min=0))
            matching = matching & (positions >= size) & (texts.roll(size, 1) == suffix_token)
            if size >= shortest:
                found = torch.where(matching.any(1), (matching * positions).amax(1), found)
        return found

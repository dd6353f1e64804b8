"""Every op in plain torch. This defines what each one means; tuned back ends override them and are tested against it.

Nothing here reads a value back to the host or has a shape that depends on one, so it runs on any device.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from surefoot.kernels import noise
from surefoot.kernels.reference.layers import ReferenceAttention, ReferenceLinear, ReferenceStack
from surefoot.kernels.types import (
    Attention,
    AttentionSpec,
    Bias,
    Fault,
    Layer,
    Linear,
    Masks,
    Penalties,
    Projection,
    Stack,
    VerifyBatch,
    VerifyResult,
)


class Kernels:
    name = "reference"
    verify: Callable[[VerifyBatch], VerifyResult] | None = None
    """Every verification rule at once, if a back end has that. The reference is spec_decode/verifier.py."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def builds(self) -> int:
        """Grows whenever a kernel is compiled on first use."""
        return 0

    def linear(self, projection: Projection, gate: Projection | None = None) -> Linear:
        """A layer that owns a copy of its weights. With a gate it computes silu(gate(x)) * projection(x)."""
        return ReferenceLinear(projection, gate, self.device)

    def attention(self, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype) -> Attention:
        return ReferenceAttention(spec, num_blocks, dtype, self.device)

    def cached_numbers(self, spec: AttentionSpec) -> int:
        """What `attention` keeps for each token."""
        return 2 * spec.kv_heads * spec.head_dim

    def stack(self, layers: Sequence[Layer], attentions: Sequence[Attention]) -> Stack:
        """Of this back end's own layers."""
        return ReferenceStack(layers, attentions)

    def adjust(
        self, logits: Tensor, slots: Tensor, masks: Masks | None, bias: Bias | None, penalties: Penalties | None
    ) -> None:
        """The next three ops, in order and in place. A back end may make one pass of them."""
        if masks is not None:
            self.mask(logits, *masks)
        if bias is not None:
            self.add_bias(logits, slots, bias)
        if penalties is not None:
            self.penalize(logits, slots, *penalties)

    def mask(self, logits: Tensor, masks: Tensor, mask_rows: Tensor) -> None:
        """Sets logits[r, t] to -inf unless bit t of masks[mask_rows[r]] is set. `masks` is int32, low bit first."""
        logits.masked_fill_(self._bits(masks, mask_rows, logits.shape[1]) == 0, -math.inf)

    def _bits(self, masks: Tensor, mask_rows: Tensor, vocab: int) -> Tensor:
        bits = masks[mask_rows, :, None] >> torch.arange(32, dtype=torch.int32, device=self.device)
        return bits.flatten(1)[:, :vocab] & 1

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
        """Applies the penalties in place, to the tokens in `subject` if it is given.

        penalties: [slots, 3] repetition, frequency, presence.
        counts: [slots, vocab] int32, twice a token's occurrences in the output plus one if the prompt has it.
        drafts, counted: [rows, depth] tokens, and whether each counts as part of that row's output.
        """
        counts = counts[slots].scatter_add(1, drafts, 2 * counted.int())
        if subject is not None:
            counts *= self._bits(*subject, logits.shape[1])
        repetition, frequency, presence = penalties[slots].split([1, 1, 1], dim=1)
        scaled = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits.copy_(torch.where(counts > 0, scaled - frequency * (counts >> 1) - presence * (counts > 1), logits))

    def truncate(self, logits: Tensor, truncation_params: Tensor) -> None:
        """Applies temperature, min-p, top-k and top-p in place, leaving the highest score at zero.

        shaping: [rows, 4] in that order. A row at temperature 0 is left alone, and top-k 0 keeps all.
        Each cut is a threshold, so tokens that tie with the last one kept are kept too.
        """
        temperature, min_p, top_k, top_p = truncation_params.split([1, 1, 1, 1], dim=1)
        top = logits.amax(1, keepdim=True)
        scores = (logits - top) / temperature
        ranked = scores.sort(descending=True).values
        last = torch.where(top_k > 0, top_k, math.inf).clamp(max=logits.shape[1]).long() - 1
        floor = torch.maximum(min_p.log(), ranked.gather(1, last))
        mass = torch.where(ranked < floor, 0, ranked.exp()).double().cumsum(1)
        last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
        floor = torch.where(top_p < 1, ranked.gather(1, last), floor)
        scores = torch.where(scores < floor, -math.inf, scores)
        logits.copy_(torch.where((temperature > 0) & top.isfinite(), scores, logits))

    def log_softmax(self, scores: Tensor) -> Tensor:
        return scores.log_softmax(1)

    def uniform(self, seeds: Tensor, counters: Tensor) -> Tensor:
        """One number in [0, 1) for each pair; the two have one shape."""
        return noise.uniform(seeds, counters)

    def draw(self, scores: Tensor, seeds: Tensor, counters: Tensor, greedy: Tensor) -> tuple[Tensor, Tensor]:
        """A token from each row's softmax, or its first maximum where `greedy`, and each row's `Fault`.

        A row with a fault gives token 0.
        """
        top = scores.amax(1, keepdim=True)
        noisy = scores - top + noise.gumbel(seeds, counters, scores.shape[1])
        faults = torch.where(top.isfinite(), Fault.NONE, torch.where(top == -math.inf, Fault.EMPTY, Fault.NOT_FINITE))[
            :, 0
        ]
        return torch.where(greedy[:, None], scores, noisy).argmax(1) * (faults == Fault.NONE), faults.byte()

    def prepare_inputs(
        self, table: Tensor, slots: Tensor, starts: Tensor, query_start: Tensor, rows: int, lookahead: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The token, the position and the slot of each row of a pass.

        Sequence i begins at row query_start[i] and position starts[i]. A row takes the token `lookahead` past its
        position. Rows past the last sequence get position 0 of the table's last slot.
        """
        row = torch.arange(rows, device=self.device)
        owners = torch.searchsorted(query_start[1:-1], row, right=True)
        is_real = row < query_start[-1]
        positions = (row + (starts - query_start[:-1])[owners]) * is_real
        row_slots = torch.where(is_real, slots[owners], len(table) - 1)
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
        """Appends tokens[i, :kept[i]] to slot slots[i] of the table; what lies past that may change too. A slot that
        keeps nothing may repeat.

        tally: the counts that `penalize` takes, and [sequences, width] whether each token adds to them if it is kept.
        """
        offsets = torch.arange(tokens.shape[1], device=self.device)
        table[slots[:, None], lengths[slots, None] + offsets] = tokens
        lengths.index_add_(0, slots, kept)
        if tally is not None:
            counts, counted = tally
            added = 2 * (counted & (offsets < kept[:, None])).int()
            counts.view(-1).index_add_(0, (slots[:, None] * counts.shape[1] + tokens).flatten(), added.flatten())

    def find_ngram(
        self, tokens: Tensor, slots: Tensor, lengths: Tensor, length_bound: int, shortest: int, longest: int
    ) -> Tensor:
        """For each sequence tokens[slot, :length], the position that follows an earlier copy of its ending.

        The longest copy wins, up to `longest` tokens, and then the latest. With none of `shortest` tokens it is 0,
        which nothing precedes.
        """
        own = tokens[slots, :length_bound]
        starts = torch.arange(own.shape[1], device=self.device)
        matching = starts < lengths[:, None]
        found = torch.zeros_like(lengths)
        for size in range(1, longest + 1):
            wanted = own.gather(1, (lengths[:, None] - size).clamp(min=0))
            matching = matching & (starts >= size) & (own.roll(size, 1) == wanted)
            if size >= shortest:
                found = torch.where(matching.any(1), (matching * starts).amax(1), found)
        return found

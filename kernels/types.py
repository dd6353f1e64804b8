"""The arguments and results of the ops in base.py.

Activations and logits are float32, and indices are int64. Attention and a gated linear layer may answer in the weights'
dtype instead, because only another linear layer reads their output.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from surefoot.kernels.runtime.transfer import upload


class Fault(IntEnum):
    """Why no token could be drawn from a row of scores."""

    NONE = 0
    EMPTY = 1  # every score is -inf
    NOT_FINITE = 2  # a score is NaN or +inf


class Masks(NamedTuple):
    """A set of tokens for each row of logits. Token t is in a bitmask if bit t % 32 of its word t // 32 is set."""

    words: Tensor  # [masks, ceil(vocab / 32)] int32: the bitmasks
    rows: Tensor  # [rows] for each row of logits, the index of its bitmask in `words`


class Roles(NamedTuple):
    """Which tokens the penalties apply to and count, at each position of a draft.

    A role is a bitmask of such tokens. Which role a position has depends on where it lies in the structured output.
    """

    words: Tensor  # [roles, ceil(vocab / 32)] int32: the bitmasks
    # [rows, depth + 1] the role at each position, from the first after the sequence's confirmed tokens. Entries past
    # a row's own position are not read.
    paths: Tensor

    def counts(self, tokens: Tensor) -> Tensor:
        """[rows, n] -> [rows, n] bool: whether tokens[r, j] is in the role at position j of row r's path."""
        words = self.words[self.paths[:, : tokens.shape[1]], tokens // 32]
        return (words >> (tokens % 32)) & 1 == 1


class Bias(NamedTuple):
    """What is added to the logits of each slot."""

    table: Tensor  # [slots, vocab]
    is_used: Tensor  # [slots] bool; where it is false, the slot's row of the table is stale and is not added


class Penalties(NamedTuple):
    """The repetition, frequency and presence penalties, and the token counts that they depend on."""

    strengths: Tensor  # [slots, 3] repetition, frequency, presence
    counts: Tensor  # [slots, vocab] int32: twice a token's occurrences in the output, plus one if the prompt has it
    drafts: Tensor  # [rows, depth] draft tokens, which `counts` does not include yet
    counted: Tensor  # [rows, depth] bool: whether each draft token counts as part of that row's output
    subject: Masks | None  # the tokens that are penalized in each row; None for all


class Rule(IntEnum):
    """How a draft is verified. spec_decode/verifier.py defines the rules."""

    COUPLED = 0
    REJECTION = 1
    BLOCK = 2


class VerifyBatch(NamedTuple):
    """B drafts of up to K tokens, with the target's scores before each draft token and after the last."""

    scores: Tensor  # [rows, vocab] the output of the logits pipeline
    rows: Tensor  # [B, K + 1] entry j is the row of `scores` that follows the first j draft tokens
    x: Tensor  # [B, K] the draft tokens
    lengths: Tensor  # [B] the number of tokens in each draft
    draft_probs: Tensor  # [distributions, vocab] the distributions that draft tokens were drawn from
    draft_prob_rows: Tensor  # [B, K] each draft token's row of `draft_probs`; 0 for one proposed with certainty
    rules: Tensor  # [B] each sequence's `Rule`
    rules_in_use: frozenset[Rule]  # the values in `rules`, on the host
    seeds: Tensor  # [B]
    greedy: Tensor  # [B] bool
    counters: Tensor  # [B, K + 1] the noise counter for the draw at each position
    test_counters: Tensor  # [B, K] the noise counter for each draft token's ratio test


class VerifyResult(NamedTuple):
    """The outcome for each draft of a `VerifyBatch`."""

    accepted: Tensor  # [B] the number of draft tokens that are kept
    token: Tensor  # [B] the token that follows them
    fault: Tensor  # [B] a `Fault`: why that token could not be drawn


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor  # float32
    eps: float


class Activation(NamedTuple):
    """How a gate g is applied to a value v: g * sigmoid(slope * g + cubic * g^3) * (v + offset).

    First g is capped at `limit`, and v is clamped to within it. The defaults give SwiGLU.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0


SILU = Activation()
GELU_TANH = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's grouped-query attention with rotary embeddings.

    A row of its input has these heads, end to end: output gates if it has them, queries, keys and values. With no
    query heads, it only caches the keys and values.
    """

    heads: int
    kv_heads: int
    head_dim: int
    # [positions, 2 pairs] float32: cosines, then sines. Pair i is the dimensions i and i + head_dim / 2. With fewer
    # pairs than that, the other dimensions are not rotated.
    rope: Tensor
    window: int  # a token sees this many positions, counting back from its own
    query_norm: Norm | None = None  # applied to each head before RoPE
    key_norm: Norm | None = None  # with the same eps
    norms_values: bool = False  # each value head gets an RMS norm with that eps, and with no weight
    scale: float | None = None  # of the scores, if not 1 / sqrt(head_dim)
    query_scales: Tensor | None = None  # [positions] float32: multiplies the queries at each position
    soft_cap: float | None = None  # a scaled score becomes soft_cap * tanh(score / soft_cap)
    sinks: Tensor | None = None  # [heads] float32: one more score in each head's softmax, whose value is zero
    has_output_gate: bool = False  # the output is multiplied by the sigmoid of the gates
    reuses_kv: bool = False  # the input has no keys or values, as another layer caches them
    uses_window_table: bool = False  # its blocks are listed in `PagedBatch.window_table`
    is_causal: bool = True  # otherwise a token also sees the later tokens that its sequence has in the pass

    @property
    def input_heads(self) -> tuple[int, int, int, int]:
        """The numbers of gates, queries, keys and values in a row of the input."""
        kv_heads = 0 if self.reuses_kv else self.kv_heads
        return self.heads if self.has_output_gate else 0, self.heads, kv_heads, kv_heads

    @property
    def score_scale(self) -> float:
        return float(1 / np.sqrt(np.float32(self.head_dim))) if self.scale is None else self.scale


@dataclass(frozen=True)
class PagedBatch:
    """The attention metadata of one forward pass: each token's sequence, position and KV blocks.

    The tensors hold the true values, on the device. The host knows only the upper bounds.
    """

    positions: Tensor  # [tokens] each token's position in its sequence
    slots: Tensor  # [tokens] each token's row of block_table
    # [sequences + 1] where each sequence's tokens start. Tokens past the last entry are padding, with any output.
    query_start: Tensor
    block_table: Tensor  # [slots, blocks] the ids of each slot's KV blocks, in order
    query_bounds: Sequence[int]  # for each sequence, an upper bound on its tokens in this pass
    context_bound: int  # greater than every position
    wanted_rows: Tensor | None = None  # if given, the model's output for any other token may be anything
    # As block_table, for the layers whose blocks are freed behind a window. Entries for those blocks are stale.
    window_table: Tensor | None = None
    # [sequences] a recurrent state is saved up to this position. No later pass may start before it, or change a token
    # before it. By default that is the end of the sequence's tokens in this pass.
    confirmed_lengths: Tensor | None = None
    # [slots, blocks] the snapshot to take when a saved state reaches the end of a block, or NO_SNAPSHOT.
    snapshot_table: Tensor | None = None
    layer_inputs: Tensor | None = None  # [layers, tokens, width] per-layer embeddings, for `LayerInputOp`

    def table(self, is_windowed: bool) -> Tensor:
        """The block table of a layer."""
        return self.window_table if is_windowed and self.window_table is not None else self.block_table

    @classmethod
    def of(cls, block_table: Tensor, slots: Tensor, starts: Tensor, lengths: Sequence[int], context_bound: int) -> Self:
        """A batch without padding. Sequence i is `lengths[i]` tokens of slot `slots[i]`, from position `starts[i]`."""
        device = slots.device
        seq_idx = upload([idx for idx, length in enumerate(lengths) for _ in range(length)], device)
        offsets = upload([offset for length in lengths for offset in range(length)], device)
        query_start = upload([0, *accumulate(lengths)], device)
        return cls(starts[seq_idx] + offsets, slots[seq_idx], query_start, block_table, lengths, context_bound)


class Linear(Protocol):
    """A linear layer, whose weights lie in the backend's own layout."""

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, wanted: Masks | None = None
    ) -> Tensor:
        """[rows, inputs] -> [rows, outputs]: residual + layer(norm(x)). Outputs not in `wanted` may be anything."""

    def embed(self, ids: Tensor) -> Tensor:
        """[rows] -> [rows, inputs]: rows of the matrix. This lets a tied embedding and lm_head be held once."""


class Attention(Protocol):
    """One layer's attention, with that layer's KV cache in the backend's own layout."""

    def __call__(self, qkv: Tensor, batch: PagedBatch, /) -> Tensor:
        """[tokens, input heads * head_dim] -> [tokens, heads * head_dim]. Applies RoPE, caches, then attends."""

    def sharing_cache(self, spec: AttentionSpec) -> "Attention":
        """Attention on this one's KV cache. Its spec has `reuses_kv` to only read that, or no heads to only fill it."""

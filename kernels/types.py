"""What the ops take. A back end keeps weights and caches in its own layout, behind `Linear` and `Attention`.

Activations and logits are float32, and indices are int64. Only attention and a gated layer may answer in the weights'
type, as nothing but a `Linear` reads them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple, Protocol, Self

from torch import Tensor

from surefoot.kernels.runtime.memory import upload


class Fault(IntEnum):
    """Why a row of scores gave no token."""

    NONE = 0
    EMPTY = 1  # every score is -inf
    NOT_FINITE = 2  # a score is NaN or +inf


class Masks(NamedTuple):
    """Which tokens each row of logits may take, as `Kernels.mask` reads it."""

    words: Tensor  # [masks, ceil(vocab / 32)] int32
    rows: Tensor  # [rows] each row's mask


class Roles(NamedTuple):
    """Which tokens penalties apply to and count, at each position from a slot's confirmed tokens on."""

    words: Tensor  # [roles, ceil(vocab / 32)] int32
    paths: Tensor  # [rows, depth + 1] the role at each position; those past a row's own are not read

    def counts(self, tokens: Tensor) -> Tensor:
        """Whether tokens[r, j] is counted at position j of row r's path."""
        words = self.words[self.paths[:, : tokens.shape[1]], tokens // 32]
        return words >> tokens % 32 & 1 == 1


class Bias(NamedTuple):
    table: Tensor  # [slots, vocab]
    is_used: Tensor  # [slots] bool; the other rows of the table are stale


class Penalties(NamedTuple):
    """As `Kernels.penalize` takes them."""

    strengths: Tensor
    counts: Tensor
    drafts: Tensor
    counted: Tensor
    subject: Masks | None


class Rule(IntEnum):
    """How a draft is verified."""

    COUPLED = 0
    REJECTION = 1
    BLOCK = 2


class VerifyBatch(NamedTuple):
    """B drafts of up to K tokens, with the target's scores before each token and after the last."""

    scores: Tensor  # [rows, vocab], out of the logits pipeline
    rows: Tensor  # [B, K + 1] the row of scores that follows j drafts
    x: Tensor  # [B, K]
    lengths: Tensor  # [B]
    draft_probs: Tensor  # [laws, vocab] the distributions that drafts were drawn from
    draft_prob_rows: Tensor  # [B, K] each draft's; 0 for one that was certain
    rules: Tensor  # [B]
    rules_in_use: frozenset[Rule]
    seeds: Tensor  # [B]
    greedy: Tensor  # [B]
    counters: Tensor  # [B, K + 1] for the draw at each position
    test_counters: Tensor  # [B, K] for the ratio tests


class VerifyResult(NamedTuple):
    accepted: Tensor  # [B] drafts kept
    token: Tensor  # [B] the token after them
    fault: Tensor  # [B] if it could not be drawn, why


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor  # float32
    eps: float


class Projection(NamedTuple):
    """A linear layer as a checkpoint has it."""

    weight: Tensor  # [outputs, inputs], in the type that it is to be kept in
    bias: Tensor | None = None
    as_int8: bool = False  # keep it as quantization.py rounds it; a GPU's activations still take the weight's type


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Tensor  # [positions, head_dim] float32: cosines, then sines
    window: int  # a token sees this many positions, its own included
    query_norm: Norm | None = None  # per head, before the rotation; given together with key_norm
    key_norm: Norm | None = None


@dataclass(frozen=True)
class PagedBatch:
    """Where the tokens of one forward pass belong. The device has true positions; the host has upper bounds."""

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens] each token's row of block_table
    query_start: Tensor  # [sequences + 1]; tokens past the last are padding, and their outputs may be anything
    block_table: Tensor  # [slots, blocks]
    query_bounds: Sequence[int]  # on each sequence's tokens
    context_bound: int  # above every position

    @classmethod
    def of(cls, block_table: Tensor, slots: Tensor, starts: Tensor, lengths: Sequence[int], context_bound: int) -> Self:
        """Sequence i is `lengths[i]` tokens of slot `slots[i]`, from position `starts[i]` on."""
        owners = upload([owner for owner, length in enumerate(lengths) for _ in range(length)], slots.device)
        offsets = upload([offset for length in lengths for offset in range(length)], slots.device)
        query_start = upload([0, *accumulate(lengths)], slots.device)
        return cls(starts[owners] + offsets, slots[owners], query_start, block_table, lengths, context_bound)


class Linear(Protocol):
    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, wanted: Masks | None = None
    ) -> Tensor:
        """[rows, inputs] -> [rows, outputs]: residual + layer(norm(x)). What is not `wanted` may be anything."""

    def embed(self, ids: Tensor) -> Tensor:
        """Rows of the weight, so that a tied embedding and output layer are held once."""


class Attention(Protocol):
    """One layer's attention, with its share of the KV cache."""

    def __call__(self, qkv: Tensor, batch: PagedBatch) -> Tensor:
        """[tokens, (heads + 2 kv_heads) head_dim] -> [tokens, heads head_dim]. Rotates, caches, then attends."""


@dataclass(frozen=True)
class Layer:
    """The transformer layer that models and EAGLE heads are both built from."""

    attention_norm: Norm | None
    qkv: Linear
    attention_spec: AttentionSpec
    attention_out: Linear
    mlp_norm: Norm
    gated_up: Linear
    down: Linear

    def forward(self, x: Tensor, residual: Tensor, attention: Attention, batch: PagedBatch) -> Tensor:
        """Attention reads `x` and adds to `residual`. The two differ only in an EAGLE-3 head's first layer."""
        x = self.attention_out(attention(self.qkv(x, self.attention_norm), batch), residual=residual)
        return self.down(self.gated_up(x, self.mlp_norm), residual=x)


class Stack(Protocol):
    """A model's layers, with their caches."""

    def __call__(self, x: Tensor, batch: PagedBatch, first: int, end: int) -> Tensor:
        """[tokens, hidden] through the layers from `first` up to `end`."""

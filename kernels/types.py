"""The arguments and results of the ops in base.py.

Activations and logits are float32, and indices are int64. Attention and a gated linear layer may answer in the weights'
dtype instead, because only another linear layer reads their output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple, Protocol, Self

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


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's causal, grouped-query attention with rotary embeddings."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Tensor  # [positions, head_dim] float32: cosines, then sines
    window: int  # a token sees this many positions, its own included
    query_norm: Norm | None = None  # applied to each head before RoPE; given together with key_norm
    key_norm: Norm | None = None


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

    def __call__(self, qkv: Tensor, batch: PagedBatch) -> Tensor:
        """[tokens, (heads + 2 kv_heads) head_dim] -> [tokens, heads head_dim]. Applies RoPE, caches, then attends."""


class LinearOp(NamedTuple):
    """A linear layer in an `OpList`."""

    linear: Linear
    norm: Norm | None = None  # applied to the input
    adds_residual: bool = False  # the output is added to the residual stream, and the sum is the op's result


class AttentionOp(NamedTuple):
    """Attention in an `OpList`."""

    attention: Attention


Op = LinearOp | AttentionOp


class OpList(Protocol):
    """Runs a model's layers as a chain of ops, each of which reads the result of the one before.

    Two ops in a row must not both add the residual, as the second would overwrite its own input.
    """

    def __call__(self, x: Tensor, residual: Tensor, batch: PagedBatch, start: int, end: int) -> Tensor:
        """Runs the ops from `start` up to `end`, the first on `x`. Returns the new [tokens, hidden] residual stream."""

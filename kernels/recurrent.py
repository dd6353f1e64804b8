"""The token mixers that hybrid models have in place of attention: a short convolution, and the gated delta rule."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.types import Norm, PagedBatch

L2_NORM_EPS = 1e-6
"""Of the delta rule's queries and keys."""


@dataclass(frozen=True)
class ShortConvSpec:
    """LFM2's gated convolution. A row of its input is B, C and x, end to end, and its output is C * conv(B * x)."""

    weight: Tensor  # [taps, channels] float32; the last tap is for the token itself
    bias: Tensor | None = None  # [channels] float32
    uses_window_table: bool = False  # its blocks are listed in `PagedBatch.window_table`


class ShortConv(ABC):
    """One layer's convolution. Its inputs are cached by position, as KV is, so a rejected draft needs no undoing."""

    def __init__(self, spec: ShortConvSpec, num_blocks: int) -> None:
        self.spec = spec
        self.taps, self.channels = spec.weight.shape
        self.inputs = lazy_zeros((num_blocks, BLOCK_SIZE, self.channels), torch.float32, spec.weight.device)

    @abstractmethod
    def __call__(self, x: Tensor, batch: PagedBatch) -> Tensor:
        """[tokens, 3 channels] -> [tokens, channels]"""


@dataclass(frozen=True)
class DeltaRuleSpec:
    """One layer's gated delta rule (Yang et al., arXiv 2412.06464), with its convolution and its output norm.

    A row of its input is z, q, k, v, b and a, end to end. First q, k and v go through the convolution and SiLU. Then q
    and k are scaled to length 1, and q by 1 / sqrt(key_dim) too. Each value head has a [key_dim, value_dim] state S:

        S *= exp(decay_rate * softplus(a + decay_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        output = norm(q @ S) * silu(z)
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv: Tensor  # [taps, conv_channels] float32; the last tap is for the token itself
    decay_rates: Tensor  # [value_heads] float32, below zero
    decay_biases: Tensor  # [value_heads] float32
    norm: Norm  # of each value head
    # Value head h reads key head h % key_heads, as in a GGUF file. Otherwise neighbouring value heads share one.
    tiles_key_heads: bool
    max_unconfirmed: int  # the most tokens that a sequence's passes may run past its confirmed length

    @property
    def taps(self) -> int:
        return len(self.conv)

    @property
    def output_width(self) -> int:
        """That of z too."""
        return self.value_heads * self.value_dim

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.output_width

    @property
    def ring_width(self) -> int:
        """The part of an input row that bears on later tokens: all but z."""
        return self.conv_channels + 2 * self.value_heads

    @property
    def ring_length(self) -> int:
        """The unconfirmed tokens, and those before them that the convolution reads."""
        return self.max_unconfirmed + self.taps - 1


class DeltaRule(ABC):
    """One layer's delta rule, with a state for each slot.

    A state cannot be rolled back, so it is saved only up to a confirmed position. The inputs past that position are
    kept in a ring. A pass first runs the state through the inputs before its own start, which are the accepted draft
    tokens, and then through its own rows. It saves the state on the way, at the new confirmed position.

    Every token takes the same step, so a state has the same bits however its tokens were split into passes. A pass that
    starts at position 0 starts from zeros. A slot without a state is padding.
    """

    def __init__(self, spec: DeltaRuleSpec, state_floats: int, num_states: int, num_snapshots: int) -> None:
        """Each tensor has one more row, to which a kernel may write what it has no use for."""
        device = spec.conv.device
        self.spec = spec
        self.num_states = num_states
        self.states = lazy_zeros((num_states + 1, state_floats), torch.float32, device)  # in the backend's own layout
        self.saved_positions = lazy_zeros((num_states + 1,), torch.int64, device)  # the tokens that are in each state
        # The input at position p is in row p % ring_length.
        self.ring = lazy_zeros((num_states + 1, spec.ring_length, spec.ring_width), torch.float32, device)
        self.snapshot_states = lazy_zeros((num_snapshots + 1, state_floats), torch.float32, device)
        # The last inputs before a snapshot's position. Only the convolution's channels are written.
        self.snapshot_inputs = lazy_zeros((num_snapshots + 1, spec.taps - 1, spec.conv_channels), torch.float32, device)

    @abstractmethod
    def __call__(self, x: Tensor, batch: PagedBatch) -> Tensor:
        """[tokens, output_width + ring_width] -> [tokens, output_width]"""

    def restore(self, slots: Tensor, snapshots: Tensor, positions: Tensor) -> None:
        """Makes each of the slots go on from its snapshot, which was taken at its position."""
        spec = self.spec
        self.states[slots] = self.snapshot_states[snapshots]
        self.saved_positions[slots] = positions
        earlier = positions[:, None] + torch.arange(1 - spec.taps, 0, device=positions.device)
        self.ring[slots[:, None], earlier % spec.ring_length, : spec.conv_channels] = self.snapshot_inputs[snapshots]

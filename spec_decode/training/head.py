"""What the heads that can be trained have in common.

The engine runs saved heads with other code, in `engine/models/heads/`. A head's parameters have the names of the
speculators format, and are stored in training checkpoints too, so they must not change.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from surefoot.spec_decode.training.batch import TrainingBatch

ROPE_THETA = 10_000.0
MIN_CHANNEL_RMS = 0.05
"""So that calibration does not blow up a channel that is nearly always zero."""


@dataclass(frozen=True)
class TargetParts:
    """The sizes and the weights that a head takes from its target."""

    aux_hidden_state_layers: tuple[int, ...]
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    norm_eps: float
    mask_token_id: int  # stands for the unknown tokens of a DSpark block
    embedding: Tensor  # [vocab, hidden]
    lm_head: Tensor  # [vocab, hidden]
    final_norm: Tensor  # [hidden]

    @property
    def hidden_size(self) -> int:
        return len(self.final_norm)


class TrainableHead(nn.Module, ABC):
    """A head as a torch module that predicts every draft of a batch at once.

    The embedding and the lm_head are the target's, and are frozen. So even with little data, tokens that training never
    saw keep their meaning.
    """

    batch_size: ClassVar[int]  # examples in an update
    trained_steps: ClassVar[int]  # of each draft

    def __init__(self, target: TargetParts, draft_vocab: Tensor) -> None:
        """`draft_vocab` has the target's ids of the tokens that can be drafted, in ascending order."""
        super().__init__()
        self.draft_vocab = nn.Buffer(draft_vocab, persistent=False)
        self.embedding = nn.Buffer(target.embedding, persistent=False)
        self.lm_head: Tensor = nn.Buffer(target.lm_head[draft_vocab], persistent=False)

    @abstractmethod
    def calibrate(self, batch: TrainingBatch) -> None:
        """Sets the inputs' scales so that each channel has an RMS of 1, as a few of a target's dwarf all the others."""

    @abstractmethod
    def loss(self, batch: TrainingBatch, generator: torch.Generator) -> Tensor:
        """The loss against the target's distributions. Any random choice comes from `generator`, on the CPU.

        Both sides are under the grammar's mask, as they are when drafting. So the head spends no capacity on what the
        grammar will tell it.
        """

    @abstractmethod
    def unroll(self, batch: TrainingBatch) -> Iterator[Tensor]:
        """Yields [drafts, draft vocab] logits for each step, given the true tokens before it."""

    def finish(self) -> None:
        """Ends training, and leaves the parameters in the form in which they are saved."""

    @abstractmethod
    def saved_config(self) -> dict[str, Any]:
        """The keys of the speculators format that are particular to this kind of head."""


def apply_rope(x: Tensor, positions: Tensor) -> Tensor:
    """Rotates [rows, heads, head_dim] by [rows] positions."""
    head_dim = x.shape[2]
    frequencies = ROPE_THETA ** -(torch.arange(0, head_dim, 2, device=x.device) / head_dim)
    angles = (positions[:, None] * frequencies)[:, None]
    first, second = x.chunk(2, dim=2)
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)


class GatedMlp(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.as_tensor(self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x)))

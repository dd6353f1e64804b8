"""Rotary position embeddings, as a transformers config describes them."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
"""The other types change their frequencies with the sequence's length, which would invalidate cached keys."""


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # [pairs], for the dimensions that are rotated
    scale: float = 1.0  # multiplies the cosines and sines
    position_offset: int = 0  # is added to each position

    @classmethod
    def from_config(cls, config: Any, head_dim: int, layer_type: str | None = None) -> Self:
        """`layer_type` is given if the config has parameters for each type of layer."""
        parameters = config.rope_parameters if layer_type is None else config.rope_parameters[layer_type]
        rope_type = parameters.get("rope_type", "default")
        rotated_dim = int(head_dim * parameters.get("partial_rotary_factor", 1))
        if not 0 <= rotated_dim <= head_dim:
            raise ValueError(f"its RoPE rotates {rotated_dim} of {head_dim} dimensions")
        if rope_type == "default":
            return cls(1.0 / parameters["rope_theta"] ** (torch.arange(0, rotated_dim, 2).float() / rotated_dim))
        # Imported late, so that the other tensor-parallel ranks need not load transformers.
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=layer_type)
        return cls(frequencies[: rotated_dim // 2], scale)  # proportional RoPE lists the other pairs as zeros

    def table(self, num_positions: int) -> Tensor:
        """[positions, 2 pairs]: cosines, then sines."""
        positions = torch.arange(num_positions, dtype=torch.float32) + self.position_offset
        angles = positions[:, None] * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self.scale)


def all_rope_parameters(config: Any) -> list[dict[str, Any]]:
    """Those of each type of layer, or else the one set that all layers share."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [entry for entry in parameters.values() if isinstance(entry, dict)] or [parameters]


def stated_context_length(config: Any) -> int:
    """The context that a config allows. YaRN may extend it while max_position_embeddings keeps its old value."""
    length = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        length = max(length, rope["factor"] * rope["original_max_position_embeddings"])
    return int(length)

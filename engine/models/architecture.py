"""What our own decoder needs to know from a transformers config, and which settings it lacks."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from surefoot.errors import ModelError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
FAMILY_NAMES = "Llama, Mistral, Qwen2 and Qwen3"
# The other kinds change with the sequence's length, which would outdate cached keys.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def _head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def lacking_setting(config: Any) -> str | None:
    rope = config.rope_parameters
    rope_type = rope.get("rope_type", "default")
    settings = {
        f"RoPE of type {rope_type!r}": rope_type in _ROPE_TYPES,
        "partial RoPE": rope.get("partial_rotary_factor", 1) == 1 and _head_dim(config) % 2 == 0,
        f"the activation {config.hidden_act!r}": config.hidden_act in ("silu", "swish"),
        "KV heads that do not divide its heads": config.num_attention_heads % config.num_key_value_heads == 0,
    }
    return next((setting for setting, is_supported in settings.items() if not is_supported), None)


def stated_context(config: Any) -> int:
    """Qwen's recipe adds YaRN and leaves max_position_embeddings as it was."""
    rope = getattr(config, "rope_parameters", None) or {}
    stretch = rope.get("factor") if rope.get("rope_type") == "yarn" else None
    return int(
        max(config.max_position_embeddings, stretch * rope["original_max_position_embeddings"] if stretch else 0)
    )


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    windows: tuple[int | None, ...]  # one for each layer
    norm_eps: float
    norms_heads: bool
    ties_embeddings: bool
    rope_frequencies: Tensor  # [head_dim / 2]
    rope_scale: float

    @classmethod
    def of(cls, name: str, config: Any) -> Self:
        if setting := lacking_setting(config):
            raise ModelError(f"{name!r} uses {setting}, which is not supported; choose a model without it")
        head_dim, rope = _head_dim(config), config.rope_parameters
        rope_type = rope.get("rope_type", "default")
        if rope_type == "default":
            frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
        else:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # late, as further ranks need not load it

            frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config)

        window = None if config.model_type == "llama" else config.sliding_window
        kinds = ["sliding_attention"] * config.num_hidden_layers
        if config.model_type in ("qwen2", "qwen3"):
            kinds = config.layer_types
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            context_length=stated_context(config),
            windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
            norm_eps=config.rms_norm_eps,
            norms_heads=config.model_type == "qwen3",
            ties_embeddings=config.tie_word_embeddings,
            rope_frequencies=frequencies,
            rope_scale=scale,
        )

    def rope_table(self, positions: int) -> Tensor:
        """[positions, head_dim]: cosines, then sines."""
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * self.rope_frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.rope_scale

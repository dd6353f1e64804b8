"""What the decoder needs to know from a transformers config, and what it refuses."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from surefoot.errors import ModelError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# The other kinds change with the sequence's length, which would outdate cached keys.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def check_supported(name: str, raw_config: dict[str, Any]) -> None:
    family, classes = raw_config.get("model_type"), raw_config.get("architectures") or []
    if family not in FAMILIES or not all(str(entry).endswith("ForCausalLM") for entry in classes):
        raise ModelError(
            f"{name!r} has the architecture {classes[0] if classes else family!r} (model_type {family!r}), which is "
            "not supported; use a Llama, Mistral, Qwen2 or Qwen3 causal language model"
        )
    if raw_config.get("quantization_config"):
        raise ModelError(f"{name!r} is quantized, which is not supported; use its 16-bit or 32-bit original")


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
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        rope = config.rope_parameters
        rope_type = rope.get("rope_type", "default")
        for setting, is_supported in {
            f"RoPE of type {rope_type!r}": rope_type in _ROPE_TYPES,
            "partial RoPE": rope.get("partial_rotary_factor", 1) == 1 and head_dim % 2 == 0,
            f"the activation {config.hidden_act!r}": config.hidden_act in ("silu", "swish"),
            "KV heads that do not divide its heads": config.num_attention_heads % config.num_key_value_heads == 0,
        }.items():
            if not is_supported:
                raise ModelError(f"{name!r} uses {setting}, which is not supported; choose a model without it")
        if rope_type == "default":
            frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
        else:
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config)
        context_length = config.max_position_embeddings
        if rope_type == "yarn" and rope.get(
            "factor"
        ):  # Qwen's recipe adds YaRN and leaves the stated context as it was
            context_length = max(context_length, int(rope["original_max_position_embeddings"] * rope["factor"]))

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
            context_length=context_length,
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

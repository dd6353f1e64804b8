"""Gemma 2 and Gemma 3."""

from dataclasses import dataclass, replace
from typing import Any

from surefoot.engine.models.architecture import Architecture, windows_by_layer_type
from surefoot.engine.models.layers.attention import QK_NORM_NAMES, AttentionSettings, SelfAttention
from surefoot.engine.models.layers.base import FeedForward, TokenMixer, with_output_norm
from surefoot.engine.models.layers.mlp import read_gated_mlp
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.engine.models.rope import Rope
from surefoot.kernels.types import GELU_TANH


@dataclass(frozen=True, kw_only=True)
class Gemma2(Architecture):
    """Each half of a layer has a norm after it too. Some layers have a sliding window, and scores are soft-capped."""

    family_name = "Gemma 2"
    activations = ("gelu_pytorch_tanh", "gelu_new")
    norm_offset = 1.0

    attention_scale: float
    attention_soft_cap: float | None

    @classmethod
    def read_fields(cls, config: Any) -> dict[str, Any]:
        return super().read_fields(config) | {
            "embedding_scale": config.hidden_size**0.5,
            "logit_soft_cap": config.final_logit_softcapping,
            "attention_scale": getattr(config, "query_pre_attn_scalar", 1) ** -0.5,
            "attention_soft_cap": getattr(config, "attn_logit_softcapping", None),
        }

    @classmethod
    def sliding_windows(cls, config: Any) -> list[int | None]:
        return windows_by_layer_type(config)

    def attention_settings(self, index: int) -> AttentionSettings:
        return replace(super().attention_settings(index), scale=self.attention_scale, soft_cap=self.attention_soft_cap)

    def read_mixer(self, reader: LayerReader, prefix: str, index: int) -> TokenMixer[Any]:
        input_norm = reader.norm(f"{prefix}.input_layernorm", self.hidden_size)
        output_norm = reader.norm(f"{prefix}.post_attention_layernorm", self.hidden_size)
        return SelfAttention(reader, f"{prefix}.self_attn", self.attention_settings(index), input_norm, output_norm)

    def read_feed_forward(self, reader: LayerReader, prefix: str, index: int) -> FeedForward:
        mlp = self.read_mlp(reader, prefix, self.intermediate_size)
        return with_output_norm(mlp, reader.norm(f"{prefix}.post_feedforward_layernorm", self.hidden_size))

    def read_mlp(self, reader: LayerReader, prefix: str, size: int) -> FeedForward:
        norm = reader.norm(f"{prefix}.pre_feedforward_layernorm", self.hidden_size)
        return read_gated_mlp(reader, f"{prefix}.mlp", norm, size, GELU_TANH)


@dataclass(frozen=True, kw_only=True)
class Gemma3(Gemma2):
    """Norms each query and key head in place of capping the scores. Layers with a window have a RoPE of their own."""

    family_name = "Gemma 3"

    window_rope: Rope

    @classmethod
    def read_fields(cls, config: Any) -> dict[str, Any]:
        window_rope = cls.read_rope(config, "sliding_attention")
        return super().read_fields(config) | {"window_rope": window_rope, "attention_soft_cap": None}

    @classmethod
    def read_rope(cls, config: Any, layer_type: str = "full_attention") -> Rope:
        layer_type = layer_type if layer_type in config.layer_types else config.layer_types[0]
        return Rope.from_config(config, cls.read_head_sizes(config, layer_type)[1], layer_type)

    @classmethod
    def read_head_sizes(cls, config: Any, layer_type: str = "full_attention") -> tuple[int, int]:
        return super().read_head_sizes(config)

    def attention_settings(self, index: int) -> AttentionSettings:
        rope = self.window_rope if self.windows[index] else self.rope
        return replace(super().attention_settings(index), rope=rope, qk_norm_names=QK_NORM_NAMES)

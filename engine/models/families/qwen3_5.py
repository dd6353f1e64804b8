"""Qwen3.5, and the later releases that share its model_type, such as Qwen3.6."""

from dataclasses import dataclass, replace
from typing import Any

from surefoot.engine.models.families.qwen3 import Qwen3
from surefoot.engine.models.layers.attention import AttentionSettings
from surefoot.engine.models.layers.base import FeedForward, TokenMixer
from surefoot.engine.models.layers.delta_net import DeltaNetSettings, GatedDeltaNet
from surefoot.engine.models.layers.experts import ExpertSettings, read_experts
from surefoot.engine.models.layers.reader import LayerReader


@dataclass(frozen=True, kw_only=True)
class Qwen35(Qwen3):
    """Most layers have a gated delta net. The others have Qwen3's attention, with an output gate and partial RoPE."""

    family_name = "Qwen3.5"
    layer_types = ("linear_attention", "full_attention")
    has_partial_rope = True
    norm_offset = 1.0

    delta_net: DeltaNetSettings
    attention_layers: frozenset[int]

    @classmethod
    def unsupported_setting(cls, config: Any) -> str | None:
        if (gate := getattr(config, "output_gate_type", None) or "silu") not in cls.activations:
            return f"the output_gate_type {gate!r}"
        if config.linear_num_value_heads % config.linear_num_key_heads:
            return "linear attention whose key heads do not divide its value heads"
        return super().unsupported_setting(config)

    @classmethod
    def read_fields(cls, config: Any) -> dict[str, Any]:
        delta_net = DeltaNetSettings(
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
        )
        attention_layers = frozenset(index for index, kind in enumerate(config.layer_types) if kind == "full_attention")
        return super().read_fields(config) | {"delta_net": delta_net, "attention_layers": attention_layers}

    def attention_settings(self, index: int) -> AttentionSettings:
        return replace(super().attention_settings(index), rotates_first_dims=True, has_output_gate=True)

    def read_mixer(self, reader: LayerReader, prefix: str, index: int) -> TokenMixer[Any]:
        if index in self.attention_layers:
            return super().read_mixer(reader, prefix, index)
        norm = reader.norm(f"{prefix}.input_layernorm", self.hidden_size)
        return GatedDeltaNet(reader, f"{prefix}.linear_attn", self.delta_net, norm)

    def tensor_parallel_obstacle(self, world_size: int) -> str | None:
        net = self.delta_net
        if net.key_heads % world_size:
            return f"that does not divide the {net.key_heads} key heads of its linear attention"
        if net.tiles_key_heads and net.value_heads > net.key_heads:
            return "its GGUF file has reordered the heads of its linear attention, which its safetensors have not"
        return super().tensor_parallel_obstacle(world_size)


class Qwen35Moe(Qwen35):
    """Has experts in place of each MLP, and one more that every token takes."""

    @classmethod
    def read_fields(cls, config: Any) -> dict[str, Any]:
        experts = ExpertSettings(
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            size=config.moe_intermediate_size,
            shared_size=config.shared_expert_intermediate_size,
        )
        return super().read_fields(config) | {"experts": experts}

    def read_feed_forward(self, reader: LayerReader, prefix: str, index: int) -> FeedForward:
        return read_experts(
            reader, f"{prefix}.mlp", reader.norm(f"{prefix}.post_attention_layernorm", self.hidden_size)
        )

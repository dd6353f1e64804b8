"""LFM2 and LFM2.5, dense and with experts."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.layers.attention import AttentionSettings, SelfAttention
from surefoot.engine.models.layers.base import FeedForward, TokenMixer
from surefoot.engine.models.layers.experts import ExpertSettings, read_experts
from surefoot.engine.models.layers.mlp import NUMBERED_NAMES, read_gated_mlp
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.engine.models.layers.short_conv import GatedShortConv


@dataclass(frozen=True, kw_only=True)
class Lfm2(Architecture):
    """Most layers have a gated short convolution. The others have attention, with a norm on queries and keys."""

    family_name = "LFM2"
    layer_types = ("conv", "full_attention")
    final_norm_name = "model.embedding_norm"

    conv_layers: frozenset[int]
    taps: int

    @classmethod
    def read_fields(cls, config: Any) -> dict[str, Any]:
        return super().read_fields(config) | {
            "intermediate_size": _mlp_size(config),
            "conv_layers": frozenset(index for index, kind in enumerate(config.layer_types) if kind == "conv"),
            "taps": config.conv_L_cache,
        }

    def attention_settings(self, index: int) -> AttentionSettings:
        settings = super().attention_settings(index)
        return replace(settings, qk_norm_names=("q_layernorm", "k_layernorm"), output_name="out_proj")

    def read_mixer(self, reader: LayerReader, prefix: str, index: int) -> TokenMixer[Any]:
        norm = reader.norm(f"{prefix}.operator_norm", self.hidden_size)
        if index in self.conv_layers:
            return GatedShortConv(reader, f"{prefix}.conv", self.taps, norm)
        return SelfAttention(reader, f"{prefix}.self_attn", self.attention_settings(index), norm)

    def read_feed_forward(self, reader: LayerReader, prefix: str, index: int) -> FeedForward:
        norm = reader.norm(f"{prefix}.ffn_norm", self.hidden_size)
        return read_gated_mlp(reader, f"{prefix}.feed_forward", norm, self.intermediate_size, names=NUMBERED_NAMES)


def _mlp_size(config: Any) -> int:
    """A dense model's config may give the size that an MLP without a gate would have."""
    if not getattr(config, "block_auto_adjust_ff_dim", False):
        return int(config.intermediate_size)
    size = int(2 * config.intermediate_size / 3)
    if config.block_ffn_dim_multiplier is None:
        return size
    size = int(config.block_ffn_dim_multiplier * size)
    return int(size + -size % config.block_multiple_of)


@dataclass(frozen=True, kw_only=True)
class Lfm2Moe(Lfm2):
    """Has experts in all but its first layers. They are chosen by sigmoid scores, plus a bias that balances them."""

    num_dense_layers: int
    has_selection_bias: bool
    routed_scale: float

    @classmethod
    def read_fields(cls, config: Any) -> dict[str, Any]:
        experts = ExpertSettings(
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            size=config.moe_intermediate_size,
            uses_sigmoid=True,
            normalizes=config.norm_topk_prob,
            names=NUMBERED_NAMES,
        )
        return super().read_fields(config) | {
            "intermediate_size": config.intermediate_size,
            "experts": experts,
            "num_dense_layers": config.num_dense_layers,
            "has_selection_bias": config.use_expert_bias,
            "routed_scale": float(config.routed_scaling_factor),
        }

    def read_feed_forward(self, reader: LayerReader, prefix: str, index: int) -> FeedForward:
        if self.experts is None or index < self.num_dense_layers:
            return super().read_feed_forward(reader, prefix, index)
        num_experts = self.experts.num_experts
        bias_name = f"{prefix}.feed_forward.expert_bias"
        return read_experts(
            reader,
            f"{prefix}.feed_forward",
            reader.norm(f"{prefix}.ffn_norm", self.hidden_size),
            selection_bias=reader.vector(bias_name, num_experts) if self.has_selection_bias else None,
            expert_scales=torch.full((num_experts,), self.routed_scale, device=reader.kernels.device),
        )

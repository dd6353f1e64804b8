"""Qwen3's mixtures of experts."""

from dataclasses import dataclass
from typing import Any

from surefoot.engine.models.families.qwen3 import Qwen3
from surefoot.engine.models.layers.base import FeedForward
from surefoot.engine.models.layers.experts import ExpertSettings, read_experts
from surefoot.engine.models.layers.reader import LayerReader


@dataclass(frozen=True, kw_only=True)
class Qwen3Moe(Qwen3):
    """Qwen3's layers, with experts in place of the MLP in most or all of them."""

    family_name = "Qwen3-MoE"

    dense_layers: frozenset[int]

    @classmethod
    def read_fields(cls, config: Any) -> dict[str, Any]:
        experts = ExpertSettings(
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            size=config.moe_intermediate_size,
            normalizes=config.model_type != "qwen3_moe" or config.norm_topk_prob,  # Qwen3-VL always does
        )
        skipped = (index for index in range(config.num_hidden_layers) if (index + 1) % config.decoder_sparse_step)
        dense_layers = frozenset([*config.mlp_only_layers, *skipped])
        return super().read_fields(config) | {"experts": experts, "dense_layers": dense_layers}

    def read_feed_forward(self, reader: LayerReader, prefix: str, index: int) -> FeedForward:
        if index in self.dense_layers:
            return super().read_feed_forward(reader, prefix, index)
        return read_experts(
            reader, f"{prefix}.mlp", reader.norm(f"{prefix}.post_attention_layernorm", self.hidden_size)
        )

"""gpt-oss."""

from dataclasses import replace
from typing import Any

from surefoot.engine.models.architecture import windows_by_layer_type
from surefoot.engine.models.families.llama import Llama
from surefoot.engine.models.layers.attention import AttentionSettings
from surefoot.engine.models.layers.base import FeedForward
from surefoot.engine.models.layers.experts import ExpertSettings, read_experts
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.kernels.types import Activation


class GptOss(Llama):
    """Attention has a sink for each head, and a short window in every other layer. Experts clamp their gates."""

    family_name = "gpt-oss"

    @classmethod
    def read_fields(cls, config: Any) -> dict[str, Any]:
        experts = ExpertSettings(
            num_experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            size=config.intermediate_size,
            activation=Activation(slope=config.swiglu_alpha, limit=config.swiglu_limit, offset=1.0),
            is_interleaved=True,
        )
        return super().read_fields(config) | {"experts": experts}

    @classmethod
    def sliding_windows(cls, config: Any) -> list[int | None]:
        return windows_by_layer_type(config)

    def attention_settings(self, index: int) -> AttentionSettings:
        return replace(super().attention_settings(index), has_sinks=True)

    def read_feed_forward(self, reader: LayerReader, prefix: str, index: int) -> FeedForward:
        norm = reader.norm(f"{prefix}.post_attention_layernorm", self.hidden_size)
        return read_experts(reader, f"{prefix}.mlp", norm, router_name="router")

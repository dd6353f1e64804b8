"""Mistral, and Ministral 3."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from surefoot.engine.models.families.llama import Llama
from surefoot.engine.models.layers.attention import AttentionSettings


class Mistral(Llama):
    """Llama's layers, which all have the config's sliding window, if it has one."""

    family_name = "Mistral"

    @classmethod
    def sliding_windows(cls, config: Any) -> list[int | None]:
        return [config.sliding_window for _ in range(config.num_hidden_layers)]


@dataclass(frozen=True, kw_only=True)
class Ministral3(Mistral):
    """Mistral's layers, whose queries grow with each original context that lies before them."""

    query_scales: Tensor  # [positions]

    @classmethod
    def read_fields(cls, config: Any) -> dict[str, Any]:
        fields = super().read_fields(config)
        rope = config.rope_parameters
        original_length = rope.get("original_max_position_embeddings") or fields["context_length"]
        contexts_before = torch.arange(fields["context_length"]) // original_length
        return fields | {"query_scales": 1 + (rope.get("llama_4_scaling_beta") or 0.0) * contexts_before.log1p()}

    def attention_settings(self, index: int) -> AttentionSettings:
        return replace(super().attention_settings(index), query_scales=self.query_scales)

"""Mixtral."""

from typing import Any

from surefoot.engine.models.families.mistral import Mistral
from surefoot.engine.models.layers.base import FeedForward
from surefoot.engine.models.layers.experts import ExpertSettings, read_experts
from surefoot.engine.models.layers.mlp import NUMBERED_NAMES
from surefoot.engine.models.layers.reader import LayerReader


class Mixtral(Mistral):
    """Mistral's layers, with experts in place of each MLP."""

    family_name = "Mixtral"

    @classmethod
    def read_fields(cls, config: Any) -> dict[str, Any]:
        experts = ExpertSettings(
            config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, names=NUMBERED_NAMES
        )
        return super().read_fields(config) | {"experts": experts}

    def read_feed_forward(self, reader: LayerReader, prefix: str, index: int) -> FeedForward:
        norm = reader.norm(f"{prefix}.post_attention_layernorm", self.hidden_size)
        # Published files have the second name, and transformers has the first in memory.
        name = "mlp" if f"{prefix}.mlp.gate.weight" in reader.weights else "block_sparse_moe"
        return read_experts(reader, f"{prefix}.{name}", norm)

"""Llama, and the models that share its model_type, such as SmolLM2."""

from typing import Any

from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.layers.attention import SelfAttention
from surefoot.engine.models.layers.base import FeedForward, TokenMixer
from surefoot.engine.models.layers.mlp import read_gated_mlp
from surefoot.engine.models.layers.reader import LayerReader


class Llama(Architecture):
    """Self-attention and a gated MLP, each behind an RMS norm. A projection has a bias if the checkpoint has one."""

    family_name = "Llama"

    def read_mixer(self, reader: LayerReader, prefix: str, index: int) -> TokenMixer[Any]:
        norm = reader.norm(f"{prefix}.input_layernorm", self.hidden_size)
        return SelfAttention(reader, f"{prefix}.self_attn", self.attention_settings(index), norm)

    def read_feed_forward(self, reader: LayerReader, prefix: str, index: int) -> FeedForward:
        norm = reader.norm(f"{prefix}.post_attention_layernorm", self.hidden_size)
        return read_gated_mlp(reader, f"{prefix}.mlp", norm, self.intermediate_size)

"""Llama, and the models that share its model_type, such as SmolLM2."""

from typing import Any, ClassVar

from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.layers.attention import SelfAttention
from surefoot.engine.models.layers.base import FeedForward, TokenMixer
from surefoot.engine.models.layers.mlp import GatedMLP
from surefoot.engine.models.layers.reader import LayerReader


class Llama(Architecture):
    """Self-attention and a gated MLP, each behind an RMS norm. A projection has a bias if the checkpoint has one."""

    family_name = "Llama"
    has_qk_norm: ClassVar[bool] = False

    def read_mixer(self, reader: LayerReader, prefix: str, index: int) -> TokenMixer[Any]:
        norm = reader.norm(f"{prefix}.input_layernorm", self.hidden_size)
        return SelfAttention(reader, f"{prefix}.self_attn", norm, self.windows[index], self.has_qk_norm)

    def read_feed_forward(self, reader: LayerReader, prefix: str, index: int) -> FeedForward:
        norm = reader.norm(f"{prefix}.post_attention_layernorm", self.hidden_size)
        return GatedMLP(reader, f"{prefix}.mlp", norm)

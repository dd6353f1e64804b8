"""The base class of a model family: a model's sizes, and how its layers are put together."""

from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from surefoot.engine.models.layers.base import DecoderLayer, FeedForward, TokenMixer
from surefoot.engine.models.layers.reader import LayerReader

# The other types change their frequencies with the sequence's length, which would invalidate cached keys.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Architecture(ABC):
    """One model's sizes, read from its transformers config. Each family is a subclass, listed in registry.py.

    An instance is pickled for the other tensor-parallel ranks, so it does not hold the config itself.
    """

    family_name: ClassVar[str]  # as messages spell it

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    windows: tuple[int | None, ...]  # each layer's sliding window, or None for full attention
    norm_eps: float
    rope_frequencies: Tensor  # [head_dim / 2]
    rope_scale: float  # multiplies the cosines and sines

    @abstractmethod
    def read_mixer(self, reader: LayerReader, prefix: str, index: int) -> TokenMixer[Any]:
        """The token mixer of layer `index`, whose tensors' names start with `prefix`."""

    @abstractmethod
    def read_feed_forward(self, reader: LayerReader, prefix: str, index: int) -> FeedForward:
        """The feed-forward part of the same layer."""

    @classmethod
    def sliding_windows(cls, config: Any) -> list[int | None]:
        """Each layer's window. By default every layer has full attention."""
        return [None for _ in range(config.num_hidden_layers)]

    @classmethod
    def unsupported_setting(cls, config: Any) -> str | None:
        """Names a setting of the config that the family's layers do not implement, if there is one."""
        rope = config.rope_parameters
        rope_type = rope.get("rope_type", "default")
        if rope_type not in _ROPE_TYPES:
            return f"RoPE of type {rope_type!r}"
        if rope.get("partial_rotary_factor", 1) != 1 or _head_dim(config) % 2:
            return "partial RoPE"
        if config.hidden_act not in ("silu", "swish"):
            return f"the activation {config.hidden_act!r}"
        if config.num_attention_heads % config.num_key_value_heads:
            return "KV heads that do not divide its heads"
        return None

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """The config must have no `unsupported_setting`."""
        rope_frequencies, rope_scale = _rope_frequencies(config)
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=_head_dim(config),
            context_length=stated_context_length(config),
            windows=tuple(cls.sliding_windows(config)),
            norm_eps=config.rms_norm_eps,
            rope_frequencies=rope_frequencies,
            rope_scale=rope_scale,
        )

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    def read_layer(self, reader: LayerReader, prefix: str, index: int) -> DecoderLayer:
        return DecoderLayer(self.read_mixer(reader, prefix, index), self.read_feed_forward(reader, prefix, index))

    def read_layers(self, reader: LayerReader) -> list[DecoderLayer]:
        def read(index: int) -> DecoderLayer:
            return self.read_layer(reader, f"model.layers.{index}", index)

        if reader.layers_at_once == 1:
            return [read(index) for index in range(self.num_layers)]
        with ThreadPoolExecutor(reader.layers_at_once) as pool:
            return list(pool.map(read, range(self.num_layers)))

    def rope_table(self, num_positions: int) -> Tensor:
        """[positions, head_dim]: cosines, then sines."""
        angles = torch.arange(num_positions, dtype=torch.float32)[:, None] * self.rope_frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.rope_scale


def stated_context_length(config: Any) -> int:
    """The context that a config allows. YaRN may extend it while max_position_embeddings keeps its old value."""
    length = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        length = max(length, rope["factor"] * rope["original_max_position_embeddings"])
    return int(length)


def _head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _rope_frequencies(config: Any) -> tuple[Tensor, float]:
    """RoPE's [head_dim / 2] frequencies, and the factor for its cosines and sines."""
    rope = config.rope_parameters
    rope_type = rope.get("rope_type", "default")
    if rope_type == "default":
        head_dim = _head_dim(config)
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    # Imported late, so that the other tensor-parallel ranks need not load transformers.
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config)
    return frequencies, scale

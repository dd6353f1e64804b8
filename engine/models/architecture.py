"""The base class of a model family: a model's sizes, and how its layers are put together."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

from surefoot.engine.models.layers.attention import AttentionSettings
from surefoot.engine.models.layers.base import DecoderLayer, FeedForward, TokenMixer
from surefoot.engine.models.layers.experts import ExpertSettings
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.engine.models.rope import ROPE_TYPES, Rope, all_rope_parameters, stated_context_length

LayerInputs = Callable[[Tensor, Tensor], Tensor]
"""Makes `PagedBatch.layer_inputs` from a pass's tokens and their embeddings."""


@dataclass(frozen=True, kw_only=True)
class Architecture(ABC):
    """One model's sizes, read from its transformers config. Each family is a subclass, listed in registry.py.

    An instance is pickled for the other tensor-parallel ranks, so it does not hold the config itself.
    """

    family_name: ClassVar[str]  # as messages spell it
    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")  # the config's names for the one that it has
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")  # that it implements
    has_partial_rope: ClassVar[bool] = False
    norm_offset: ClassVar[float] = 0.0  # is added to the weights of its norms
    final_norm_name: ClassVar[str] = "model.norm"

    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of a dense MLP
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    windows: tuple[int | None, ...]  # each layer's sliding window, or None
    norm_eps: float
    rope: Rope
    experts: ExpertSettings | None = None
    embedding_scale: float = 1.0
    logit_soft_cap: float | None = None

    def __post_init__(self) -> None:
        if any(window is not None and window < 1 for window in self.windows):
            raise ValueError("its sliding window is below 1")

    @abstractmethod
    def read_mixer(self, reader: LayerReader, prefix: str, index: int) -> TokenMixer[Any]:
        """The token mixer of layer `index`, whose tensors' names start with `prefix`."""

    @abstractmethod
    def read_feed_forward(self, reader: LayerReader, prefix: str, index: int) -> FeedForward:
        """The feed-forward part of the same layer."""

    @classmethod
    def unsupported_setting(cls, config: Any) -> str | None:
        """Names a setting of the config that the family's layers do not implement, if there is one."""
        for rope in all_rope_parameters(config):
            if (rope_type := rope.get("rope_type", "default")) not in ROPE_TYPES:
                return f"RoPE of type {rope_type!r}"
            is_partial = rope.get("partial_rotary_factor", 1) != 1 and rope_type != "proportional"
            if is_partial and not cls.has_partial_rope:
                return "partial RoPE"
        activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "silu")
        if activation not in cls.activations:
            return f"the activation {activation!r}"
        if unknown_types := set(getattr(config, "layer_types", None) or ()) - set(cls.layer_types):
            return f"{min(unknown_types)!r} layers"
        if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
            return "bidirectional attention"
        kv_heads, head_dim = cls.read_head_sizes(config)
        if head_dim % 2:
            return "partial RoPE"
        if config.num_attention_heads % kv_heads:
            return "KV heads that do not divide its heads"
        return None

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """The config must have no `unsupported_setting`."""
        return cls(**cls.read_fields(config))

    @classmethod
    def read_fields(cls, config: Any) -> dict[str, Any]:
        """The constructor's arguments. A family adds those of its own fields."""
        kv_heads, head_dim = cls.read_head_sizes(config)
        return {
            "vocab_size": config.vocab_size,
            "hidden_size": config.hidden_size,
            "intermediate_size": getattr(config, "intermediate_size", 4 * config.hidden_size),  # absent if all are MoE
            "heads": config.num_attention_heads,
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "context_length": stated_context_length(config),
            "windows": tuple(cls.sliding_windows(config)),
            "norm_eps": config.rms_norm_eps if hasattr(config, "rms_norm_eps") else config.norm_eps,
            "rope": cls.read_rope(config),
        }

    @classmethod
    def read_head_sizes(cls, config: Any) -> tuple[int, int]:
        """The number of KV heads, and head_dim."""
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return config.num_key_value_heads, head_dim

    @classmethod
    def read_rope(cls, config: Any) -> Rope:
        return Rope.from_config(config, cls.read_head_sizes(config)[1])

    @classmethod
    def sliding_windows(cls, config: Any) -> list[int | None]:
        """Each layer's window. By default every layer has full attention."""
        return [None for _ in range(config.num_hidden_layers)]

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    def attention_settings(self, index: int) -> AttentionSettings:
        return AttentionSettings(self.kv_heads, self.head_dim, self.rope, self.windows[index])

    def read_layer(self, reader: LayerReader, prefix: str, index: int) -> DecoderLayer:
        return DecoderLayer(self.read_mixer(reader, prefix, index), self.read_feed_forward(reader, prefix, index))

    def read_layers(self, reader: LayerReader) -> list[DecoderLayer]:
        def read(index: int) -> DecoderLayer:
            return self.read_layer(reader, f"model.layers.{index}", index)

        if reader.layers_at_once == 1:
            return [read(index) for index in range(self.num_layers)]
        with ThreadPoolExecutor(reader.layers_at_once) as pool:
            return list(pool.map(read, range(self.num_layers)))

    def read_layer_inputs(self, reader: LayerReader, vocab_size: int) -> LayerInputs | None:
        """The per-layer embeddings of the first `vocab_size` tokens, if the model has them."""
        return None

    def may_be_unused(self, tensor_name: str) -> bool:
        """Whether published files have this tensor of a layer, although the model does not read it."""
        return False

    def tensor_parallel_obstacle(self, world_size: int) -> str | None:
        """Why the layers cannot be divided between this many ranks, which divide the attention heads."""
        if self.experts is not None and self.experts.num_experts < world_size:
            return f"it has only {self.experts.num_experts} experts"
        return None


def windows_by_layer_type(config: Any) -> list[int | None]:
    """The config's sliding window, for the layers that its `layer_types` mark."""
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]

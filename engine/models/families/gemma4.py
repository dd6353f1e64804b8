"""Gemma 4: the small models with per-layer embeddings, the dense ones and the mixture of experts."""

import re
from dataclasses import dataclass, replace
from typing import Any

from surefoot.engine.models.architecture import LayerInputs
from surefoot.engine.models.families.gemma import Gemma3
from surefoot.engine.models.layers.attention import AttentionSettings
from surefoot.engine.models.layers.base import FeedForward, with_output_norm
from surefoot.engine.models.layers.experts import ExpertSettings, read_experts
from surefoot.engine.models.layers.layer_inputs import PerLayerEmbeddings, read_layer_input_block
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.kernels.op_types import ForkOp, JoinOp, NormOp
from surefoot.kernels.types import GELU_TANH, Norm

_KV_TENSOR = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_")


@dataclass(frozen=True, kw_only=True)
class Gemma4(Gemma3):
    """Gemma 3's layers, where those with a window have smaller heads. The last ones may read earlier layers' KV."""

    family_name = "Gemma 4"
    norm_offset = 0.0

    window_kv_heads: int
    window_head_dim: int
    values_are_keys: bool  # in the layers without a window
    num_kv_layers: int  # the first layers, which have keys and values of their own
    widens_shared_layers: bool  # the other layers' MLPs are twice as wide
    layer_input_width: int  # 0 without per-layer embeddings
    layer_input_rows: int

    @classmethod
    def unsupported_setting(cls, config: Any) -> str | None:
        num_kv_layers = config.num_hidden_layers - config.num_kv_shared_layers
        if set(config.layer_types[: max(0, num_kv_layers)]) != set(config.layer_types):
            return "layers that share KV which no layer of their type has"
        if getattr(config, "hidden_size_per_layer_input", 0) and config.vocab_size_per_layer_input < config.vocab_size:
            return "per-layer embeddings for only some of its tokens"
        if config.num_attention_heads % cls.read_head_sizes(config, "sliding_attention")[0]:
            return "KV heads that do not divide its heads"
        return super().unsupported_setting(config)

    @classmethod
    def read_fields(cls, config: Any) -> dict[str, Any]:
        window_kv_heads, window_head_dim = cls.read_head_sizes(config, "sliding_attention")
        fields = super().read_fields(config) | {
            "window_kv_heads": window_kv_heads,
            "window_head_dim": window_head_dim,
            "values_are_keys": config.attention_k_eq_v,
            "num_kv_layers": config.num_hidden_layers - config.num_kv_shared_layers,
            "widens_shared_layers": config.use_double_wide_mlp,
            "layer_input_width": getattr(config, "hidden_size_per_layer_input", 0) or 0,
            "layer_input_rows": getattr(config, "vocab_size_per_layer_input", 0),
            "attention_scale": 1.0,
        }
        if getattr(config, "enable_moe_block", False):
            size = config.moe_intermediate_size
            fields["experts"] = ExpertSettings(config.num_experts, config.top_k_experts, size, activation=GELU_TANH)
        return fields

    @classmethod
    def read_head_sizes(cls, config: Any, layer_type: str = "full_attention") -> tuple[int, int]:
        index = config.layer_types.index(layer_type) if layer_type in config.layer_types else 0
        return super().read_head_sizes(config.per_layer_config[index])

    def attention_settings(self, index: int) -> AttentionSettings:
        settings = replace(super().attention_settings(index), norms_values=True)
        if index >= self.num_kv_layers:
            alike = [layer for layer in range(self.num_kv_layers) if self.windows[layer] == self.windows[index]]
            settings = replace(settings, kv_source_layer=alike[-1])
        if self.windows[index]:
            return replace(settings, kv_heads=self.window_kv_heads, head_dim=self.window_head_dim)
        return replace(settings, values_are_keys=self.values_are_keys)

    def read_feed_forward(self, reader: LayerReader, prefix: str, index: int) -> FeedForward:
        is_wide = self.widens_shared_layers and index >= self.num_kv_layers
        ops = self.read_mlp(reader, prefix, self.intermediate_size * (1 + is_wide))
        output_norm = reader.norm(f"{prefix}.post_feedforward_layernorm", self.hidden_size)
        if self.experts is None:
            ops = with_output_norm(ops, output_norm)
        else:
            mlp_norm = reader.norm(f"{prefix}.post_feedforward_layernorm_1", self.hidden_size)
            ops = with_output_norm(ops, mlp_norm, adds_residual=False)
            ops += [ForkOp(), *self._read_experts(reader, prefix), JoinOp(), NormOp(output_norm, adds_residual=True)]
        if self.layer_input_width:
            ops += read_layer_input_block(reader, prefix, index, self.layer_input_width)
        last = ops.pop()
        assert isinstance(last, NormOp)
        return [*ops, last._replace(scale=float(reader.weights.tensor(f"{prefix}.layer_scalar", 1)))]

    def _read_experts(self, reader: LayerReader, prefix: str) -> FeedForward:
        """The branch beside the MLP, with its own norm after it."""
        assert self.experts is not None
        router_scale = reader.vector(f"{prefix}.router.scale", self.hidden_size) * self.hidden_size**-0.5
        experts = read_experts(
            reader,
            prefix,
            reader.norm(f"{prefix}.pre_feedforward_layernorm_2", self.hidden_size),
            router_name="router.proj",
            router_norm=Norm(router_scale, self.norm_eps),
            expert_scales=reader.vector(f"{prefix}.router.per_expert_scale", self.experts.num_experts),
        )
        output_norm = reader.norm(f"{prefix}.post_feedforward_layernorm_2", self.hidden_size)
        return with_output_norm(experts, output_norm, adds_residual=False)

    def read_layer_inputs(self, reader: LayerReader, vocab_size: int) -> LayerInputs | None:
        if not self.layer_input_width:
            return None
        return PerLayerEmbeddings(reader, self.layer_input_width, self.layer_input_rows, vocab_size)

    def may_be_unused(self, tensor_name: str) -> bool:
        match = _KV_TENSOR.match(tensor_name)
        return match is not None and int(match[1]) >= self.num_kv_layers

    def tensor_parallel_obstacle(self, world_size: int) -> str | None:
        if self.layer_input_width:
            return "its per-layer embeddings, about half of its weights, would all stay on the first rank"
        return super().tensor_parallel_obstacle(world_size)

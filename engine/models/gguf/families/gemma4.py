"""The architectures gemma4 and gemma4-assistant."""

from dataclasses import replace
from typing import Any, ClassVar

from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.gguf.families.base import ROPE_FACTORS
from surefoot.engine.models.gguf.families.gemma import GGUFGemma3
from surefoot.engine.models.gguf.families.settings import check_setting, read_expert_counts
from surefoot.engine.models.weights.source import WeightSource

_KV_HEADS = "attention.head_count_kv"
_SHARED_LAYERS = "attention.shared_kv_layers"
_LEAST_UNROTATED_FACTOR = 1e20  # the converter divides the frequency of a pair that is not rotated by 1e30


class GGUFGemma4(GGUFGemma3):
    """A setting whose name ends in _swa is for the layers with a window, and the one without it for the others."""

    model_type = "gemma4_text"
    model_class = "Gemma4ForCausalLM"
    adds_one_to_norms = False
    outer_names: ClassVar[dict[str, str]] = {
        **GGUFGemma3.outer_names,
        ROPE_FACTORS: ROPE_FACTORS,
        "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
        "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
        "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
    }
    layer_names: ClassVar[dict[str, str]] = {
        **GGUFGemma3.layer_names,
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "ffn_gate_inp": "router.proj",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    }
    parameter_names: ClassVar[dict[str, str]] = {
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
    }
    experts_name = "experts"

    def read_mlp_size(self) -> int:
        return self.common_size("feed_forward_length", self.read_by_layer("feed_forward_length", int)[:1])

    def read_kv_heads(self, heads: int) -> int:
        """Those of the first layer. per_layer_config has each layer's."""
        return self.common_size(_KV_HEADS, self.read_by_layer(_KV_HEADS, int, heads)[:1])

    def read_variant(self, config: dict[str, Any]) -> dict[str, Any]:
        fields = super().read_variant(config)
        del fields["query_pre_attn_scalar"]
        layer_types = fields["layer_types"]
        mlp_sizes = self.read_by_layer("feed_forward_length", int)
        full_layers = [layer for layer, kind in enumerate(layer_types) if kind == "full_attention"]
        if not full_layers:
            raise self.settings.unsupported_error("a sliding window in every layer")
        has_values = any(self.has_tensor(full_layers[0], f"{kind}.weight") for kind in ("attn_v", "attn_qkv"))
        return {
            **fields,
            **self._read_layer_inputs(),
            **self._read_experts(),
            "per_layer_config": self._read_head_sizes(config, layer_types),
            "attention_k_eq_v": not has_values,
            "num_kv_shared_layers": self._read_num_shared_layers(),
            "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        }

    def _read_num_shared_layers(self) -> int:
        num_shared = self.settings.get(_SHARED_LAYERS, int, 0)
        if not 0 <= num_shared < self.num_layers:
            raise self.settings.bad_value_error(_SHARED_LAYERS)
        return num_shared

    def _read_head_sizes(self, config: dict[str, Any], layer_types: list[str]) -> dict[int, dict[str, int]]:
        window_head_dim = self.settings.positive("attention.key_length_swa", int)
        self.check_head_size("attention.value_length_swa", window_head_dim)
        self.check_head_size("rope.dimension_count_swa", window_head_dim)
        head_dims = {"full_attention": config["head_dim"], "sliding_attention": window_head_dim}
        kv_heads = self.read_by_layer(_KV_HEADS, int, config["num_attention_heads"])
        sizes = {}
        for layer, kind in enumerate(layer_types):
            alike = [count for count, other in zip(kv_heads, layer_types, strict=True) if other == kind]
            sizes[layer] = {"num_key_value_heads": self.common_size(_KV_HEADS, alike), "head_dim": head_dims[kind]}
        return sizes

    def _read_layer_inputs(self) -> dict[str, Any]:
        if not self.settings.get("embedding_length_per_layer_input", int, 0):
            if any(name.startswith("per_layer_") for name in self.tensors):
                raise self.settings.bad_value_error("embedding_length_per_layer_input")
            return {"hidden_size_per_layer_input": 0}
        if "per_layer_token_embd.weight" not in self.tensors:
            raise self.settings.damaged_error("it has no per_layer_token_embd.weight")
        return {
            "hidden_size_per_layer_input": self.settings.positive("embedding_length_per_layer_input", int),
            "vocab_size_per_layer_input": self.tensors["per_layer_token_embd.weight"].shape[0],
        }

    def _read_experts(self) -> dict[str, Any]:
        if not self.has_tensor(0, "ffn_gate_inp.weight"):
            return {"enable_moe_block": False}
        self.num_experts, top_k = read_expert_counts(self.settings)
        return {
            "enable_moe_block": True,
            "num_experts": self.num_experts,
            "top_k_experts": top_k,
            "moe_intermediate_size": self.settings.positive("expert_feed_forward_length", int),
        }

    def head_sizes(self, layer: int) -> tuple[int, int]:
        sizes = self.config["per_layer_config"][layer]
        return sizes["num_key_value_heads"], sizes["head_dim"]

    def adjust(self, architecture: Architecture, weights: WeightSource) -> Architecture:
        """Applies proportional RoPE to the layers without a window. It rotates only the first pairs."""
        rope = architecture.rope
        factors = weights.tensor(ROPE_FACTORS, len(rope.frequencies)).float()
        is_rotated = factors < _LEAST_UNROTATED_FACTOR
        num_rotated = int(is_rotated.sum())
        if not num_rotated or not is_rotated[:num_rotated].all():
            raise self.settings.unsupported_error(f"a {ROPE_FACTORS} that does not rotate the first pairs of a head")
        return replace(architecture, rope=replace(rope, frequencies=(rope.frequencies / factors)[:num_rotated]))


class GGUFGemma4Assistant(GGUFGemma4):
    """A head, not a model. The converter leaves out its centroids, so it scores every token."""

    outer_names: ClassVar[dict[str, str]] = {
        **GGUFGemma4.outer_names,
        "nextn.pre_projection.weight": "pre_projection.weight",
        "nextn.post_projection.weight": "post_projection.weight",
    }

    def read_config(self) -> dict[str, Any]:
        return super().read_config() | {"backbone_hidden_size": self.settings.positive("embedding_length_out", int)}

    def _read_num_layers(self, stored_layers: set[int]) -> int:
        """The file counts every layer as an MTP layer."""
        num_layers = self.settings.positive("block_count", int)
        check_setting(self.settings, "nextn_predict_layers", num_layers)
        if stored_layers != set(range(len(stored_layers))) or len(stored_layers) != num_layers:
            raise self.settings.damaged_error(
                f"it has tensors for {len(stored_layers)} layers, and calls for {num_layers}"
            )
        return num_layers

    def _read_experts(self) -> dict[str, Any]:
        """It has none, though its config may have kept the target's counts."""
        for key in ("expert_count", "expert_used_count"):
            self.settings.get(key, int, 0)
        return {"enable_moe_block": False}

    def _read_num_shared_layers(self) -> int:
        if self.settings.get(_SHARED_LAYERS, int, 0) not in (0, self.num_layers):
            raise self.settings.bad_value_error(_SHARED_LAYERS)
        return self.num_layers

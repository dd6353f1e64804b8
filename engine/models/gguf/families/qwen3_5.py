"""The architectures qwen35 and qwen35moe."""

from dataclasses import replace
from typing import Any, ClassVar

from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.families.qwen3_5 import Qwen35
from surefoot.engine.models.gguf.families.parts import LayerTensor, Part
from surefoot.engine.models.gguf.families.qwen import GGUFQwen3
from surefoot.engine.models.gguf.families.settings import read_expert_counts
from surefoot.engine.models.weights.source import WeightSource
from surefoot.kernels.weights import Matrix, to_dense

# The delta net's input projections that each tensor holds, end to end.
_PROJECTIONS = {
    "attn_qkv": ("qkv",),
    "attn_gate": ("z",),
    "attn_qkv_gate": ("qkv", "z"),
    "ssm_beta": ("b",),
    "ssm_alpha": ("a",),
    "ssm_beta_alpha": ("b", "a"),
}


class GGUFQwen35(GGUFQwen3):
    """The converter reorders the delta net's value heads. They stay so, as undoing it would cut across blocks."""

    model_type = "qwen3_5_text"
    model_class = "Qwen3_5ForCausalLM"
    adds_one_to_norms = True
    layer_names: ClassVar[dict[str, str]] = {
        **GGUFQwen3.layer_names,
        "post_attention_norm": "post_attention_layernorm",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }
    parameter_names: ClassVar[dict[str, str]] = {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
    mtp_names: ClassVar[dict[str, str]] = {
        "nextn.eh_proj": "fc",
        "nextn.enorm": "pre_fc_norm_embedding",
        "nextn.hnorm": "pre_fc_norm_hidden",
        "nextn.shared_head_norm": "norm",
        "nextn.embed_tokens": "embed_tokens",
        "nextn.shared_head_head": "lm_head",
    }

    def read_config(self) -> dict[str, Any]:
        settings = self.settings
        value_heads = settings.positive("ssm.time_step_rank", int)
        value_dim, remainder = divmod(settings.positive("ssm.inner_size", int), value_heads)
        if remainder:
            raise settings.bad_value_error("ssm.inner_size")
        return super().read_config() | {
            "layer_types": ["linear_attention" if flag else "full_attention" for flag in self._read_is_recurrent()],
            "linear_num_key_heads": settings.positive("ssm.group_count", int),
            "linear_num_value_heads": value_heads,
            "linear_key_head_dim": settings.positive("ssm.state_size", int),
            "linear_value_head_dim": value_dim,
            "linear_conv_kernel_dim": settings.positive("ssm.conv_kernel", int),
        }

    def _read_is_recurrent(self) -> list[bool]:
        interval = self.settings.positive("full_attention_interval", int, 4)
        if "attention.recurrent_layers" in self.settings:
            return list(map(bool, self.read_by_layer("attention.recurrent_layers", int)))
        return [(layer + 1) % interval != 0 for layer in range(self.num_layers)]

    def read_rotated_part(self, head_dim: int) -> dict[str, Any]:
        rotated = self.settings.positive("rope.dimension_count", int, head_dim)
        share = rotated / head_dim
        if rotated % 2 or share > 1 or int(head_dim * share) != rotated:
            raise self.settings.unsupported_error(f"a rope.dimension_count of {rotated} for heads of {head_dim}")
        return {"partial_rotary_factor": share}

    def attention_rows(self, layer: int) -> dict[str, int]:
        rows = super().attention_rows(layer)
        return rows | {"attn_q": 2 * rows["attn_q"]}  # with the output gates

    def layer_parts(self, tensor: LayerTensor) -> dict[str, Part]:
        config = self.config
        is_mtp = tensor.layer >= self.num_layers
        if is_mtp or config["layer_types"][tensor.layer] == "full_attention" or tensor.kind not in _PROJECTIONS:
            return super().layer_parts(tensor)
        if tensor.suffix != ".weight":
            return {}
        heads = config["linear_num_value_heads"]
        value_dims = heads * config["linear_value_head_dim"]
        key_dims = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        sizes = {"qkv": 2 * key_dims + value_dims, "z": value_dims, "b": heads, "a": heads}
        return self.fused_parts(tensor, {f"linear_attn.in_proj_{key}": sizes[key] for key in _PROJECTIONS[tensor.kind]})

    def restore(self, name: str, values: Matrix) -> Matrix:
        if name.endswith("linear_attn.A_log"):  # stored as -exp(A_log)
            decay_rates = to_dense(values).double()
            if not (decay_rates <= 0).all():
                raise self.settings.damaged_error(f"{self.parts[name].stored_name!r} is not negative")
            return (-decay_rates).log().float()
        if name.endswith("linear_attn.conv1d.weight"):
            return to_dense(values).unsqueeze(1)
        return values if name.endswith("linear_attn.norm.weight") else super().restore(name, values)

    def adjust(self, architecture: Architecture, weights: WeightSource) -> Architecture:
        assert isinstance(architecture, Qwen35)
        return replace(architecture, delta_net=replace(architecture.delta_net, tiles_key_heads=True))


class GGUFQwen35Moe(GGUFQwen35):
    model_type = "qwen3_5_moe_text"
    model_class = "Qwen3_5MoeForCausalLM"
    layer_names: ClassVar[dict[str, str]] = {
        **GGUFQwen35.layer_names,
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
    }

    def read_config(self) -> dict[str, Any]:
        self.num_experts, top_k = read_expert_counts(self.settings)
        return super().read_config() | {
            "num_experts": self.num_experts,
            "num_experts_per_tok": top_k,
            "moe_intermediate_size": self.settings.positive("expert_feed_forward_length", int),
            "shared_expert_intermediate_size": self.settings.positive("expert_shared_feed_forward_length", int),
        }

    def read_mlp_size(self) -> int:
        """No layer has an MLP, so a file need not give a size."""
        stated = self.settings.get("feed_forward_length", int, 0)
        return stated or self.settings.positive("expert_feed_forward_length", int)

    def restore(self, name: str, values: Matrix) -> Matrix:
        if name.endswith("shared_expert_gate.weight"):  # a matrix of one row, which may be stored as a vector
            return to_dense(values).reshape(1, -1)
        return super().restore(name, values)

"""The architectures lfm2 and lfm2moe."""

from typing import Any, ClassVar

from surefoot.engine.models.gguf.families.base import GGUFFamily
from surefoot.engine.models.gguf.families.settings import read_expert_counts
from surefoot.engine.models.layers.mlp import NUMBERED_NAMES
from surefoot.kernels.weights import Matrix, to_dense

_KV_HEADS = "attention.head_count_kv"


class GGUFLfm2(GGUFFamily):
    """A layer that has no KV heads is a convolution."""

    model_type = "lfm2"
    model_class = "Lfm2ForCausalLM"
    outer_names: ClassVar[dict[str, str]] = {
        **GGUFFamily.outer_names,
        **dict.fromkeys(("token_embd_norm.weight", "output_norm.weight"), "model.embedding_norm.weight"),
    }
    layer_names: ClassVar[dict[str, str]] = {
        **GGUFFamily.layer_names,
        "attn_norm": "operator_norm",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "attn_output": "self_attn.out_proj",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.conv": "conv.conv",
        "shortconv.out_proj": "conv.out_proj",
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
    }

    def read_config(self) -> dict[str, Any]:
        return super().read_config() | {
            "layer_types": ["full_attention" if count else "conv" for count in self.read_by_layer(_KV_HEADS, int)],
            "conv_L_cache": self.settings.positive("shortconv.l_cache", int),
            "block_auto_adjust_ff_dim": False,
        }

    def read_kv_heads(self, heads: int) -> int:
        return self.common_size(_KV_HEADS, [count for count in self.read_by_layer(_KV_HEADS, int) if count])

    def restore(self, name: str, values: Matrix) -> Matrix:
        return to_dense(values).unsqueeze(1) if name.endswith("conv.conv.weight") else values


class GGUFLfm2Moe(GGUFLfm2):
    model_type = "lfm2_moe"
    model_class = "Lfm2MoeForCausalLM"
    layer_names: ClassVar[dict[str, str]] = {**GGUFLfm2.layer_names, "ffn_gate_inp": "feed_forward.gate"}
    parameter_names: ClassVar[dict[str, str]] = {"exp_probs_b.bias": "feed_forward.expert_bias"}
    experts_name = "feed_forward.experts"
    expert_names = NUMBERED_NAMES

    def read_config(self) -> dict[str, Any]:
        settings = self.settings
        self.num_experts, top_k = read_expert_counts(settings, gating="sigmoid")
        return super().read_config() | {
            "num_experts": self.num_experts,
            "num_experts_per_tok": top_k,
            "moe_intermediate_size": settings.positive("expert_feed_forward_length", int),
            "num_dense_layers": settings.get("leading_dense_block_count", int, 0),
            "use_expert_bias": self.has_tensor(self.num_layers - 1, "exp_probs_b.bias"),
            "norm_topk_prob": settings.get("expert_weights_norm", bool, True),
            "routed_scaling_factor": settings.positive("expert_weights_scale", float, 1.0),
        }

"""The architectures qwen2, qwen3 and qwen3moe, which also run the text parts qwen3vl and qwen3vlmoe."""

from typing import Any, ClassVar

from surefoot.engine.models.gguf.families.base import GGUFFamily
from surefoot.engine.models.gguf.families.settings import read_expert_counts


class GGUFQwen2(GGUFFamily):
    model_type = "qwen2"
    model_class = "Qwen2ForCausalLM"

    def read_config(self) -> dict[str, Any]:
        return super().read_config() | {"layer_types": ["full_attention"] * self.num_layers}


class GGUFQwen3(GGUFQwen2):
    model_type = "qwen3"
    model_class = "Qwen3ForCausalLM"
    layer_names: ClassVar[dict[str, str]] = {
        **GGUFFamily.layer_names,
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
    }


class GGUFQwen3Moe(GGUFQwen3):
    model_type = "qwen3_moe"
    model_class = "Qwen3MoeForCausalLM"
    layer_names: ClassVar[dict[str, str]] = {**GGUFQwen3.layer_names, "ffn_gate_inp": "mlp.gate"}

    def read_config(self) -> dict[str, Any]:
        self.num_experts, top_k = read_expert_counts(self.settings)
        return super().read_config() | {
            "num_experts": self.num_experts,
            "num_experts_per_tok": top_k,
            "moe_intermediate_size": self.settings.positive("expert_feed_forward_length", int),
            "norm_topk_prob": self.settings.get("expert_weights_norm", bool, True),
            "decoder_sparse_step": 1,
            "mlp_only_layers": [layer for layer in range(self.num_layers) if self.has_tensor(layer, "ffn_up.weight")],
        }

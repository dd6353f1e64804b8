"""The architecture gpt-oss."""

from typing import Any, ClassVar

from surefoot.engine.models.gguf.families.base import GGUFFamily
from surefoot.engine.models.gguf.families.settings import check_setting, read_expert_counts
from surefoot.engine.models.gguf.families.windows import read_windows


class GGUFGptOss(GGUFFamily):
    """A file has neither the constants of the activation nor YaRN's `truncate`, so they are the published models'."""

    model_type = "gpt_oss"
    model_class = "GptOssForCausalLM"
    overflows_float16 = True
    layer_names: ClassVar[dict[str, str]] = {
        **GGUFFamily.layer_names,
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate_inp": "mlp.router",
    }
    parameter_names: ClassVar[dict[str, str]] = {"attn_sinks.weight": "self_attn.sinks"}

    def read_config(self) -> dict[str, Any]:
        config = super().read_config()
        rope = config["rope_parameters"]
        check_setting(self.settings, "rope.freq_base_swa", rope["rope_theta"])
        if rope["rope_type"] == "yarn":
            rope["truncate"] = False
        self.num_experts, top_k = read_expert_counts(self.settings)
        check_setting(self.settings, "expert_feed_forward_length", config["intermediate_size"])
        return {
            **config,
            **read_windows(self, default_period=2),
            "num_local_experts": self.num_experts,
            "num_experts_per_tok": top_k,
            "swiglu_alpha": 1.702,
            "swiglu_limit": 7.0,
        }

"""The architectures gemma2 and gemma3."""

from typing import Any, ClassVar

from surefoot.engine.models.gguf.families.base import GGUFFamily
from surefoot.engine.models.gguf.families.settings import check_setting
from surefoot.engine.models.gguf.families.windows import read_windows


class GGUFGemma2(GGUFFamily):
    model_type = "gemma2"
    model_class = "Gemma2ForCausalLM"
    adds_one_to_norms = True
    overflows_float16 = True
    layer_names: ClassVar[dict[str, str]] = {
        **GGUFFamily.layer_names,
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def read_config(self) -> dict[str, Any]:
        config = super().read_config() | {"hidden_act": "gelu_pytorch_tanh"}
        return config | self.read_variant(config)

    def read_variant(self, config: dict[str, Any]) -> dict[str, Any]:
        """The fields in which the generations differ."""
        check_setting(self.settings, "rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
        return read_windows(self, default_period=2, default_window=4096) | {
            "query_pre_attn_scalar": self.query_scalar(config, layers_of_27b=46),
            "attn_logit_softcapping": self.read_soft_cap("attn_logit_softcapping", 50.0),
            "final_logit_softcapping": self.read_soft_cap("final_logit_softcapping", 30.0),
        }

    def read_soft_cap(self, key: str, default: float = 0.0) -> float | None:
        return self.settings.positive(key, float, default) if self.settings.get(key, float, default) else None

    def query_scalar(self, config: dict[str, Any], layers_of_27b: int) -> int:
        """A file does not have it. It is head_dim in every published model but the 27B, which its depth tells."""
        if self.num_layers == layers_of_27b:
            return int(config["hidden_size"] // config["num_attention_heads"])
        return int(config["head_dim"])


class GGUFGemma3(GGUFGemma2):
    model_type = "gemma3_text"
    model_class = "Gemma3ForCausalLM"
    layer_names: ClassVar[dict[str, str]] = {
        **GGUFGemma2.layer_names,
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
    }

    def read_variant(self, config: dict[str, Any]) -> dict[str, Any]:
        windows = read_windows(self, default_period=6, default_window=0)
        ropes = {
            "full_attention": config["rope_parameters"],
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": self.settings.positive("rope.freq_base_swa", float, 1e4),
            },
        }
        return windows | {
            "rope_parameters": {kind: rope for kind, rope in ropes.items() if kind in windows["layer_types"]},
            "query_pre_attn_scalar": self.query_scalar(config, layers_of_27b=62),
            "final_logit_softcapping": self.read_soft_cap("final_logit_softcapping"),
        }

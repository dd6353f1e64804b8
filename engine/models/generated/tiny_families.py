"""The configs of a tiny model of each newer family. Each has every kind of layer that its family has."""

from typing import Any

WINDOW = 19

_TWO_KINDS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
_GEMMA_4 = {
    **_TWO_KINDS,
    "family": "gemma4_text",
    "global_head_dim": 32,
    "final_logit_softcapping": 8.0,
    "hidden_size_per_layer_input": 0,
}
_QWEN_3_5 = {
    "family": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 40,
    "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}

TINY_FAMILIES: dict[str, dict[str, Any]] = {
    "Ministral 3": {
        "family": "ministral3",
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 16.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "Mixtral": {"family": "mixtral", "num_local_experts": 4, "sliding_window": WINDOW},
    "Qwen3-MoE": {"family": "qwen3_moe", **_EXPERTS, "norm_topk_prob": True},
    "Qwen3.5": _QWEN_3_5,
    "Qwen3.5-MoE": {**_QWEN_3_5, **_EXPERTS, "family": "qwen3_5_moe_text", "shared_expert_intermediate_size": 28},
    "Gemma 2": {
        **_TWO_KINDS,
        "family": "gemma2",
        "query_pre_attn_scalar": 24,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 8.0,
    },
    "Gemma 3": {
        **_TWO_KINDS,
        "family": "gemma3_text",
        "query_pre_attn_scalar": 24,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
    "Gemma 4, small": {
        **_GEMMA_4,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 12,
        "vocab_size_per_layer_input": 512,
    },
    "Gemma 4, MoE": {
        **_GEMMA_4,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 20,
    },
    "gpt-oss": {
        **_TWO_KINDS,
        "family": "gpt_oss",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 2.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 4.0,
            "original_max_position_embeddings": 64,
            "truncate": False,
        },
    },
    "LFM2": {"family": "lfm2", **_LFM2, "block_multiple_of": 8, "conv_bias": True},
    "LFM2-MoE": {"family": "lfm2_moe", **_LFM2, **_EXPERTS, "num_dense_layers": 1, "routed_scaling_factor": 1.5},
}
"""Arguments of `random_model`."""

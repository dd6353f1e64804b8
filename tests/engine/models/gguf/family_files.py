"""Writes a tiny model of each newer family as GGUF, laid out as llama.cpp's converter does.

The names come from the gguf package. test_converter.py checks these files against the real converter's.
"""

import re
from copy import deepcopy

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from surefoot import LLM
from surefoot.engine.models.generated.tiny_families import TINY_FAMILIES
from tests.helpers import gguf_files, tiny
from tests.helpers.logits import target_logits

TOKENS = torch.randint(256, (40,), generator=torch.Generator().manual_seed(0))
TOLERANCE = 1e-3  # of a logit

# A GGUF file has no place for some settings, so these models have the published values.
_AS_PUBLISHED = {
    "Ministral 3": {
        "rope_parameters": TINY_FAMILIES["Ministral 3"]["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 0.7}
    },
    "Mixtral": {"sliding_window": None},
    "Gemma 2": {"query_pre_attn_scalar": 16},
    "Gemma 3": {
        "query_pre_attn_scalar": 16,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    },
    "gpt-oss": {"swiglu_limit": 7.0, "hidden_size": 64, "intermediate_size": 32},
    "LFM2": {"conv_bias": False},
    "LFM2-MoE": {"routed_scaling_factor": 1.0},
}
CONFIGS = {name: config | _AS_PUBLISHED.get(name, {}) for name, config in TINY_FAMILIES.items()}
CONFIGS["Gemma 4, dense"] = CONFIGS["Gemma 4, small"] | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 0,
}

ARCHITECTURES = {
    "ministral3": "mistral3",
    "mixtral": "llama",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2moe",
}
_RENAMED = {  # the ends of names that the gguf package's table lacks
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "sinks": "attn_sinks.weight",
    "expert_bias": "exp_probs_b.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


def random_model(vocab_size, name, **overrides):
    model = tiny.random_model(vocab_size, **deepcopy(CONFIGS[name] | overrides))
    model.set_attn_implementation("eager")  # the others leave out the soft cap
    return model


def logit_error(path, model):
    """The largest difference between the file's logits and the model's."""
    llm = LLM(path, dtype="float32", kernels="reference", device="cpu", speculative_config="off", num_kv_blocks=16)
    with torch.no_grad():
        expected = model(TOKENS[None]).logits[0]
    return (target_logits(llm, TOKENS, 17) - expected).abs().max().item()


def save(path, model, tokenizer, settings=None, tensors=None, architecture=None):
    """`settings` adds entries under the architecture, and `tensors` takes the place of the model's."""
    architecture = architecture or ARCHITECTURES[model.config.model_type]
    metadata = {f"{architecture}.{key}": value for key, value in (model_settings(model) | (settings or {})).items()}
    stored = {
        name: values if isinstance(values, tuple) else (values.contiguous().numpy().view(np.uint8), Type.F32)
        for name, values in (tensors or model_tensors(model)).items()
    }
    return gguf_files.write(path, metadata | gguf_files.tokenizer_metadata(tokenizer), stored, architecture)


def model_settings(model):
    layers = list(model.config.per_layer_config)
    config = layers[-1]
    field = vars(config).get
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    layer_types = field("layer_types") or []
    settings = {
        "block_count": len(layers),
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": field("intermediate_size"),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": field("head_dim"),
        "attention.layer_norm_rms_epsilon": field("rms_norm_eps") or config.norm_eps,
        "attention.sliding_window": field("sliding_window"),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
        "attn_logit_softcapping": field("attn_logit_softcapping"),
        "final_logit_softcapping": field("final_logit_softcapping"),
        "expert_count": field("num_local_experts") or field("num_experts"),
        "expert_used_count": field("num_experts_per_tok") or field("top_k_experts"),
        "expert_feed_forward_length": field("moe_intermediate_size"),
        "expert_shared_feed_forward_length": field("shared_expert_intermediate_size"),
        "leading_dense_block_count": field("num_dense_layers"),
        "shortconv.l_cache": field("conv_L_cache"),
        "rope.freq_base": rope["rope_theta"],
        "rope.freq_base_swa": config.rope_parameters.get("sliding_attention", {}).get("rope_theta"),
        "rope.scaling.type": rope["rope_type"] if "factor" in rope else None,
        "rope.scaling.factor": rope.get("factor"),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        "rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim"),
    }
    if "conv" in layer_types:
        settings["attention.head_count_kv"] = [config.num_key_value_heads * (kind != "conv") for kind in layer_types]
        settings["feed_forward_length"] = model.model.layers[0].feed_forward.w1.out_features
    if "linear_attention" in layer_types:
        settings |= {
            "attention.recurrent_layers": [kind == "linear_attention" for kind in layer_types],
            "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }
    if config.model_type == "gemma4_text":
        settings |= {
            "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            "attention.key_length_swa": layers[0].head_dim,
            "attention.shared_kv_layers": config.num_kv_shared_layers,
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in layer_types],
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
            "feed_forward_length": [layer.mlp.up_proj.out_features for layer in model.model.layers],
        }
    return settings


def model_tensors(model):
    """By GGUF name, in float32."""
    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    arch_id = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch_id, config.num_hidden_layers)
    tensors = {}
    for name, values in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        block = re.sub(r"model\.layers\.(\d+)\..*", r"blk.\1", name)
        if ".experts." in name:
            tensors |= _expert_tensors(block, name, values, is_interleaved=architecture == "gpt-oss")
            continue
        renamed = next((f"{block}.{new}" for old, new in _RENAMED.items() if name.endswith(old)), None)
        stored_name = renamed or names.get_name(
            name.replace(".mlp.gate.", ".block_sparse_moe.gate."), (".weight", ".bias")
        )
        tensors[stored_name] = _converted(config, architecture, name, values)
    if architecture == "gemma4":
        frequencies = model.model.rotary_emb.full_attention_inv_freq
        tensors["rope_freqs.weight"] = torch.where(frequencies > 0, 1.0, 1e30)
    return tensors


def fuse(tensors, fused_kind, *kinds, dim=0):
    """Joins these tensors end to end, in each layer that has them all."""
    for block in sorted({name.rsplit(".", 2)[0] for name in tensors}):
        for suffix in ("weight", "bias"):
            names = [f"{block}.{kind}.{suffix}" for kind in kinds]
            if all(name in tensors for name in names):
                tensors[f"{block}.{fused_kind}.{suffix}"] = torch.cat([tensors.pop(name) for name in names], dim)


def _expert_tensors(block, name, values, is_interleaved):
    suffix = "bias" if name.endswith("bias") else "weight"
    if is_interleaved and suffix == "weight":
        values = values.transpose(1, 2)
    if "down_proj" in name:
        return {f"{block}.ffn_down_exps.{suffix}": values}
    gate, up = (values[:, ::2], values[:, 1::2]) if is_interleaved else values.chunk(2, dim=1)
    return {f"{block}.ffn_gate_exps.{suffix}": gate, f"{block}.ffn_up_exps.{suffix}": up}


def _converted(config, architecture, name, values):
    if values.dim() == 3:  # a convolution
        values = values.squeeze(1)
    if "linear_attn" in name:
        return _converted_delta_net(config, name, values)
    if name.endswith("norm.weight") and architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe"):
        return values + 1
    if architecture in ("llama", "mistral3") and (".q_proj" in name or ".k_proj" in name):
        heads = config.num_attention_heads if ".q_proj" in name else config.num_key_value_heads
        return values.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    return values


def _converted_delta_net(config, name, values):
    """The value heads go from one run for each key head to one of each key head in turn."""

    def tiled(rows):
        key_heads = config.linear_num_key_heads
        return (
            rows.unflatten(0, (key_heads, config.linear_num_value_heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)
        )

    if name.endswith("norm.weight"):
        return values
    if "out_proj" in name:
        return tiled(values.T).T
    if "qkv" in name or "conv1d" in name:
        key_rows = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return torch.cat([values[:key_rows], tiled(values[key_rows:])])
    return tiled(-values.exp() if name.endswith("A_log") else values)

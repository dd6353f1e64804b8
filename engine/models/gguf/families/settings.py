"""Reads the settings that many architectures share, and refuses those that nothing has read."""

import reprlib
from typing import Any

from surefoot.engine.models.gguf.metadata import Metadata

_MAX_CONTEXT = 1 << 22  # RoPE's table has a row for each position, so a damaged length must not reach it
_MAX_EXPERTS = 1 << 12
_YARN_NAMES = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}
_GATING_FUNCTIONS = {"softmax": 1, "sigmoid": 2}

# Settings that do not bear on the output, and others with the value at which they change nothing.
_DESCRIPTIVE_SETTINGS = {
    *("vocab_size", "rope.scaling.finetuned", "tensor_data_layout", "attention.layer_norm_epsilon"),
    # These two bear only on images.
    *("rope.dimension_sections", "n_deepstack_layers"),
    # The converter writes these for any model whose config has them. A family that they bear on reads them.
    *("use_parallel_residual", "rope.freq_base_swa", "expert_feed_forward_length"),
    *("expert_group_count", "expert_group_used_count", "expert_gating_func"),
    # So too this one, which may be YaRN's whole factor or a multiplier of it: the file does not say which.
    "rope.scaling.yarn_attn_factor",
}
_NEUTRAL_SETTINGS = {
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_weights_norm": True,
    "expert_weights_scale": 1,
    "pooling_type": 0,
    "attention.causal": True,
    "attention.sliding_window": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}


def check_all_read(settings: Metadata) -> None:
    for key, value in settings.unread().items():
        if key not in _DESCRIPTIVE_SETTINGS and value != _NEUTRAL_SETTINGS.get(key):
            raise settings.unsupported_error(f"the setting {key[:80]!r} = {reprlib.repr(value)}")


def check_setting(settings: Metadata, key: str, expected: float) -> None:
    """Refuses a file that gives this setting another value."""
    if (value := settings.get(key, type(expected), expected)) != expected:
        raise settings.unsupported_error(f"the setting {key!r} = {value}")


def read_rope(settings: Metadata, context_length: int) -> dict[str, Any]:
    """A config's rope_parameters. A factor with no type is linear scaling, and a factor of 0 is none."""
    base = settings.positive("rope.freq_base", float, 1e4)
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": base}
    scaling = settings.get("rope.scaling.type", str, "linear")
    factor = settings.get("rope.scaling.factor", float, settings.get("rope.scale_linear", float, 0.0))
    original_length = read_original_length(settings, context_length)
    if scaling not in ("none", "linear", "yarn"):
        raise settings.unsupported_error(f"RoPE of type {scaling[:80]!r}")
    if scaling != "none" and factor not in (0, 1):
        if not 0 < factor < _MAX_CONTEXT:
            raise settings.damaged_error(f"its RoPE's factor is {factor}")
        rope |= {"rope_type": scaling, "factor": factor}
    if rope["rope_type"] == "yarn":
        context_length = max(context_length, int(factor * original_length))
        rope["original_max_position_embeddings"] = original_length
        for key, name in _YARN_NAMES.items():
            if f"rope.scaling.{key}" in settings:
                rope[name] = settings.positive(f"rope.scaling.{key}", float)
    if context_length > _MAX_CONTEXT:
        raise settings.unsupported_error(f"a context of over {_MAX_CONTEXT} tokens")
    return rope


def read_original_length(settings: Metadata, context_length: int) -> int:
    """The context that the model was trained with, before RoPE was scaled."""
    return settings.get("rope.scaling.original_context_length", int, 0) or context_length


def read_expert_counts(settings: Metadata, gating: str = "softmax") -> tuple[int, int]:
    """How many experts a layer has, and how many a token takes. Refuses any other way of choosing them."""
    num_experts = settings.positive("expert_count", int)
    top_k = settings.positive("expert_used_count", int)
    if not top_k <= num_experts <= _MAX_EXPERTS:
        raise settings.damaged_error(f"a token takes {top_k} of its {num_experts} experts")
    check_setting(settings, "expert_gating_func", _GATING_FUNCTIONS[gating])
    if settings.get("expert_group_count", int, 0):
        check_setting(settings, "expert_group_count", 1)
    return num_experts, top_k

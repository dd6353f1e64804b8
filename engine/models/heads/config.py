"""What the configs of EAGLE and DFlash heads have in common: their layers, and the target that they were made for."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import transformers  # its Auto classes are slow to import, and only a head needs them here

from surefoot.engine.models.families.llama import Llama
from surefoot.engine.models.heads.config_section import ConfigSection
from surefoot.errors import ModelError, one_line

FORMAT_VERSION = 1
"""Of the heads that `surefoot train-head` saves."""


class StatedTarget(NamedTuple):
    """What a head's config says of the model that it was trained for. Any of the strings may be empty."""

    name: str
    fingerprint: str
    norm_fingerprint: str
    was_original: bool  # as `Checkpoint.has_original_weights`

    @classmethod
    def parse(cls, top: ConfigSection) -> Self:
        return cls(
            name=top.section("speculators_config").section("verifier").text("name_or_path"),
            fingerprint=top.text("surefoot_target_fingerprint"),
            norm_fingerprint=top.text("surefoot_target_norm_fingerprint"),
            was_original=top.flag("surefoot_target_was_original", True),
        )


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    architecture: Llama  # of the head's own layers
    draft_vocab_size: int
    target_hidden_size: int
    aux_layers: tuple[int, ...]  # as `HiddenStateSink` numbers them; empty where the config leaves them to a default
    biased_projections: tuple[str, ...]  # those that must have a bias, in each layer
    target: StatedTarget


def check_format_version(top: ConfigSection) -> None:
    version = top.size("surefoot_format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise ModelError(
            f"{top.head_name!r} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade surefoot"
        )


def is_speculators(top: ConfigSection) -> bool:
    """Whether the config is in the layout of the speculators library."""
    return "speculators_model_type" in top


def layer_settings(top: ConfigSection) -> ConfigSection:
    """The part of a config that describes the head's layers."""
    return top.section("transformer_layer_config") if is_speculators(top) else top


def read_biased_projections(layers: ConfigSection) -> tuple[str, ...]:
    """Leaves o_proj to the tensors, as trainers disagree on whether attention_bias covers it."""
    names = []
    if layers.flag("qkv_bias", layers.flag("attention_bias")):
        names += ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
    if layers.flag("mlp_bias"):
        names += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    return tuple(names)


def read_architecture(layers: ConfigSection, rope_theta: float | None) -> Llama:
    """Llama's layers, with the config's sizes. `rope_theta` overrides the config's."""
    name = layers.head_name
    hidden_size = layers.size("hidden_size")
    heads = layers.size("num_attention_heads")
    num_layers = layers.size("num_hidden_layers", 1)
    settings = {
        "vocab_size": layers.size("vocab_size"),
        "hidden_size": hidden_size,
        "intermediate_size": layers.size("intermediate_size"),
        "num_hidden_layers": num_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": layers.size("num_key_value_heads", heads),
        "head_dim": layers.size("head_dim", hidden_size // heads),
        "max_position_embeddings": layers.size("max_position_embeddings", 2048),
        "hidden_act": layers.text("hidden_act", "silu"),
        "rms_norm_eps": layers.values.get("rms_norm_eps", 1e-6),
        "rope_parameters": _rope_parameters(layers, rope_theta),
    }
    try:
        # Qwen3's config class takes any head_dim, and every default in which it differs from Llama's is given above.
        config = transformers.AutoConfig.for_model("qwen3", **settings)
        if setting := Llama.unsupported_setting(config):
            raise ModelError(f"{name!r} uses {setting}, which is not supported; choose a model without it")
        architecture = Llama.from_config(config)
    except ModelError:
        raise
    except Exception as error:  # transformers raises many kinds
        raise ModelError(f"cannot read the config of {name!r} ({one_line(error)}); restore config.json") from error
    return replace(architecture, windows=_sliding_windows(layers, num_layers))


def _rope_parameters(layers: ConfigSection, rope_theta: float | None) -> dict[str, Any]:
    """Gathers what newer configs keep in rope_parameters, and older ones spread over several keys."""
    top_level = {key: layers.values[key] for key in ("rope_theta", "partial_rotary_factor") if key in layers.values}
    rope = top_level | layers.section("rope_scaling").values | layers.section("rope_parameters").values
    theta = rope.get("rope_theta", 10000.0) if rope_theta is None else rope_theta
    if type(theta) not in (int, float) or not 0 < theta < math.inf:
        raise ModelError(f"rope_theta cannot be {theta!r} for the head {layers.head_name!r}; give a positive number")
    rope_type = rope.get("rope_type", rope.pop("type", "default"))
    if rope_type == "mrope":  # on text, it is plain RoPE
        return {"rope_type": "default", "rope_theta": float(theta)}
    return rope | {"rope_type": rope_type, "rope_theta": float(theta)}


def _sliding_windows(layers: ConfigSection, num_layers: int) -> tuple[int | None, ...]:
    if "sliding_window" not in layers or not layers.flag("use_sliding_window", True):
        return (None,) * num_layers
    kinds = layers.values.get("layer_types", ["sliding_attention"] * num_layers)
    if not isinstance(kinds, list) or len(kinds) < num_layers:
        raise layers.malformed_error("layer_types", "an entry for each layer")
    return tuple(layers.size("sliding_window") if kind == "sliding_attention" else None for kind in kinds[:num_layers])

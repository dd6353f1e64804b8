"""Reads an EAGLE head's config.json, whichever trainer wrote it. docs/eagle-formats.md lists the layouts."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import transformers  # its Auto classes are slow to import, and only a head needs them here

from surefoot.engine.models.eagle.export import FORMAT_VERSION
from surefoot.engine.models.families.llama import Llama
from surefoot.engine.models.families.mistral import Mistral
from surefoot.engine.models.families.qwen2 import Qwen2
from surefoot.engine.models.families.qwen3 import Qwen3
from surefoot.engine.models.support import check_not_quantized
from surefoot.errors import ModelError, one_line

EagleMethod = Literal["eagle", "eagle3"]

AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
"""The key for the aux hidden state layers, in a head's config and in speculative_config."""

_EAGLE3_KEYS = ("draft_vocab_size", "eagle_config", AUX_LAYERS_KEY)
_PARALLEL_DRAFTER_KEYS = ("dflash_config", "pard_token", "ptd_token_id", "mask_token_id", "parallel_drafting")


def method_from_config(raw_config: dict[str, Any]) -> EagleMethod | None:
    """The method that a config calls for, if it is plainly an EAGLE head's.

    None does not prove an ordinary model: the original EAGLE-1/2 heads have the config of a one-layer Llama.
    """
    labels = _labels(raw_config)
    if "eagle3" in labels or any(raw_config.get(key) for key in _EAGLE3_KEYS):
        return "eagle3"
    return "eagle" if "eagle" in labels else None


def parallel_drafter_error(name: str) -> ModelError:
    return ModelError(
        f"{name!r} is a parallel drafter (DFlash or P-EAGLE), which is not supported; use an EAGLE or EAGLE-3 head"
    )


def _labels(raw_config: dict[str, Any]) -> str:
    """The fields that may name the kind of drafter, as one string to search."""
    return f"{raw_config.get('architectures')} {raw_config.get('speculators_model_type')}".lower()


class _Section:
    """One JSON object of a config, with typed getters. A null counts as absent, and a wrong type is refused."""

    def __init__(self, head_name: str, values: dict[str, Any]) -> None:
        self.head_name = head_name
        self.values = {key: value for key, value in values.items() if value is not None}

    def _get(self, key: str, default: Any, kind: type, expected: str) -> Any:
        if key in self.values and type(self.values[key]) is not kind:
            raise self.malformed_error(key, expected)
        return self.values.get(key, default)

    def malformed_error(self, key: str, expected: str) -> ModelError:
        found = one_line(repr(self.values.get(key)), 60)
        return ModelError(
            f"the config of {self.head_name!r} needs {expected} for {key}, not {found}; restore config.json"
        )

    def section(self, key: str) -> "_Section":
        return _Section(self.head_name, self._get(key, {}, dict, "an object"))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, bool, "true or false"))

    def text(self, key: str, default: str = "") -> str:
        return str(self._get(key, default, str, "a string"))

    def size(self, key: str, default: int = 0) -> int:
        """A positive integer, which is required unless there is a default."""
        size = int(self._get(key, default, int, "a positive integer"))
        if size <= 0:
            raise self.malformed_error(key, "a positive integer")
        return size

    def integers(self, key: str) -> tuple[int, ...]:
        values = self._get(key, [], list, "a list of integers")
        if any(type(value) is not int for value in values):
            raise self.malformed_error(key, "a list of integers")
        return tuple(values)


@dataclass(frozen=True)
class EagleConfig:
    """A head's config, in one form for all the layouts."""

    architecture: Llama  # of the head's own layers
    has_qk_norm: bool  # not every config says so, so False leaves it to the tensors
    draft_vocab_size: int
    target_hidden_size: int
    uses_aux_hidden_states: bool  # otherwise the head reads the target's output, after its final norm
    aux_layers: tuple[int, ...]  # as `HiddenStateSink` numbers them; empty where the config leaves them to the default
    norm_before_fc: bool  # a norm on the concatenated aux hidden states
    fc_norm: bool  # a norm on each aux hidden state
    norm_before_residual: bool  # the first layer's residual is its normed input
    norm_output: bool  # the head's output is normed before it is fed back
    fc_bias: bool | None  # None leaves it to the tensors
    biased_projections: tuple[str, ...]  # those that must have a bias, in each layer
    target_name: str
    target_fingerprint: str
    target_norm_fingerprint: str  # empty in a head that was saved without one
    target_was_original: bool  # as `Checkpoint.has_original_weights`

    @classmethod
    def parse(cls, name: str, raw_config: dict[str, Any], method: EagleMethod, rope_theta: float | None) -> Self:
        """`rope_theta` overrides the config's."""
        top = _Section(name, raw_config)
        nested = top.section("eagle_config")
        is_speculators = "speculators_model_type" in top.values
        layers = top.section("transformer_layer_config") if is_speculators else top
        family = _family(layers)
        architecture = _architecture(layers, rope_theta)
        is_eagle3 = method == "eagle3"
        return cls(
            architecture=architecture,
            # The other layouts often put the target's model_type on a plain Llama layer.
            has_qk_norm=is_speculators and issubclass(family, Qwen3),
            draft_vocab_size=top.size("draft_vocab_size", architecture.vocab_size),
            target_hidden_size=top.size("target_hidden_size", architecture.hidden_size),
            uses_aux_hidden_states=is_eagle3 and nested.flag("use_aux_hidden_state", True),
            aux_layers=top.integers(AUX_LAYERS_KEY) or _nested_aux_layers(nested),
            norm_before_fc=top.flag("norm_before_fc") or nested.flag("norm_before_fc"),
            fc_norm=top.flag("fc_norm"),
            norm_before_residual=is_eagle3 and top.flag("norm_before_residual"),
            norm_output=is_eagle3 and top.flag("norm_output"),
            fc_bias=top.flag("bias") if "bias" in top.values and not is_eagle3 else None,
            biased_projections=_biased_projections(layers),
            target_name=top.section("speculators_config").section("verifier").text("name_or_path"),
            target_fingerprint=top.text("surefoot_target_fingerprint"),
            target_norm_fingerprint=top.text("surefoot_target_norm_fingerprint"),
            target_was_original=top.flag("surefoot_target_was_original", True),
        )


def check_supported_head(name: str, raw_config: dict[str, Any]) -> None:
    """Refuses drafters of other kinds, newer formats and quantized heads."""
    top = _Section(name, raw_config)
    labels = _labels(raw_config)
    stated = top.values | top.section("eagle_config").values
    has_parallel_key = any(stated.get(key, False) is not False for key in _PARALLEL_DRAFTER_KEYS)  # an id may be 0
    if has_parallel_key or "dflash" in labels or "peagle" in labels:
        raise parallel_drafter_error(name)
    kind = top.text("speculators_model_type", "eagle3")
    if kind != "eagle3":
        raise ModelError(f"{name!r} is a speculators model of type {kind!r}, which is not supported; use an eagle3 one")
    version = top.size("surefoot_format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise ModelError(
            f"{name!r} has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade surefoot"
        )
    check_not_quantized(name, raw_config)


def _nested_aux_layers(nested: _Section) -> tuple[int, ...]:
    """Reads the ids under `eagle_config`, where trainers differ.

    SpecForge lists the layers whose outputs it takes, and starts at layer 1. The others list layers' inputs, as we do.
    """
    ids = nested.integers(AUX_LAYERS_KEY)
    is_specforge = ids[:1] == (1,)
    return tuple(layer + 1 for layer in ids) if is_specforge else ids


def _biased_projections(layers: _Section) -> tuple[str, ...]:
    """Leaves o_proj to the tensors, as trainers disagree on whether attention_bias covers it."""
    names = []
    if layers.flag("qkv_bias", layers.flag("attention_bias")):
        names += ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
    if layers.flag("mlp_bias"):
        names += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    return tuple(names)


_LAYER_FAMILIES: dict[str, type[Llama]] = {"llama": Llama, "mistral": Mistral, "qwen2": Qwen2, "qwen3": Qwen3}


def _family(layers: _Section) -> type[Llama]:
    """The family that the config names. A head's layers must be Llama's, or a variant of them."""
    model_type = layers.text("model_type", "llama")
    family = _LAYER_FAMILIES.get(model_type)
    if family is None:
        raise ModelError(
            f"{layers.head_name!r} has layers of model_type {model_type!r}, which is not supported; use a head with "
            "Llama, Mistral, Qwen2 or Qwen3 layers"
        )
    return family


def _architecture(layers: _Section, rope_theta: float | None) -> Llama:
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


def _rope_parameters(layers: _Section, rope_theta: float | None) -> dict[str, Any]:
    """Gathers what newer configs keep in rope_parameters, and older ones spread over several keys."""
    top_level = {key: layers.values[key] for key in ("rope_theta", "partial_rotary_factor") if key in layers.values}
    rope = top_level | layers.section("rope_scaling").values | layers.section("rope_parameters").values
    theta = rope.get("rope_theta", 10000.0) if rope_theta is None else rope_theta
    if type(theta) not in (int, float) or not 0 < theta < math.inf:
        raise ModelError(f"rope_theta cannot be {theta!r} for the head {layers.head_name!r}; give a positive number")
    legacy_type = rope.pop("type", "default")
    return rope | {"rope_type": rope.get("rope_type", legacy_type), "rope_theta": float(theta)}


def _sliding_windows(layers: _Section, num_layers: int) -> tuple[int | None, ...]:
    if "sliding_window" not in layers.values or not layers.flag("use_sliding_window", True):
        return (None,) * num_layers
    kinds = layers.values.get("layer_types", ["sliding_attention"] * num_layers)
    if not isinstance(kinds, list) or len(kinds) < num_layers:
        raise layers.malformed_error("layer_types", "an entry for each layer")
    return tuple(layers.size("sliding_window") if kind == "sliding_attention" else None for kind in kinds[:num_layers])

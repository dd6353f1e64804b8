"""What an EAGLE head's config.json says, whichever trainer wrote it. docs/eagle-formats.md lists the layouts."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from transformers import AutoConfig

from surefoot.engine.models.architecture import FAMILIES, Architecture
from surefoot.errors import ModelError, one_line
from surefoot.spec_decode.training.export import FORMAT_VERSION

Method = Literal["eagle", "eagle3"]

TAPS_OPTION = "eagle_aux_hidden_state_layer_ids"
_PARALLEL_KEYS = ("dflash_config", "pard_token", "ptd_token_id", "mask_token_id", "parallel_drafting")


def stated_method(raw_config: dict[str, Any]) -> Method | None:
    """None is no proof of an ordinary model: the original EAGLE-1/2 heads have the config of a one-layer Llama."""
    labels = _labels(raw_config)
    if "eagle3" in labels or any(raw_config.get(key) for key in ("draft_vocab_size", "eagle_config", TAPS_OPTION)):
        return "eagle3"
    return "eagle" if "eagle" in labels else None


def parallel_drafter_error(name: str) -> ModelError:
    return ModelError(
        f"{name!r} is a parallel drafter (DFlash or P-EAGLE), which is not supported; use an EAGLE or EAGLE-3 head"
    )


def _labels(raw_config: dict[str, Any]) -> str:
    return f"{raw_config.get('architectures')} {raw_config.get('speculators_model_type')}".lower()


class _Settings:
    """One object of a config. A null counts as absent, and a value of the wrong type is refused."""

    def __init__(self, name: str, values: dict[str, Any]) -> None:
        self.name = name
        self.values = {key: value for key, value in values.items() if value is not None}

    def _get(self, key: str, default: Any, kind: type, wanted: str) -> Any:
        if key in self.values and type(self.values[key]) is not kind:
            raise self.malformed(key, wanted)
        return self.values.get(key, default)

    def malformed(self, key: str, wanted: str) -> ModelError:
        found = one_line(repr(self.values.get(key)), 60)
        return ModelError(f"the config of {self.name!r} needs {wanted} for {key}, not {found}; restore config.json")

    def section(self, key: str) -> "_Settings":
        return _Settings(self.name, self._get(key, {}, dict, "an object"))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, bool, "true or false"))

    def text(self, key: str, default: str = "") -> str:
        return str(self._get(key, default, str, "a string"))

    def size(self, key: str, default: int = 0) -> int:
        """Required unless there is a default."""
        if (size := int(self._get(key, default, int, "a positive integer"))) <= 0:
            raise self.malformed(key, "a positive integer")
        return size

    def integers(self, key: str) -> tuple[int, ...]:
        values = self._get(key, [], list, "a list of integers")
        if any(type(value) is not int for value in values):
            raise self.malformed(key, "a list of integers")
        return tuple(values)


@dataclass(frozen=True)
class HeadConfig:
    layers: Architecture
    draft_vocab_size: int
    target_hidden_size: int
    fuses_taps: bool  # otherwise the feature is the target's output after its final norm
    taps: tuple[int, ...]  # boundaries; empty where the config leaves them to the default
    norm_before_fc: bool
    fc_norm: bool
    norm_before_residual: bool
    norm_output: bool
    fc_bias: bool | None  # None leaves it to the tensors
    biased_projections: tuple[str, ...]  # within each layer
    target_name: str
    target_fingerprint: str

    @classmethod
    def of(cls, name: str, raw_config: dict[str, Any], method: Method, rope_theta: float | None) -> Self:
        top = _Settings(name, raw_config)
        nested = top.section("eagle_config")
        is_speculators = "speculators_model_type" in top.values
        decoder = top.section("transformer_layer_config") if is_speculators else top
        layers = _architecture(decoder, rope_theta)
        is_eagle3 = method == "eagle3"
        fuses_taps = is_eagle3 and nested.flag("use_aux_hidden_state", True)
        return cls(
            # Flat configs often carry the target's model_type over a plain Llama layer.
            layers=replace(layers, norms_heads=is_speculators and decoder.text("model_type") == "qwen3"),
            draft_vocab_size=top.size("draft_vocab_size", layers.vocab_size),
            target_hidden_size=top.size("target_hidden_size", layers.hidden_size),
            fuses_taps=fuses_taps,
            taps=top.integers(TAPS_OPTION) or _as_boundaries(nested.integers(TAPS_OPTION)),
            norm_before_fc=top.flag("norm_before_fc") or nested.flag("norm_before_fc"),
            fc_norm=top.flag("fc_norm"),
            norm_before_residual=is_eagle3 and top.flag("norm_before_residual"),
            norm_output=is_eagle3 and top.flag("norm_output"),
            fc_bias=top.flag("bias") if "bias" in top.values and not is_eagle3 else None,
            biased_projections=_biased_projections(decoder),
            target_name=top.section("speculators_config").section("verifier").text("name_or_path"),
            target_fingerprint=top.text("surefoot_target_fingerprint"),
        )


def check_supported_head(name: str, raw_config: dict[str, Any]) -> None:
    top, labels = _Settings(name, raw_config), _labels(raw_config)
    stated = top.values | top.section("eagle_config").values
    if "dflash" in labels or "peagle" in labels or any(stated.get(key, False) is not False for key in _PARALLEL_KEYS):
        raise parallel_drafter_error(name)
    if (kind := top.text("speculators_model_type", "eagle3")) != "eagle3":
        raise ModelError(f"{name!r} is a speculators model of type {kind!r}, which is not supported; use an eagle3 one")
    if (version := top.size("surefoot_format_version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise ModelError(
            f"{name!r} has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade surefoot"
        )
    if raw_config.get("quantization_config"):
        raise ModelError(f"{name!r} is quantized, which is not supported; use its 16-bit or 32-bit original")


def _as_boundaries(nested_ids: tuple[int, ...]) -> tuple[int, ...]:
    """SpecForge lists the layers whose outputs it takes, from layer 1. Others put boundaries under the same key."""
    return tuple(layer + 1 for layer in nested_ids) if nested_ids[:1] == (1,) else nested_ids


def _biased_projections(decoder: _Settings) -> tuple[str, ...]:
    """Trainers disagree on whether attention_bias covers o_proj, so that one is left to the tensors."""
    attention = "qkv" if decoder.flag("qkv_bias", decoder.flag("attention_bias")) else ""
    mlp = ("gate", "up", "down") if decoder.flag("mlp_bias") else ()
    return (*(f"self_attn.{part}_proj" for part in attention), *(f"mlp.{part}_proj" for part in mlp))


def _architecture(decoder: _Settings, rope_theta: float | None) -> Architecture:
    name = decoder.name
    if (family := decoder.text("model_type", "llama")) not in FAMILIES:
        raise ModelError(
            f"{name!r} has layers of model_type {family!r}, which is not supported; use a head with Llama, Mistral, "
            "Qwen2 or Qwen3 layers"
        )
    hidden_size, heads = decoder.size("hidden_size"), decoder.size("num_attention_heads")
    depth = decoder.size("num_hidden_layers", 1)
    settings = {
        "vocab_size": decoder.size("vocab_size"),
        "hidden_size": hidden_size,
        "intermediate_size": decoder.size("intermediate_size"),
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": decoder.size("num_key_value_heads", heads),
        "head_dim": decoder.size("head_dim", hidden_size // heads),
        "max_position_embeddings": decoder.size("max_position_embeddings", 2048),
        "hidden_act": decoder.text("hidden_act", "silu"),
        "rms_norm_eps": decoder.values.get("rms_norm_eps", 1e-6),
        "rope_parameters": _rope_parameters(decoder, rope_theta),
    }
    try:  # Qwen3's config class takes any head_dim, and every default that differs from Llama's is given above.
        layers = Architecture.of(name, AutoConfig.for_model("qwen3", **settings))
    except ModelError:
        raise
    except Exception as error:  # transformers raises many kinds
        raise ModelError(f"cannot read the config of {name!r} ({one_line(error)}); restore config.json") from error
    return replace(layers, windows=_windows(decoder, depth))


def _rope_parameters(decoder: _Settings, rope_theta: float | None) -> dict[str, Any]:
    """Older configs spread over several keys what newer ones keep in rope_parameters."""
    loose = {key: decoder.values[key] for key in ("rope_theta", "partial_rotary_factor") if key in decoder.values}
    rope = loose | decoder.section("rope_scaling").values | decoder.section("rope_parameters").values
    base = rope.get("rope_theta", 10000.0) if rope_theta is None else rope_theta
    if type(base) not in (int, float) or not 0 < base < math.inf:
        raise ModelError(f"rope_theta cannot be {base!r} for the head {decoder.name!r}; give a positive number")
    older_type = rope.pop("type", "default")
    return rope | {"rope_type": rope.get("rope_type", older_type), "rope_theta": float(base)}


def _windows(decoder: _Settings, depth: int) -> tuple[int | None, ...]:
    if "sliding_window" not in decoder.values or not decoder.flag("use_sliding_window", True):
        return (None,) * depth
    kinds = decoder.values.get("layer_types", ["sliding_attention"] * depth)
    if not isinstance(kinds, list) or len(kinds) < depth:
        raise decoder.malformed("layer_types", "an entry for each layer")
    return tuple(decoder.size("sliding_window") if kind == "sliding_attention" else None for kind in kinds[:depth])

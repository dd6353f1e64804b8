"""Reads an EAGLE head's config.json, whichever trainer wrote it. docs/eagle-formats.md lists the layouts."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from surefoot.engine.models.heads.config import (
    HeadConfig,
    StatedTarget,
    check_format_version,
    is_speculators,
    layer_settings,
    read_architecture,
    read_biased_projections,
)
from surefoot.engine.models.heads.config_section import ConfigSection
from surefoot.engine.models.heads.kinds import config_labels
from surefoot.engine.models.support import check_not_quantized
from surefoot.errors import ModelError

EagleMethod = Literal["eagle", "eagle3"]

AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
"""The key for the aux hidden state layers, in a head's config and in speculative_config."""

_P_EAGLE_KEYS = ("pard_token", "ptd_token_id", "mask_token_id", "parallel_drafting")
_LAYER_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def p_eagle_error(name: str) -> ModelError:
    return ModelError(
        f"{name!r} is a P-EAGLE parallel drafter, which is not supported; use an EAGLE-3, DFlash or DSpark head"
    )


@dataclass(frozen=True, kw_only=True)
class EagleConfig(HeadConfig):
    """An EAGLE head's config, in one form for all the layouts."""

    has_qk_norm: bool  # not every config says so, so False leaves it to the tensors
    uses_aux_hidden_states: bool  # otherwise the head reads the target's output, after its final norm
    norm_before_fc: bool  # a norm on the concatenated aux hidden states
    fc_norm: bool  # a norm on each aux hidden state
    norm_before_residual: bool  # the first layer's residual is its normed input
    norm_output: bool  # the head's output is normed before it is fed back
    fc_bias: bool | None  # None leaves it to the tensors

    @classmethod
    def parse(
        cls, name: str, raw_config: dict[str, Any], method: EagleMethod, rope_theta: float | None, target_depth: int
    ) -> Self:
        """`rope_theta` overrides the config's."""
        top = ConfigSection(name, raw_config)
        nested = top.section("eagle_config")
        layers = layer_settings(top)
        layer_type = _layer_type(top)
        architecture = read_architecture(layers, rope_theta)
        is_eagle3 = method == "eagle3"
        uses_aux_hidden_states = is_eagle3 and nested.flag("use_aux_hidden_state", True)
        target_hidden_size = top.size("target_hidden_size", architecture.hidden_size)
        return cls(
            architecture=architecture,
            # The other layouts often put the target's model_type on a plain Llama layer.
            has_qk_norm=is_speculators(top) and layer_type == "qwen3",
            draft_vocab_size=top.size("draft_vocab_size", architecture.vocab_size),
            target_hidden_size=target_hidden_size if uses_aux_hidden_states else architecture.hidden_size,
            uses_aux_hidden_states=uses_aux_hidden_states,
            aux_layers=top.integers(AUX_LAYERS_KEY) or _nested_aux_layers(nested, target_depth),
            norm_before_fc=top.flag("norm_before_fc") or nested.flag("norm_before_fc"),
            fc_norm=top.flag("fc_norm"),
            norm_before_residual=is_eagle3 and top.flag("norm_before_residual"),
            norm_output=is_eagle3 and top.flag("norm_output"),
            fc_bias=top.flag("bias") if "bias" in top and not is_eagle3 else None,
            biased_projections=read_biased_projections(layers),
            target=StatedTarget.parse(top),
        )


def check_supported_head(name: str, raw_config: dict[str, Any]) -> None:
    """Refuses drafters of other kinds, newer formats and quantized heads."""
    top = ConfigSection(name, raw_config)
    stated = top.values | top.section("eagle_config").values
    has_p_eagle_key = any(stated.get(key, False) is not False for key in _P_EAGLE_KEYS)  # an id may be 0
    if has_p_eagle_key or "peagle" in config_labels(raw_config):
        raise p_eagle_error(name)
    kind = top.text("speculators_model_type", "eagle3")
    if kind != "eagle3":
        raise ModelError(f"{name!r} is a speculators model of type {kind!r}, which is not supported; use an eagle3 one")
    check_format_version(top)
    check_not_quantized(name, raw_config)


def _nested_aux_layers(nested: ConfigSection, target_depth: int) -> tuple[int, ...]:
    """Reads the ids under `eagle_config`.

    SpecForge and ModelOpt list the layers whose outputs they take, where we list those whose inputs are taken. A list
    that names a layer past the last can only mean inputs, and so does the one under `layer_ids`.
    """
    ids = nested.integers(AUX_LAYERS_KEY)
    if target_depth in ids:
        return ids
    return tuple(layer + 1 for layer in ids) or nested.integers("layer_ids")


def _layer_type(top: ConfigSection) -> str:
    """The model_type of the head's layers, which must be Llama's or a variant of them."""
    if not is_speculators(top) and "llamaforcausallm" in config_labels(top.values):
        return "llama"  # SpecForge may keep the target's model_type beside its own class
    model_type = layer_settings(top).text("model_type", "llama")
    if model_type not in _LAYER_TYPES:
        raise ModelError(
            f"{top.head_name!r} has layers of model_type {model_type!r}, which is not supported; use a head with "
            "Llama, Mistral, Qwen2 or Qwen3 layers"
        )
    return model_type

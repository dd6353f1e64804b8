"""Reads the config.json of a DFlash, DSpark or DFlash2 head, in any of the layouts that docs/heads.md lists."""

from dataclasses import dataclass, replace
from typing import Any, Self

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
from surefoot.engine.models.support import ModelDims
from surefoot.errors import ModelError
from surefoot.spec_decode.config import MAX_DRAFT_LEN

_MUSE_GLIMMER = "muse_glimmer_assistant"
_LAYER_TYPE_PREFIXES = ("llama", "mistral", "qwen", "lfm2", _MUSE_GLIMMER)  # some configs keep the target's type
# A setting with any other value belongs to a variant that has more parts, or other ones.
_SUPPORTED_VALUES = {
    "speculators_model_type": ("dflash", "dflash2", "dspark"),
    "projector_type": ("dspark",),
    "attention_mode": ("gqa",),
    "markov_head_type": ("vanilla",),
}


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(HeadConfig):
    """A head's config, in one form for all the layouts. A field that is None is left to the tensors."""

    block_size: int  # the rows of a pass: the anchor, which is the last confirmed token, and then mask tokens
    anchor_predicts: bool  # each row predicts the next position; otherwise each mask predicts its own
    mask_token_id: int
    target_depth: int | None
    causal_layers: frozenset[int]
    rotates_adjacent_dims: bool
    embedding_scale: float
    logit_scale: float
    logit_soft_cap: float | None

    # DSpark:
    markov_rank: int | None  # 0 for no Markov head
    needs_markov_head: bool
    has_confidence_head: bool | None

    # DFlash2:
    needs_selector: bool
    conv_taps: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int

    @property
    def num_draft_tokens(self) -> int:
        """How many tokens one pass predicts."""
        return self.block_size if self.anchor_predicts else self.block_size - 1

    @classmethod
    def parse(cls, name: str, raw_config: dict[str, Any], rope_theta: float | None, target: ModelDims) -> Self:
        """`rope_theta` overrides the config's."""
        top = ConfigSection(name, raw_config)
        options = ConfigSection(name, top.values | top.section("dflash_config").values)
        _check_supported(options)
        layers = _without_partial_rope(layer_settings(top))
        layers.values.setdefault("vocab_size", target.vocab_size)
        architecture = read_architecture(layers, rope_theta)
        if options.flag("use_swa"):
            architecture = replace(architecture, windows=(options.size("swa_window_size"),) * architecture.num_layers)
        elif "layer_types" not in layers:
            architecture = replace(architecture, windows=(None,) * architecture.num_layers)

        labels = config_labels(raw_config)
        is_dspark = "dspark" in labels or "projector_type" in options
        markov_rank = options.count("markov_rank") if "markov_rank" in options else None
        config = cls(
            architecture=architecture,
            draft_vocab_size=options.size("draft_vocab_size", architecture.vocab_size),
            target_hidden_size=options.size("target_hidden_size", architecture.hidden_size),
            aux_layers=_aux_layers(options, architecture.num_layers, target.num_layers),
            biased_projections=read_biased_projections(layers),
            target=StatedTarget.parse(top),
            block_size=options.size("block_size", 8 if is_speculators(top) else 16),
            # speculators' files that lack the key are older than it, as vLLM and llama.cpp also take them to be.
            anchor_predicts=options.flag("sample_from_anchor", is_dspark and not is_speculators(top)),
            mask_token_id=options.count("mask_token_id"),
            target_depth=options.size("num_target_layers") if "num_target_layers" in options else None,
            causal_layers=_causal_layers(options, layers, architecture.num_layers),
            rotates_adjacent_dims=not options.flag("rope_is_neox_style", options.flag("is_neox_style", True)),
            embedding_scale=options.number("input_embedding_scale", 1),
            logit_scale=options.number("output_multiplier", 1),
            logit_soft_cap=options.number("final_logit_softcapping", 0) or None,
            markov_rank=markov_rank,
            needs_markov_head=is_dspark if markov_rank is None else markov_rank > 0,
            has_confidence_head=options.flag("enable_confidence_head") if "enable_confidence_head" in options else None,
            needs_selector="dflash2" in labels,
            conv_taps=options.size("conv_kernel_size", 2),
            conv_group_size=options.size("conv_group_size", 16),
            selector_rank=options.size("selector_rank", 256),
            selector_top_k=options.size("selector_top_k", 16),
        )
        config._check_ranges(options)
        return config

    def _check_ranges(self, options: ConfigSection) -> None:
        if not 1 <= self.num_draft_tokens <= MAX_DRAFT_LEN:
            raise options.malformed_error("block_size", f"room for 1 to {MAX_DRAFT_LEN} draft tokens")
        if self.mask_token_id >= self.architecture.vocab_size:
            raise options.malformed_error("mask_token_id", f"an id below {self.architecture.vocab_size}")
        if any(window and window < self.block_size for window in self.architecture.windows):
            raise _unsupported_error(options.head_name, "a sliding window that is shorter than its block")


def _check_supported(options: ConfigSection) -> None:
    name = options.head_name
    for key, supported in _SUPPORTED_VALUES.items():
        if (value := options.text(key, supported[0])) not in supported:
            raise _unsupported_error(name, f"the {key} {value!r}")
    model_type = layer_settings(options).text("model_type", "qwen3")
    if "gemma4" in config_labels(options.values):
        raise _unsupported_error(name, "Gemma 4's layers")
    if not model_type.startswith(_LAYER_TYPE_PREFIXES):
        raise _unsupported_error(name, f"layers of model_type {model_type!r}")
    check_format_version(options)


def _unsupported_error(name: str, what: str) -> ModelError:
    return ModelError(
        f"the head {name!r} has {what}, which is not supported; use a plain DFlash, DSpark or DFlash2 head, or make "
        "one with `surefoot train-head`"
    )


def _without_partial_rope(layers: ConfigSection) -> ConfigSection:
    """The trainers rotate whole heads, whatever a config that was copied from the target's says."""

    def whole(section: ConfigSection) -> dict[str, Any]:
        return {key: value for key, value in section.values.items() if key != "partial_rotary_factor"}

    rope = layers.section("rope_parameters")
    if "sliding_attention" in rope:  # of one set for each type of layer, speculators takes this for all
        rope = rope.section("sliding_attention")
    return ConfigSection(layers.head_name, whole(layers) | {"rope_parameters": whole(rope)})


def _aux_layers(options: ConfigSection, num_layers: int, target_depth: int) -> tuple[int, ...]:
    """Two keys list layers whose inputs are read, as we do. The third, and the default, are of their outputs."""
    if inputs := options.integers("aux_hidden_state_layer_ids"):
        return inputs
    if outputs := options.integers("target_layer_ids"):
        return tuple(layer + 1 for layer in outputs)
    if inputs := options.integers("layer_ids"):
        return inputs
    if num_layers == 1:
        return (target_depth // 2 + 1,)
    return tuple(round(1 + index * (target_depth - 4) / (num_layers - 1)) + 1 for index in range(num_layers))


def _causal_layers(options: ConfigSection, layers: ConfigSection, num_layers: int) -> frozenset[int]:
    """Unless a config says otherwise, only its sliding_attention layers are causal within a block."""
    for key in ("is_causal", "causal"):
        if key in options:
            return frozenset(range(num_layers) if options.flag(key) else ())
    is_dflash2 = options.text("speculators_model_type") == "dflash2"
    if options.flag("sliding_window_non_causal", is_dflash2) or layers.text("model_type") == _MUSE_GLIMMER:
        return frozenset()
    kinds = layers.values.get("layer_types", [])
    if not isinstance(kinds, list):
        raise layers.malformed_error("layer_types", "an entry for each layer")
    return frozenset(index for index, kind in enumerate(kinds) if kind == "sliding_attention")

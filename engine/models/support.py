"""Decides from a model's config alone whether it can run, so that a refusal comes before the weights are fetched."""

import logging
from typing import Any, NamedTuple

from surefoot.engine.models.rope import all_rope_parameters, stated_context_length
from surefoot.errors import ModelError

_CAUSAL_LM_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_PAGEABLE_LAYER_TYPES = {"full_attention", "sliding_attention", "attention", "moe", "mlp"}
_RECURRENT_LAYER_WORDS = ("mamba", "linear_attention", "conv", "hybrid", "recurrent")


class ModelDims(NamedTuple):
    """The sizes that every model has, whichever code runs it."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    context_length: int


def cannot_run_error(name: str, raw_config: dict[str, Any], reason: str) -> ModelError:
    label = f"model_type {raw_config.get('model_type')!r}"
    if classes := raw_config.get("architectures"):
        label = f"{classes[0]}, {label}"
    advice = "use a family that docs/models.md lists, or another decoder-only model with ordinary attention"
    return ModelError(f"{name!r} ({label}) cannot run, as {reason}; {advice}")


def check_is_causal_lm(name: str, raw_config: dict[str, Any], config: Any) -> None:
    if config.is_encoder_decoder:
        reason = "it is an encoder-decoder, and the cache has no place for an encoder's output"
        raise cannot_run_error(name, raw_config, reason)
    if not all(str(entry).endswith(_CAUSAL_LM_SUFFIXES) for entry in raw_config.get("architectures") or []):
        raise cannot_run_error(name, raw_config, "it is not a causal language model")


def check_not_quantized(name: str, raw_config: dict[str, Any]) -> None:
    if raw_config.get("quantization_config"):
        raise ModelError(f"{name!r} is quantized, which is not supported for an EAGLE head; use its 16-bit original")


def check_names_no_weights_file(name: str, raw_config: dict[str, Any]) -> None:
    if "transformers_weights" in raw_config:  # transformers would read that file, even if it is a pickle
        raise ModelError(
            f"the config of {name!r} names a weights file of its own, and only model.safetensors or its shards are "
            "read; remove transformers_weights from it"
        )


def transformers_backend_dims(
    name: str, raw_config: dict[str, Any], config: Any, own_reason: str | None = None
) -> ModelDims:
    """The sizes of a model that the transformers backend is to run. Refuses a model that it cannot run.

    `own_reason` says why our own decoder does not run it, if that knows its family.
    """
    text_config = config.get_text_config(decoder=True)
    if reason := _unsupported_reason(config, text_config):
        both = reason if own_reason is None else f"{own_reason}, which needs the transformers backend, but {reason}"
        raise cannot_run_error(name, raw_config, both)
    context_length = _context_with_fixed_rope(name, text_config)
    return ModelDims(text_config.vocab_size, text_config.hidden_size, text_config.num_hidden_layers, context_length)


def _unsupported_reason(config: Any, text_config: Any) -> str | None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING  # imported late, as it takes a second

    model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    unknown_types = sorted(set(getattr(text_config, "layer_types", None) or ()) - _PAGEABLE_LAYER_TYPES)
    has_recurrent_layers = any(word in layer_type for layer_type in unknown_types for word in _RECURRENT_LAYER_WORDS)
    if has_recurrent_layers or getattr(model_class, "_is_stateful", False):
        return "it keeps a recurrent state, which only Surefoot's own decoder can take back after a rejected draft"
    if unknown_types:
        return f"the paged kernels have no {unknown_types[0]!r} layers"
    if getattr(text_config, "attention_chunk_size", None):
        return "the paged kernels have no 'chunked_attention' layers"
    if getattr(text_config, "attn_temperature_tuning", False):
        return "its code uses a token's index in the batch as the token's position"
    if model_class is None and "AutoModelForCausalLM" not in (getattr(config, "auto_map", None) or {}):
        return "transformers has no causal language model of that type"
    if not all(hasattr(text_config, size) for size in ("max_position_embeddings", "hidden_size", "num_hidden_layers")):
        return "its config states no context length, hidden size or number of layers"
    return None


def _context_with_fixed_rope(name: str, text_config: Any) -> int:
    """The longest context over which RoPE keeps its frequencies. A change would invalidate every cached key.

    LongRoPE changes them past the model's original length. Dynamic RoPE does so only past the stated context.
    """
    context_length = stated_context_length(text_config)
    for rope in all_rope_parameters(text_config):
        if rope.get("rope_type") == "longrope" and rope["original_max_position_embeddings"] < context_length:
            context_length = rope["original_max_position_embeddings"]
            message = "the context of %r is %d tokens, as its RoPE changes beyond that"
            logging.getLogger("surefoot").warning(message, name, context_length)
    return context_length

"""What any model's config tells before its weights are fetched: its sizes, or why it cannot run."""

import logging
from typing import Any, NamedTuple

from surefoot.engine.models.architecture import stated_context
from surefoot.errors import ModelError

_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_PAGEABLE_LAYERS = {"full_attention", "sliding_attention", "attention", "moe", "mlp"}
_RECURRENT_LAYERS = ("mamba", "linear_attention", "conv", "hybrid", "recurrent")
_RECURRENT = "it keeps a recurrent state, which cannot be paged, or wound back after a rejected draft"


class ModelDims(NamedTuple):
    vocab_size: int
    hidden_size: int
    depth: int
    context_length: int


def cannot_run(name: str, raw_config: dict[str, Any], reason: str) -> ModelError:
    family, classes = raw_config.get("model_type"), raw_config.get("architectures") or []
    label = f"{classes[0]}, model_type {family!r}" if classes else f"model_type {family!r}"
    return ModelError(f"{name!r} ({label}) cannot run, as {reason}; use a decoder-only model with ordinary attention")


def check_kind(name: str, raw_config: dict[str, Any], config: Any) -> None:
    if config.is_encoder_decoder:
        raise cannot_run(
            name, raw_config, "it is an encoder-decoder, and the cache has no place for an encoder's output"
        )
    if not all(str(entry).endswith(_GENERATING) for entry in raw_config.get("architectures") or []):
        raise cannot_run(name, raw_config, "it is not a causal language model")
    if raw_config.get("quantization_config"):
        raise ModelError(f"{name!r} is quantized, which is not supported; use its 16-bit or 32-bit original")


def borrowed_outline(name: str, raw_config: dict[str, Any], config: Any) -> ModelDims:
    """Of a model that transformers' code is to run."""
    text = config.get_text_config(decoder=True)
    if reason := _obstacle(config, text):
        raise cannot_run(name, raw_config, reason)
    return ModelDims(text.vocab_size, text.hidden_size, text.num_hidden_layers, _steady_context(name, text))


def _obstacle(config: Any, text: Any) -> str | None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING  # late, as it takes a second

    odd_kinds = sorted(set(getattr(text, "layer_types", None) or ()) - _PAGEABLE_LAYERS)
    kind = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if getattr(kind, "_is_stateful", False) or any(word in odd for odd in odd_kinds for word in _RECURRENT_LAYERS):
        return _RECURRENT
    if odd_kinds or getattr(text, "attention_chunk_size", None):
        return f"the paged kernels have no {(odd_kinds or ['chunked_attention'])[0]!r} layers"
    if getattr(text, "attn_temperature_tuning", False):
        return "its code takes a token's place in the batch for its position"
    if kind is None and "AutoModelForCausalLM" not in (getattr(config, "auto_map", None) or {}):
        return "transformers has no causal language model of that type"
    if not all(hasattr(text, size) for size in ("max_position_embeddings", "hidden_size", "num_hidden_layers")):
        return "its config states no context length, width or depth"
    return None


def _steady_context(name: str, text: Any) -> int:
    """LongRoPE changes its frequencies once a text passes a length, which would outdate every cached key. Dynamic RoPE
    does so only past the stated context."""
    context, rope = stated_context(text), getattr(text, "rope_parameters", None) or {}
    for own in (rope, *(entry for entry in rope.values() if isinstance(entry, dict))):  # some differ by layer type
        if own.get("rope_type") == "longrope" and own["original_max_position_embeddings"] < context:
            context = own["original_max_position_embeddings"]
            message = "the context of %r is %d tokens, as its RoPE changes beyond that"
            logging.getLogger("surefoot").warning(message, name, context)
    return context

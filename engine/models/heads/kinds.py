"""Tells from a config what kind of head it is for."""

from pathlib import Path
from typing import Any, Literal

from surefoot.engine.models.weights.file_store import FileStore
from surefoot.errors import ModelError

HeadKind = Literal["eagle", "eagle3", "dflash", "assistant"]
"""DSpark and DFlash2 count as "dflash". Each kind is named as its method is, but an assistant's method is "mtp"."""

_ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")

_EAGLE3_KEYS = ("draft_vocab_size", "eagle_config", "eagle_aux_hidden_state_layer_ids")
_DFLASH_KEYS = ("dflash_config", "target_layer_ids", "aux_hidden_state_layer_ids")
_DFLASH_LABELS = ("dflash", "dspark", "museglimmerassistant")
_DESCRIPTIONS = {
    "eagle": "an EAGLE-1/2 head",
    "eagle3": "an EAGLE-3 head",
    "dflash": "a DFlash or DSpark head",
    "assistant": "a Gemma 4 assistant",
}


def detect_kind(name: str | Path, revision: str | None) -> HeadKind | None:
    """The kind of head that a drafter is, if it is plainly one. Only config.json is fetched."""
    raw_config = FileStore(name, revision).read_model_config()  # an adapter has none
    return None if raw_config is None else kind_from_config(raw_config)


def kind_from_config(raw_config: dict[str, Any]) -> HeadKind | None:
    """The kind that a config shows. None proves no ordinary model, as EAGLE-1/2 has a one-layer Llama's config."""
    if raw_config.get("model_type") in _ASSISTANT_TYPES:
        return "assistant"
    labels = config_labels(raw_config)
    if any(label in labels for label in _DFLASH_LABELS):
        return "dflash"
    if "eagle" not in labels and any(raw_config.get(key) for key in _DFLASH_KEYS):
        return "dflash"
    if "eagle3" in labels or any(raw_config.get(key) for key in _EAGLE3_KEYS):
        return "eagle3"
    return "eagle" if "eagle" in labels else None


def config_labels(raw_config: dict[str, Any]) -> str:
    """The fields that may name the kind of head, as one string in lower case."""
    return f"{raw_config.get('architectures')} {raw_config.get('speculators_model_type')}".lower()


def wrong_method_error(name: str, found: HeadKind, given: str) -> ModelError:
    method = "mtp" if found == "assistant" else found
    return ModelError(f'{name!r} is {_DESCRIPTIONS[found]}; give the method "{method}", not "{given}"')

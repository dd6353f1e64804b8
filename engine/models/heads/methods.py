"""Tells from a config which `method` of speculative_config a head calls for."""

from pathlib import Path
from typing import Any, Literal

from surefoot.engine.models.weights.file_store import FileStore
from surefoot.errors import ModelError

HeadMethod = Literal["eagle", "eagle3", "dflash", "mtp"]
"""DSpark and DFlash2 count as "dflash", and Gemma 4's assistant as "mtp"."""

ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")

_EAGLE3_KEYS = ("draft_vocab_size", "eagle_config", "eagle_aux_hidden_state_layer_ids")
_DFLASH_KEYS = ("dflash_config", "target_layer_ids", "aux_hidden_state_layer_ids")
_DFLASH_LABELS = ("dflash", "dspark", "museglimmerassistant")
_DESCRIPTIONS = {
    "eagle": "an EAGLE-1/2 head",
    "eagle3": "an EAGLE-3 head",
    "dflash": "a DFlash or DSpark head",
    "mtp": "a Gemma 4 assistant",
}


def detect_method(name: str | Path, revision: str | None) -> HeadMethod | None:
    """The method that a drafter calls for, if it is plainly a head. Only config.json is fetched."""
    raw_config = FileStore(name, revision).read_model_config()  # an adapter has none
    return None if raw_config is None else method_from_config(raw_config)


def method_from_config(raw_config: dict[str, Any]) -> HeadMethod | None:
    """None does not prove an ordinary model: the original EAGLE-1/2 heads have the config of a one-layer Llama."""
    if raw_config.get("model_type") in ASSISTANT_TYPES:
        return "mtp"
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


def wrong_method_error(name: str, found: HeadMethod, given: str) -> ModelError:
    return ModelError(f'{name!r} is {_DESCRIPTIONS[found]}; give the method "{found}", not "{given}"')

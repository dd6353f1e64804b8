"""Checks that an EAGLE head was made for this target, and chooses the target's layers that it reads.

A head for another model would still run, and the mistake would show only as rejected drafts.
"""

import logging
import re
from collections.abc import Sequence

from surefoot.engine.models.eagle.config import AUX_LAYERS_KEY, EagleConfig
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.errors import ModelError

# Words in a hub name that tell how a model is stored, not which model it is.
_PACKAGING_WORD = re.compile(r"hf|meta|safetensors|b?fp?\d+|int\d|w\da\d+|\dbit|awq|gptq|gguf|bnb|dynamic|quantized")


def check_made_for(name: str, config: EagleConfig, target: Checkpoint) -> None:
    if cause := _mismatch(config, target):
        raise ModelError(
            f"the head {name!r} was made for another model than {target.name!r}: {cause}; use that model's own head, "
            "or make one with `surefoot train-head`"
        )


def _mismatch(config: EagleConfig, target: Checkpoint) -> str | None:
    """What shows that the head is not this target's. Sizes come first, as the fingerprint needs the weights."""
    arch = config.architecture
    width = config.target_hidden_size if config.uses_aux_hidden_states else arch.hidden_size
    if width != target.dims.hidden_size:
        return f"it reads states of width {width}, not {target.dims.hidden_size}"
    if not _fits_vocabulary(arch.vocab_size, target):
        return f"its vocabulary has {arch.vocab_size} tokens, not {target.dims.vocab_size}"
    if config.target_fingerprint:
        if target.is_native and _may_be_same_model(config, target):
            return None
        return f"it was trained on other weights, those of {config.target_name or config.target_fingerprint!r}"
    if target.folder is None and _are_different_hub_models(config.target_name, target.name):
        return f"its config names {config.target_name!r}"
    return None


def _may_be_same_model(config: EagleConfig, target: Checkpoint) -> bool:
    """Quantizing changes a model's matrices. So where either side is such a copy, only the final norm is compared."""
    if config.target_fingerprint == target.fingerprint:
        return True
    if config.target_was_original and target.has_original_weights:
        return False
    if not config.target_norm_fingerprint:
        message = "the head was trained for %r, and has no record by which to check that %r is a copy of that"
        logging.getLogger("surefoot").warning(message, config.target_name, target.name)
        return True
    return config.target_norm_fingerprint == target.norm_fingerprint


def choose_aux_layers(
    name: str, config: EagleConfig, target: Checkpoint, override: Sequence[int] | None
) -> tuple[int, ...]:
    """The ids of the hidden states that the head reads: the user's, or else the config's, or else EAGLE-3's default."""
    num_layers = target.dims.num_layers
    if not config.uses_aux_hidden_states:
        if override is not None:
            raise ModelError(f"the head {name!r} reads only the target's final output; remove {AUX_LAYERS_KEY}")
        return (num_layers,)
    if override is None and not config.aux_layers:
        return _default_aux_layers(name, target)
    layers = config.aux_layers if override is None else tuple(override)
    last = num_layers if target.is_native else num_layers - 1  # transformers gives the last state only after its norm
    if not layers or not all(0 <= layer <= last for layer in layers):
        cause = "was made for a model of another depth, with" if override is None else "cannot have"
        raise ModelError(
            f"the head {name!r} {cause} the aux hidden state layers {list(layers)}: {target.name!r} has the ids 0 to "
            f"{last}; use that model's own head, or correct {AUX_LAYERS_KEY}"
        )
    return layers


def _default_aux_layers(name: str, target: Checkpoint) -> tuple[int, int, int]:
    num_layers = target.dims.num_layers
    low = 2
    middle = num_layers // 2
    high = num_layers - 3
    if not low < middle < high:
        raise ModelError(
            f"the head {name!r} names no aux hidden state layers, and the default ones collide in the {num_layers} "
            f"layers of {target.name!r}; give those it was trained with as {AUX_LAYERS_KEY}"
        )
    return low, middle, high


def _fits_vocabulary(size: int, target: Checkpoint) -> bool:
    """A head has the target's vocabulary size, or leaves out some of the padding after the tokenizer's last token."""
    padded_size = target.dims.vocab_size
    return size == padded_size or max(target.tokenizer.get_vocab().values()) < size < padded_size


def _are_different_hub_models(first: str, second: str) -> bool:
    """True only for two names of one owner. Another owner's model may be a mirror, and a path may be any copy."""
    first_owner, _, first_model = first.lower().rpartition("/")
    second_owner, _, second_model = second.lower().partition(":")[0].rpartition("/")  # without a GGUF tag
    if not first_owner or first_owner != second_owner:
        return False
    return _identifying_words(first_model) != _identifying_words(second_model)


def _identifying_words(model: str) -> list[str]:
    return [word for word in re.findall(r"[a-z0-9]+", model) if not _PACKAGING_WORD.fullmatch(word)]

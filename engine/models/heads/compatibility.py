"""Checks that a head was made for this target.

A head for another model would still run, and the mistake would show only as rejected drafts.
"""

import logging
import re
from collections.abc import Sequence

from surefoot.engine.models.heads.config import HeadConfig, StatedTarget
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.errors import ModelError

# Words in a hub name that tell how a model is stored, not which model it is.
_PACKAGING_WORD = re.compile(r"hf|meta|safetensors|b?fp?\d+|int\d|w\da\d+|\dbit|awq|gptq|gguf|bnb|dynamic|quantized")


def check_made_for(name: str, config: HeadConfig, target: Checkpoint) -> None:
    """Refuses a head that is another model's. Sizes come first, as the fingerprint needs the weights."""
    check_sizes(name, config.target_hidden_size, config.architecture.vocab_size, target)
    stated = config.target
    if stated.fingerprint:
        if not (target.is_native and _may_be_same_model(stated, target)):
            cause = f"it was trained on other weights, those of {stated.name or stated.fingerprint!r}"
            raise another_target_error(name, target, cause)
    elif target.folder is None and _are_different_hub_models(stated.name, target.name):
        raise another_target_error(name, target, f"its config names {stated.name!r}")


def check_sizes(name: str, width: int, vocab_size: int, target: Checkpoint) -> None:
    """Refuses a head that reads hidden states of another `width` than the target's, or has another vocabulary."""
    if width != target.dims.hidden_size:
        raise another_target_error(name, target, f"it reads states of width {width}, not {target.dims.hidden_size}")
    if not _fits_vocabulary(vocab_size, target):
        cause = f"its vocabulary has {vocab_size} tokens, not {target.dims.vocab_size}"
        raise another_target_error(name, target, cause)


def another_target_error(name: str, target: Checkpoint, cause: str) -> ModelError:
    return ModelError(
        f"the head {name!r} was made for another model than {target.name!r}: {cause}; use that model's own head, "
        "or make one with `surefoot train-head`"
    )


def _may_be_same_model(stated: StatedTarget, target: Checkpoint) -> bool:
    """Quantizing changes a model's matrices. So where either side is such a copy, only the final norm is compared."""
    if stated.fingerprint == target.fingerprint:
        return True
    if stated.was_original and target.has_original_weights:
        return False
    if not stated.norm_fingerprint:
        message = "the head was trained for %r, and has no record by which to check that %r is a copy of that"
        logging.getLogger("surefoot").warning(message, stated.name, target.name)
        return True
    return stated.norm_fingerprint == target.norm_fingerprint


def last_aux_layer(target: Checkpoint) -> int:
    """The highest id of an aux hidden state. transformers gives the last layer's output only after its norm."""
    return target.dims.num_layers if target.is_native else target.dims.num_layers - 1


def check_aux_layers(name: str, layers: Sequence[int], target: Checkpoint) -> None:
    """Refuses a head whose config names aux hidden states that the target does not have."""
    last = last_aux_layer(target)
    if not all(0 <= layer <= last for layer in layers):
        cause = f"it reads the layers {list(layers)} of a model of another depth, and this has the ids 0 to {last}"
        raise another_target_error(name, target, cause)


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

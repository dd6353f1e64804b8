"""Whether an EAGLE head was made for this target, and where it taps it. A misfit shows only as rejected drafts."""

import re
from collections.abc import Sequence

from surefoot.engine.models.eagle.config import TAPS_OPTION, HeadConfig
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.errors import ModelError

# Words in a hub name that tell how a model is stored, not which one it is.
_PACKAGING = re.compile(r"hf|meta|safetensors|b?fp?\d+|int\d|w\da\d+|\dbit|awq|gptq|bnb|dynamic|quantized")


def check_made_for(name: str, config: HeadConfig, target: Checkpoint) -> None:
    """The fingerprint comes last, since it alone needs the target's weights."""
    ours, theirs = config.layers, target.dims
    width = config.target_hidden_size if config.fuses_taps else ours.hidden_size
    if width != theirs.hidden_size:
        cause = f"it reads states of width {width}, not {theirs.hidden_size}"
    elif not _has_vocabulary_of(target, ours.vocab_size):
        cause = f"its vocabulary has {ours.vocab_size} tokens, not {theirs.vocab_size}"
    elif config.target_fingerprint:
        if target.is_native and config.target_fingerprint == target.fingerprint:
            return
        cause = f"it was trained on other weights, those of {config.target_name or config.target_fingerprint!r}"
    elif target.folder is None and _are_different_hub_models(config.target_name, target.name):
        cause = f"its config names {config.target_name!r}"
    else:
        return
    raise ModelError(
        f"the head {name!r} was made for another model than {target.name!r}: {cause}; use that model's own head, or "
        "make one with `surefoot train-head`"
    )


def choose_taps(name: str, config: HeadConfig, target: Checkpoint, given: Sequence[int] | None) -> tuple[int, ...]:
    depth = target.dims.depth
    if not config.fuses_taps:
        if given is not None:
            raise ModelError(f"the head {name!r} reads only the target's final output; remove {TAPS_OPTION}")
        return (depth,)
    if given is None and not config.taps:
        low, middle, high = 2, depth // 2, depth - 3
        if not low < middle < high:
            raise ModelError(
                f"the head {name!r} names no taps, and the default ones collide in the {depth} layers of "
                f"{target.name!r}; give those it was trained with as {TAPS_OPTION}"
            )
        return low, middle, high
    taps = config.taps if given is None else tuple(given)
    last = depth if target.is_native else depth - 1  # transformers gives the last state only after its norm
    if not taps or not all(0 <= tap <= last for tap in taps):
        cause = "was made for a model of another depth, with" if given is None else "cannot have"
        raise ModelError(
            f"the head {name!r} {cause} the taps {list(taps)}: {target.name!r} has the boundaries 0 to {last}; use "
            f"that model's own head, or correct {TAPS_OPTION}"
        )
    return taps


def _has_vocabulary_of(target: Checkpoint, size: int) -> bool:
    """A trainer may leave out the padding that follows the tokenizer's last token."""
    padded = target.dims.vocab_size
    return size == padded or max(target.tokenizer.get_vocab().values()) < size < padded


def _are_different_hub_models(first: str, second: str) -> bool:
    """Only two names of one owner settle it. Another owner's may be a mirror, and a path may be any copy."""
    (first_owner, _, first_model), (second_owner, _, second_model) = (
        name.lower().rpartition("/") for name in (first, second)
    )
    return first_owner == second_owner != "" and _telling_words(first_model) != _telling_words(second_model)


def _telling_words(model: str) -> list[str]:
    return [word for word in re.findall(r"[a-z0-9]+", model) if not _PACKAGING.fullmatch(word)]

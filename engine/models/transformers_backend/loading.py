"""Loads a checkpoint with transformers, and turns what transformers would only log into errors."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from surefoot.engine.models.support import check_names_no_weights_file
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.source import WRONG_CONFIG_ADVICE
from surefoot.errors import ModelError, one_line


def load_pretrained(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """The model as transformers builds it, on the CPU and with transformers' own attention."""
    check_names_no_weights_file(checkpoint.name, checkpoint.raw_config)
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.pretrained_name,
            **checkpoint.pretrained_options,
            dtype=dtype,
            use_safetensors=True,
            attn_implementation="eager",
            experts_implementation="eager",
            ignore_mismatched_sizes=True,  # so that they reach the report
            output_loading_info=True,
        )
    except Exception as error:  # transformers raises many kinds
        raise ModelError(
            f"transformers cannot load {checkpoint.name!r} ({one_line(error)}); restore its files"
        ) from error
    model, report = loaded
    _check_loading_report(checkpoint.name, report)
    return model.eval()


def _check_loading_report(name: str, report: dict[str, Any]) -> None:
    """Refuses missing and misshapen tensors, which transformers would fill with random values."""
    faults = {"missing_keys": "lacks", "mismatched_keys": "has another shape than its config gives for"}
    for key, fault in faults.items():
        if report[key]:
            entry = min(report[key])
            tensor = entry if isinstance(entry, str) else entry[0]
            raise ModelError(f"{name!r} {fault} the tensor {tensor!r}; {WRONG_CONFIG_ADVICE}")
    if unused := report["unexpected_keys"]:  # only a warning, as many models ship extra layers for drafting
        message = "%r has %d tensors that its config has no place for, such as %r; they are left out"
        logging.getLogger("surefoot").warning(message, name, len(unused), min(unused))


@contextlib.contextmanager
def transformers_silenced() -> Iterator[None]:
    """Turns off transformers' warnings and progress bars. What matters in them is reported by our own checks."""
    verbosity = transformers.logging.get_verbosity()
    had_progress_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_progress_bars:
            transformers.logging.enable_progress_bar()

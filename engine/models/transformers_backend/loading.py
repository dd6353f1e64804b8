"""Loads a checkpoint with transformers, and turns what transformers would only log into errors."""

import contextlib
import copy
import logging
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from surefoot.engine.models.support import check_names_no_weights_file
from surefoot.engine.models.transformers_backend.placeholders import Placeholders
from surefoot.engine.models.weights.adapter.checkpoint import AdapterCheckpoint
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.safetensors_source import SafetensorsSource
from surefoot.engine.models.weights.source import WRONG_CONFIG_ADVICE
from surefoot.errors import ModelError, one_line


def load_pretrained(checkpoint: Checkpoint, dtype: torch.dtype) -> tuple[Any, Placeholders | None]:
    """The model as transformers builds it, on the CPU and with transformers' own attention.

    It has placeholders for any quantized matrices. An adapter is not merged yet.
    """
    check_names_no_weights_file(checkpoint.name, checkpoint.raw_config)
    base = checkpoint.base if isinstance(checkpoint, AdapterCheckpoint) else checkpoint
    options = {
        "dtype": dtype,
        "attn_implementation": "eager",
        "experts_implementation": "eager",
        "ignore_mismatched_sizes": True,  # so that they reach the report
        "output_loading_info": True,
    }
    placeholders = None
    try:
        if base is checkpoint and isinstance(base.weights, SafetensorsSource):
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                base.pretrained_name, **base.pretrained_options, use_safetensors=True, **options
            )
        else:  # given the folder, transformers would hand the quantization or the adapter to other packages
            empty = build_empty(base)
            stacks_experts = any(name.endswith("experts.gate_up_proj") for name, _ in empty.named_parameters())
            placeholders = Placeholders(base.weights, dtype, stacks_experts)
            state_dict = placeholders.state_dict
            loaded = type(empty).from_pretrained(None, config=empty.config, state_dict=state_dict, **options)
            state_dict.clear()
    except ModelError:
        raise
    except Exception as error:  # transformers raises many kinds
        raise ModelError(f"transformers cannot load {base.name!r} ({one_line(error)}); restore its files") from error
    model, report = loaded
    _check_loading_report(base.name, report)
    if placeholders is not None:
        placeholders.check_kept(model)
    return model.eval(), placeholders


def build_empty(checkpoint: Checkpoint) -> Any:
    """The unquantized model on the meta device, which holds no values."""
    config = copy.deepcopy(checkpoint.config)  # transformers notes the attention implementation in it
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            config,
            trust_remote_code=checkpoint.pretrained_options["trust_remote_code"],
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
        ).eval()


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

"""Runs a model's code without its weights, so that one that cannot run is refused before they are fetched."""

import itertools
import logging
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

from surefoot.engine.models.support import cannot_run_error, check_names_no_weights_file
from surefoot.engine.models.transformers_backend.attention import (
    ATTN_IMPLEMENTATION,
    NO_ATTENTION_INTERFACE,
    ForwardContext,
    UnsupportedModelError,
)
from surefoot.engine.models.transformers_backend.loading import build_empty, transformers_silenced
from surefoot.engine.models.weights.checkpoint import Checkpoint


class _ConditionsHold(TorchFunctionMode):
    """Takes a tensor with no value as true. transformers asks whether the tokens are one sequence, which they are."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__bool__ and args[0].is_meta:
            return True
        return function(*args, **(kwargs or {}))


def dry_run(checkpoint: Checkpoint) -> None:
    """Refuses a model whose attention the paged kernels lack. It is built on the meta device, which holds no values.

    Passing proves nothing: `TransformersDecoder` probes the model again with its weights.
    """
    check_names_no_weights_file(checkpoint.name, checkpoint.raw_config)
    try:
        with transformers_silenced(), torch.device("meta"), torch.no_grad():
            model = build_empty(checkpoint)
            with _ConditionsHold():
                _call_attention(model)
    except UnsupportedModelError as error:
        raise cannot_run_error(checkpoint.name, checkpoint.raw_config, str(error)) from error
    except Exception:  # code that reads values, as a router of experts does, cannot go on without them
        logging.getLogger("surefoot").debug("the dry run of %r ended early", checkpoint.name, exc_info=True)


def _call_attention(model: Any) -> None:
    model.set_attn_implementation(ATTN_IMPLEMENTATION)
    if model.config.get_text_config(decoder=True)._attn_implementation != ATTN_IMPLEMENTATION:
        raise UnsupportedModelError(NO_ATTENTION_INTERFACE)
    tokens = torch.zeros((1, 1), dtype=torch.long)
    call_numbers = itertools.count()
    body = next(child for child in model.children() if isinstance(child, transformers.PreTrainedModel))
    getattr(body, "decoder", body)(
        input_ids=tokens,
        position_ids=tokens,
        use_cache=False,
        surefoot_context=ForwardContext(None, None, call_numbers),
    )
    if next(call_numbers) == 0:
        raise UnsupportedModelError(NO_ATTENTION_INTERFACE)

"""Keeps the activation functions in a model's own code from making a row's bits depend on its batch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_ACTIVATIONS = {torch.sigmoid, Tensor.sigmoid, functional.silu, functional.gelu, functional.softplus, functional.mish}


class BatchInvariantActivations(TorchFunctionMode):
    """Computes activation functions in float64 on a CPU.

    torch takes a tensor's last few numbers through scalar code, whose last bit may differ from the vector code's, and
    the batch decides which numbers those are. Rounding back from float64 removes the difference.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _ACTIVATIONS and args and args[0].is_cpu and not kwargs.get("inplace"):
            return function(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
        return function(*args, **kwargs)

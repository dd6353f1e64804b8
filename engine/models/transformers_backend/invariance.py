"""Keeps the torch ops in a model's own code from making a row depend on its batch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_UNEVEN = {torch.sigmoid, Tensor.sigmoid, functional.silu, functional.gelu, functional.softplus, functional.mish}


class RowInvariance(TorchFunctionMode):
    """On a CPU these take a tensor's last few numbers through scalar code, whose last bit may differ from the vector
    code's. Which numbers those are depends on the batch. In float64 the difference is rounded away."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _UNEVEN and args and args[0].is_cpu and not (kwargs and kwargs.get("inplace")):
            return function(args[0].double(), *args[1:], **kwargs or {}).to(args[0].dtype)
        return function(*args, **kwargs or {})

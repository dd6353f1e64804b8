"""Lets a transformers model's code use weights that lie in the kernels' layout."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from surefoot.kernels.types import Linear


class PackedWeight(Tensor):
    """A tensor subclass that looks like a float32 matrix, or a stack of experts' matrices, but is held by the kernels.

    Linear layers, embeddings and routers all come down to `linear`, `addmm` or `embedding`, which run on the kernels.
    Any other use gets a dense copy, so it is slower, and its last bits may depend on the batch.
    """

    @staticmethod
    def __new__(cls: type[Self], shape: Sequence[int], device: torch.device, *_: object) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=device)

    def __init__(
        self, shape: Sequence[int], device: torch.device, linears: Sequence[Linear], is_transposed: bool = False
    ) -> None:
        """`linears` has one layer, or one for each expert. `is_transposed` is for an [inputs, outputs] matrix, as
        GPT-2's Conv1D has."""
        self._is_transposed = is_transposed
        self._is_experts = len(shape) == 3
        if self._is_experts:
            self._experts = [PackedWeight(shape[1:], device, [linear]) for linear in linears]
        else:
            [self.linear] = linears

    @cached_property
    def _dense(self) -> Tensor:
        if self._is_experts:
            return torch.stack([expert._unpack() for expert in self._experts])
        return self._unpack()

    def _unpack(self) -> Tensor:
        outputs = self.shape[1] if self._is_transposed else self.shape[0]
        matrix = self.linear.embed(torch.arange(outputs, device=self.device))
        return matrix.T if self._is_transposed else matrix

    def _project(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = self.linear(x.reshape(-1, x.shape[-1]).float().contiguous()).unflatten(0, x.shape[:-1])
        return y if bias is None else y + bias

    def _run_on_kernels(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Computes a torch function of this weight without a dense copy. Returns None if that cannot be done."""
        if args[0] is self and _is_cast_to_float32(function, (*args[1:], *kwargs.values())):
            return self
        if self._is_experts:
            if function is Tensor.__getitem__ and _is_scalar_index(args[1]):
                return self._experts[int(args[1])]
        elif self._is_transposed:
            if function is torch.addmm and args[2] is self and not kwargs:
                return self._project(args[1], bias=args[0])
        elif function is functional.linear and args[1] is self and args[0].ndim > 1:
            return self._project(args[0], bias=args[2] if len(args) > 2 else kwargs.get("bias"))
        elif function is functional.embedding:
            ids = args[0]
            return self.linear.embed(ids.flatten().long().contiguous()).view(*ids.shape, -1)
        return None

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        weight = next((arg for arg in args if isinstance(arg, PackedWeight)), None)
        result = None if weight is None else weight._run_on_kernels(function, args, kwargs)
        if result is not None:
            return result
        # A question about the shape or dtype is answered here. Any real op goes on to __torch_dispatch__.
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(PackedWeight, lambda weight: weight._dense, (args, kwargs or {}))
        return op(*args, **kwargs)


def _is_cast_to_float32(function: Any, arguments: tuple[Any, ...]) -> bool:
    """Routers cast their weights to float32, which a packed weight already looks like."""
    if function in (Tensor.to, Tensor.type):
        return len(arguments) == 1 and arguments[0] is torch.float32
    return function is Tensor.float


def _is_scalar_index(index: object) -> bool:
    return isinstance(index, int) or getattr(index, "ndim", None) == 0

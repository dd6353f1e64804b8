"""Moves the weights of a transformers model into the kernels' layout, without touching the code that uses them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from surefoot.kernels.base import Kernels
from surefoot.kernels.types import Projection


class PackedWeight(Tensor):
    """Looks like a float32 matrix, or a stack of experts' matrices, and has no storage of its own.

    Linear layers, embeddings and routers all come down to three functions, which go to the kernels. Any other use gets
    a plain copy, so it is slower, and its last bits may depend on the batch.
    """

    @staticmethod
    def __new__(cls: type[Self], weight: Tensor, kernels: Kernels, *_: bool) -> Self:
        return Tensor._make_wrapper_subclass(cls, weight.shape, dtype=torch.float32, device=kernels.device)

    def __init__(self, weight: Tensor, kernels: Kernels, as_int8: bool, is_transposed: bool = False) -> None:
        self._is_transposed, self._is_stack = is_transposed, weight.ndim == 3
        if self._is_stack:
            self._experts = [PackedWeight(expert, kernels, as_int8) for expert in weight]
        else:
            self.linear = kernels.linear(Projection(weight.T if is_transposed else weight, None, as_int8))

    @cached_property
    def _plain(self) -> Tensor:
        if self._is_stack:
            return torch.stack([expert._unpacked() for expert in self._experts])
        return self._unpacked()

    def _unpacked(self) -> Tensor:
        rows = self.linear.embed(torch.arange(self.shape[self._is_transposed], device=self.device))
        return rows.T if self._is_transposed else rows

    def _project(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = self.linear(x.reshape(-1, x.shape[-1]).float().contiguous()).unflatten(0, x.shape[:-1])
        return y if bias is None else y + bias

    def _on_kernels(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None if they have no such op."""
        if args[0] is self and _is_idle_cast(function, (*args[1:], *kwargs.values())):
            return self
        if self._is_stack:
            is_one = function is Tensor.__getitem__ and (isinstance(args[1], int) or getattr(args[1], "ndim", 1) == 0)
            return self._experts[int(args[1])] if is_one else None
        if self._is_transposed:
            is_product = function is torch.addmm and args[2] is self and not kwargs
            return self._project(args[1], args[0]) if is_product else None
        if function is functional.linear and args[1] is self and args[0].ndim > 1:
            return self._project(args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
        if function is functional.embedding:
            return self.linear.embed(args[0].flatten().long().contiguous()).view(*args[0].shape, -1)
        return None

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        weight = next((arg for arg in args if isinstance(arg, PackedWeight)), None)
        if weight is not None and (result := weight._on_kernels(function, args, kwargs or {})) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():  # questions about its shape end here; ops go on to the next
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(PackedWeight, lambda weight: weight._plain, (args, kwargs or {}))
        return op(*args, **kwargs)


def _is_idle_cast(function: Any, wishes: tuple[Any, ...]) -> bool:
    """Routers ask for their weights in float32."""
    if function in (Tensor.to, Tensor.type):
        return len(wishes) == 1 and wishes[0] is torch.float32
    return function is Tensor.float


@torch.inference_mode()
def pack(model: nn.Module, kernels: Kernels, as_int8: bool) -> None:
    """One weight at a time, so that the model is never held twice. Whatever is not a matrix becomes float32."""
    owners: dict[int, list[tuple[nn.Module, str]]] = {}  # a tied weight has several
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            owners.setdefault(id(weight), []).append((module, name))
    for places in owners.values():
        stored = getattr(*places[0]).detach()
        if stored.ndim in (2, 3) and stored.is_floating_point() and min(stored.shape[1:]) > 1:
            moved = PackedWeight(stored, kernels, as_int8, isinstance(places[0][0], Conv1D))
        else:
            moved = _widened(stored, kernels.device)
        for module, name in places:
            module._parameters[name] = moved  # type: ignore[assignment]
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = _widened(buffer, kernels.device)


def _widened(tensor: Tensor, device: torch.device) -> Any:
    return tensor.to(device, torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)

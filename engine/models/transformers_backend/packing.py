"""Moves the weights of a transformers model into the kernels' layout, without changing the code that uses them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from surefoot.engine.models.transformers_backend.placeholders import Experts, Placeholders
from surefoot.engine.models.transformers_backend.weights import PackedWeight
from surefoot.engine.models.weights.adapter.lora import LoraAdapter
from surefoot.kernels.base import Kernels
from surefoot.kernels.quantization import QuantSpec
from surefoot.kernels.weights import LinearWeight, Matrix, to_dense


class _Use(NamedTuple):
    """A place where a model holds a parameter."""

    module: nn.Module
    name: str  # in the module
    full_name: str


@dataclass(frozen=True)
class WeightPacker:
    """Replaces each matrix with a `PackedWeight`, and moves every other tensor to the device, floats as float32."""

    kernels: Kernels
    dtype: torch.dtype
    quant: QuantSpec | None
    placeholders: Placeholders | None
    adapter: LoraAdapter | None

    @torch.inference_mode()
    def pack(self, model: nn.Module) -> None:
        """Goes one weight at a time, so that the model is never in memory twice."""
        all_uses = _parameter_uses(model)
        if self.adapter is not None:
            self.adapter.check_fits({use.full_name for uses in all_uses for use in uses})
        for uses in all_uses:
            self._pack_parameter(uses)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = _copy_to(self.kernels.device, buffer)

    def _pack_parameter(self, uses: list[_Use]) -> None:
        parameter = getattr(uses[0].module, uses[0].name).detach()
        value = parameter if self.placeholders is None else self.placeholders.resolve(parameter)
        is_transposed = isinstance(uses[0].module, Conv1D)
        if is_transposed and not isinstance(value, Tensor):
            raise ValueError(f"its {uses[0].full_name!r} is a quantized Conv1D")
        names = [use.full_name for use in uses]
        if self.adapter is not None and any(name in self.adapter.names for name in names):
            assert not isinstance(value, list)
            merged = [self.adapter.merge(name, value, names, is_transposed) for name in names]
            moved = [self._move(weight, is_transposed, self.dtype) for weight in merged]
        elif isinstance(value, list):
            moved = [self._pack_experts(parameter.shape, value)] * len(uses)
        else:
            moved = [self._move(value, is_transposed, parameter.dtype)] * len(uses)
        for use, weight in zip(uses, moved, strict=True):
            use.module._parameters[use.name] = weight  # type: ignore[assignment]

    def _move(self, weight: Matrix, is_transposed: bool, dtype: torch.dtype) -> Tensor:
        shape = weight.shape
        if not (len(shape) in (2, 3) and weight.dtype.is_floating_point and min(shape[1:]) > 1):
            return _copy_to(self.kernels.device, to_dense(weight))
        matrices: list[Matrix] = [weight]
        if isinstance(weight, Tensor):
            matrices = list(weight) if len(shape) == 3 else [weight.T if is_transposed else weight]
        linears = [self.kernels.single_linear(self._convert(matrix, dtype)) for matrix in matrices]
        return PackedWeight(shape, self.kernels.device, linears, is_transposed)

    def _pack_experts(self, shape: torch.Size, experts: Experts) -> PackedWeight:
        weights = ([self._convert(matrix, self.dtype) for matrix in of_expert] for of_expert in experts)
        return PackedWeight(shape, self.kernels.device, [self.kernels.stacked_linear(parts) for parts in weights])

    def _convert(self, matrix: Matrix, dtype: torch.dtype) -> LinearWeight:
        return LinearWeight(matrix).cast(dtype).quantized(self.quant, self.kernels.device)


def _parameter_uses(model: nn.Module) -> list[list[_Use]]:
    """The uses of each parameter. A tied weight has several."""
    uses: dict[int, list[_Use]] = {}
    for prefix, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            uses.setdefault(id(weight), []).append(_Use(module, name, f"{prefix}.{name}".removeprefix(".")))
    return list(uses.values())


def _copy_to(device: torch.device, tensor: Tensor) -> Tensor:
    return tensor.to(device, torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)

"""Fused layers whose matrices differ in format, and so take a GEMM each. A Q4_K_M file has such Q, K and V."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.kernels.types import Activation, Linear, Masks, Norm


@dataclass(frozen=True)
class StackedLinear:
    """A `Linear` whose outputs are those of its parts, end to end."""

    parts: Sequence[Linear]

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, wanted: Masks | None = None
    ) -> Tensor:
        y = torch.cat([part(x, norm) for part in self.parts], dim=1)
        return y if residual is None else y + residual

    def embed(self, ids: Tensor) -> Tensor:
        raise TypeError("a fused layer is not an embedding")


@dataclass(frozen=True)
class GatedLinear:
    """A `Linear` that applies gate(x) to up(x)."""

    up: Linear
    gate: Linear
    activation: Activation
    apply_gate: Callable[[Tensor, Tensor, Activation], Tensor]  # `Kernels.gate`

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, wanted: Masks | None = None
    ) -> Tensor:
        y = self.apply_gate(self.gate(x, norm), self.up(x, norm), self.activation)
        return y if residual is None else y + residual

    def embed(self, ids: Tensor) -> Tensor:
        raise TypeError("a fused layer is not an embedding")

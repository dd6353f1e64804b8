"""Fused layers whose matrices differ in format, and so take a GEMM each. A Q4_K_M file has such Q, K and V."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu

from surefoot.kernels.types import Linear, Masks, Norm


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
    """A `Linear` that computes silu(gate(x)) * up(x)."""

    up: Linear
    gate: Linear

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, wanted: Masks | None = None
    ) -> Tensor:
        # Row by row on a CPU, where torch's silu rounds the tail of a tensor differently from the rest.
        gates = self.gate(x, norm).float()
        gates = torch.stack([silu(row) for row in gates]) if gates.is_cpu and len(gates) else silu(gates)
        y = gates * self.up(x, norm)
        return y if residual is None else y + residual

    def embed(self, ids: Tensor) -> Tensor:
        raise TypeError("a fused layer is not an embedding")

"""Quantized matrices whose groups are not runs of consecutive inputs, as GPTQ's `desc_act` makes them.

The columns are stored sorted by group, which any backend can multiply, and the activations are gathered to match.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from surefoot.kernels.quantization import GROUP_SIZES, QuantizedMatrix
from surefoot.kernels.types import Linear, Masks, Norm
from surefoot.kernels.weights import LinearWeight


@dataclass(frozen=True, kw_only=True)
class ReorderedMatrix(QuantizedMatrix):
    """A matrix of plain integers, perhaps with zero points. `Kernels.single_linear` takes it, and `linear` does not."""

    order: Tensor  # [columns] the input that each stored column multiplies

    def as_stored(self) -> QuantizedMatrix:
        """[outputs, columns]"""
        return QuantizedMatrix(self.spec, self.integers, self.scales, len(self.order), self.dtype, self.offsets)

    def dequantize(self) -> Tensor:
        return _scatter_columns(self.as_stored().dequantize(), self.order, self.inputs)

    def slice_inputs(self, start: int, end: int) -> Self:
        """A range of inputs takes an uneven share of each group, so each share is filled up to whole small groups with
        weights of zero. A norm would count those columns, but a row-parallel layer has none."""
        size = min(GROUP_SIZES)
        columns = ((self.order >= start) & (self.order < end)).nonzero().flatten()
        old_groups, counts = (columns // self.spec.group_size).unique_consecutive(return_counts=True)
        new_counts = -(-counts // size)  # of small groups, for each old group
        shifts = (new_counts.cumsum(0) - new_counts) * size - (counts.cumsum(0) - counts)
        places = torch.arange(len(columns)) + shifts.repeat_interleave(counts)  # of each column, once it is moved
        groups = old_groups.repeat_interleave(new_counts)

        offsets = None if self.offsets is None else self.offsets[:, groups]
        integers = self.integers.new_zeros((len(self.scales), len(groups), size))
        if offsets is not None:
            integers += offsets[..., None]
        integers.flatten(1)[:, places] = self.integers.flatten(1)[:, columns]
        order = self.order.new_zeros(len(groups) * size)
        order[places] = self.order[columns] - start
        spec = replace(self.spec, group_size=size)
        scales = self.scales[:, groups]
        return replace(
            self, spec=spec, integers=integers, scales=scales, offsets=offsets, inputs=end - start, order=order
        )

    def _tensors(self) -> dict[str, Tensor]:
        """Those that have a row for each output."""
        return {name: tensor for name, tensor in super()._tensors().items() if name != "order"}


def _scatter_columns(stored: Tensor, order: Tensor, inputs: int) -> Tensor:
    return stored.new_zeros((len(stored), inputs)).index_add_(1, order.to(stored.device), stored)


def is_reordered(weight: LinearWeight) -> bool:
    return isinstance(weight.matrix, ReorderedMatrix)


def shared_order(weights: Sequence[LinearWeight]) -> Tensor | None:
    """The order of the columns, if all of these are reordered alike. Layers that read the same inputs usually are."""
    orders = [weight.matrix.order for weight in weights if isinstance(weight.matrix, ReorderedMatrix)]
    is_shared = len(orders) == len(weights) and all(order.equal(orders[0]) for order in orders)
    return orders[0] if is_shared else None


def as_stored(weight: LinearWeight) -> LinearWeight:
    assert isinstance(weight.matrix, ReorderedMatrix)
    return replace(weight, matrix=weight.matrix.as_stored())


@dataclass(frozen=True)
class GatheredLinear:
    """A `Linear` that puts its inputs in the order of a matrix's stored columns."""

    stored: Linear
    order: Tensor  # [columns], on the kernels' device
    inputs: int

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, wanted: Masks | None = None
    ) -> Tensor:
        if norm is not None:
            norm = Norm(norm.weight.index_select(0, self.order), norm.eps)
        return self.stored(x.gather(1, self.order.expand(len(x), -1)), norm, residual, wanted)

    def embed(self, ids: Tensor) -> Tensor:
        return _scatter_columns(self.stored.embed(ids), self.order, self.inputs)

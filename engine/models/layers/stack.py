"""Runs a model's layers as one list of ops."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from surefoot.engine.models.layers.base import DecoderLayer
from surefoot.kernels.base import Kernels
from surefoot.kernels.types import Op, PagedBatch


class LayerStack(Protocol):
    """A model's layers with their caches, on one device or over several ranks."""

    block_bytes: int

    def allocate_cache(self, num_blocks: int) -> None: ...

    def __call__(self, x: Tensor, batch: PagedBatch, start: int, end: int) -> Tensor:
        """Takes [tokens, hidden] through the layers from `start` up to `end`."""


class LocalLayerStack:
    """The layers that this process runs. `allocate_cache` must come before the first pass."""

    def __init__(self, kernels: Kernels, layers: Sequence[DecoderLayer]) -> None:
        self.layers = layers
        self.block_bytes = sum(layer.mixer.cache_spec.block_bytes(kernels) for layer in layers)
        self._kernels = kernels

    def allocate_cache(self, num_blocks: int) -> None:
        ops: list[Op] = []
        self._first_op = [0]  # of each layer, and then the number of ops
        for layer in self.layers:
            cache = layer.mixer.cache_spec.allocate(self._kernels, num_blocks)
            ops += layer.mixer.ops(cache)
            ops += layer.feed_forward.ops()
            self._first_op.append(len(ops))
        self._op_list = self._kernels.op_list(ops)

    def __call__(self, x: Tensor, batch: PagedBatch, start: int, end: int, residual: Tensor | None = None) -> Tensor:
        """The first layer's mixer reads `x` and adds to `residual`, which is `x` too except in an EAGLE-3 head."""
        if residual is None:
            residual = x
        return self._op_list(x, residual, batch, self._first_op[start], self._first_op[end])

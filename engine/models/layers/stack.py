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
            self._last_feed_forward = len(ops)  # the first op of the last layer's
            ops += layer.feed_forward.ops()
            self._first_op.append(len(ops))
        self._op_list = self._kernels.op_list(ops)

    def __call__(self, x: Tensor, batch: PagedBatch, start: int, end: int, residual: Tensor | None = None) -> Tensor:
        """The first layer's mixer reads `x` and adds to `residual`, which is `x` too except in an EAGLE-3 head."""
        if residual is None:
            residual = x
        first_op = self._first_op[start]
        end_op = self._first_op[end]
        if batch.wanted_rows is None or end < len(self.layers):
            return self._op_list(x, residual, batch, first_op, end_op)
        # No cache reads the last feed-forward part, so most rows of a prefill can skip it.
        residual = self._op_list(x, residual, batch, first_op, self._last_feed_forward)
        wanted = residual.index_select(0, batch.wanted_rows)
        wanted = self._op_list(wanted, wanted, batch, self._last_feed_forward, end_op)
        return residual.index_copy_(0, batch.wanted_rows, wanted)

"""Runs a model's layers as one list of ops."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, Self

from torch import Tensor

from surefoot.engine.models.layers.base import DecoderLayer
from surefoot.engine.models.layers.cache import SharedKVCacheSpec
from surefoot.kernels.base import Kernels
from surefoot.kernels.op_types import Op
from surefoot.kernels.paging import CacheCost, CacheSize, Restore
from surefoot.kernels.recurrent import DeltaRule
from surefoot.kernels.runtime.transfer import upload
from surefoot.kernels.types import PagedBatch


class LayerStack(Protocol):
    """A model's layers with their caches, on one device or over several ranks."""

    cache_cost: CacheCost

    def allocate_cache(self, size: CacheSize) -> None: ...

    def restore_states(self, restores: Sequence[Restore]) -> None:
        """Copies snapshots to slots' recurrent states."""

    def __call__(self, x: Tensor, batch: PagedBatch, start: int, end: int) -> Tensor:
        """Takes [tokens, hidden] through the layers from `start` up to `end`."""


class LocalLayerStack:
    """The layers that this process runs. `allocate_cache` must come before the first pass."""

    def __init__(self, kernels: Kernels, layers: Sequence[DecoderLayer], kv_owner: Self | None = None) -> None:
        """With `kv_owner`, layers that share a KV cache read one of that stack's, which must be allocated first."""
        self.layers = layers
        self._kv_owner = kv_owner
        self.cache_cost = sum((layer.mixer.cache_spec.cost(kernels) for layer in layers), CacheCost())
        self._kernels = kernels

    def allocate_cache(self, size: CacheSize) -> None:
        ops: list[Op] = []
        self.caches: list[Any] = []  # of each layer
        self._first_op = [0]  # of each layer, and then the number of ops
        for layer in self.layers:
            spec = layer.mixer.cache_spec
            if isinstance(spec, SharedKVCacheSpec):
                source = (self._kv_owner or self).caches[spec.source_layer]
                self.caches.append(source.sharing_cache(spec.attention))
            else:
                self.caches.append(spec.allocate(self._kernels, size))
            ops += layer.mixer.ops(self.caches[-1])
            self._last_feed_forward = len(ops)  # the first op of the last layer's
            ops += layer.feed_forward
            self._first_op.append(len(ops))
        self._op_list = self._kernels.op_list(ops)

    def restore_states(self, restores: Sequence[Restore]) -> None:
        columns = upload([number for restore in restores for number in restore], self._kernels.device).view(-1, 3)
        for cache in self.caches:
            if isinstance(cache, DeltaRule):
                cache.restore(*columns.unbind(1))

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
        rows = batch.wanted_rows
        if batch.layer_inputs is not None:
            batch = replace(batch, layer_inputs=batch.layer_inputs.index_select(1, rows))
        wanted = residual.index_select(0, rows)
        wanted = self._op_list(wanted, wanted, batch, self._last_feed_forward, end_op)
        return residual.index_copy_(0, rows, wanted)

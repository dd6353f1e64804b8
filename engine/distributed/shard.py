"""One rank's shard of the layers, cut as in Megatron-LM: some heads, some units of each MLP, some experts.

Each half of a layer then ends in an all-reduce. The layers say which weights are cut along which dimension.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from surefoot.engine.distributed.group import Group
from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.layers.cache import CacheUse
from surefoot.engine.models.layers.reader import LayerReader, Partition
from surefoot.engine.models.layers.stack import LocalLayerStack
from surefoot.engine.models.weights.source import WeightSource
from surefoot.errors import OptionError
from surefoot.kernels.base import Kernels
from surefoot.kernels.experts import Experts, ExpertsSpec
from surefoot.kernels.quantization import GROUP_SIZES, QuantSpec
from surefoot.kernels.types import Linear, Masks, Norm
from surefoot.kernels.weights import LinearWeight

_BLOCK_SIZES = (*GROUP_SIZES, 256)  # how many inputs may share a scale in a stored matrix
_MAX_IMBALANCE = 1.125  # the largest share of an MLP over an even share, that is worth keeping blocks whole for


@dataclass(frozen=True)
class ShardConfig:
    """All that a rank needs to load its shard. Every rank gets the same one."""

    world_size: int
    weights_path: Path  # a folder or a GGUF file
    architecture: Architecture
    kernels: str
    batch_invariant: bool
    dtype: torch.dtype
    quant: QuantSpec | None
    context_length: int
    weights: WeightSource | None = None  # given where `weights_path` does not tell them all, as with an adapter
    cache_use: CacheUse = field(default_factory=CacheUse)


def load_shard(config: ShardConfig, weights: WeightSource, kernels: Kernels, group: Group) -> LocalLayerStack:
    reader = ShardReader(config, weights, kernels, group)
    return LocalLayerStack(kernels, config.architecture.read_layers(reader))


class ShardReader(LayerReader):
    """Keeps one rank's share of each divided weight. A weight is cut first, and quantized after, if it is dense."""

    def __init__(self, config: ShardConfig, weights: WeightSource, kernels: Kernels, group: Group) -> None:
        super().__init__(
            weights, config.architecture, kernels, config.dtype, config.quant, config.context_length, config.cache_use
        )
        self._group = group

    def partition_heads(self, heads: int, kv_heads: int, head_dim: int) -> tuple[Partition, Partition]:
        """A rank takes a KV head for each equal run of its query heads, so several ranks may hold the same one."""
        own_heads = torch.arange(heads).chunk(self._group.world_size)[self._group.rank]
        heads_per_kv_head = heads // kv_heads
        run_length = math.gcd(len(own_heads), heads_per_kv_head)
        own_kv_heads = own_heads[::run_length] // heads_per_kv_head
        return _head_partition(own_heads, heads, head_dim), _head_partition(own_kv_heads, kv_heads, head_dim)

    def partition_units(self, size: int) -> Partition:
        world_size = self._group.world_size
        chunk_of_unit = torch.arange(size) // self._unit_granularity(size)
        own_chunks = chunk_of_unit.unique().tensor_split(world_size)[self._group.rank]
        return Partition(size, torch.isin(chunk_of_unit, own_chunks).nonzero().flatten())

    def _unit_granularity(self, size: int) -> int:
        """The units between which an MLP may be cut. Each rank must get some.

        Weights that are quantized here are cut between groups, so they round as on a single rank. Those that are stored
        quantized are cut between the largest blocks that leave the shares about even, as a cut inside one costs memory.
        """
        world_size = self._group.world_size
        if self.weights.is_quantized:
            most_units = _MAX_IMBALANCE * size / world_size
            even = [block for block in _BLOCK_SIZES if math.ceil(size / block / world_size) * block <= most_units]
            candidates = [min(_BLOCK_SIZES), *even]
        else:
            candidates = [] if self.quant is None else [self.quant.group_size]
        return max((units for units in candidates if size > units * (world_size - 1)), default=1)

    def partition_experts(self, num_experts: int) -> Sequence[int]:
        """Each expert stays whole, so it may have any format."""
        return range(self._group.rank, num_experts, self._group.world_size)

    def experts(self, spec: ExpertsSpec) -> Experts:
        return _ParallelExperts(super().experts(spec), self._group)

    def column_parallel(self, name: str, outputs: Partition, inputs: int) -> LinearWeight:
        return self.convert(self.weights.linear(name, outputs.size, inputs).select_outputs(outputs.indices))

    def row_parallel(self, name: str, outputs: int, inputs: Partition) -> Linear:
        start = int(inputs.indices[0])  # the indices are consecutive
        whole = self.weights.linear(name, outputs, inputs.size)
        try:
            weight = whole.slice_inputs(start, start + len(inputs.indices))
        except ValueError as error:
            raise OptionError(
                f"tensor_parallel_size={self._group.world_size} gives a rank {len(inputs.indices)} inputs of the "
                f"quantized {name!r}, which can only be cut at multiples of {min(GROUP_SIZES)}; lower it"
            ) from error
        if self._group.rank != 0:
            weight = replace(weight, bias=None)
        return _RowParallelLinear(self.kernels.single_linear(self.convert(weight)), self._group)


def _head_partition(own_heads: Tensor, heads: int, head_dim: int) -> Partition:
    return Partition(heads * head_dim, (own_heads[:, None] * head_dim + torch.arange(head_dim)).flatten())


class _ParallelExperts:
    """Sums what each rank's experts give. Only rank 0 adds the residual."""

    def __init__(self, shard: Experts, group: Group) -> None:
        self._shard = shard
        self._group = group

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._group.all_reduce(self._shard(x, residual if self._group.rank == 0 else None))


class _RowParallelLinear:
    """Sums the ranks' partial products. Only rank 0 adds the residual and the bias, so that each counts once."""

    def __init__(self, shard: Linear, group: Group) -> None:
        self._shard = shard
        self._group = group

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, wanted: Masks | None = None
    ) -> Tensor:
        own_residual = residual if self._group.rank == 0 else None
        return self._group.all_reduce(self._shard(x, norm, own_residual, wanted))

    def embed(self, ids: Tensor) -> Tensor:
        return self._shard.embed(ids)

"""Cache specs: what a layer keeps of earlier tokens. The size of the cache and its allocation follow.

A layer keeps every position in blocks, or only the blocks within a window, or a recurrent state for each sequence.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import torch

from surefoot.engine.models.hidden_states import PagedHiddenStates
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import BLOCK_SIZE, CacheCost, CacheSize
from surefoot.kernels.recurrent import DeltaRule, DeltaRuleSpec, ShortConv, ShortConvSpec
from surefoot.kernels.types import Attention, AttentionSpec

Cache_co = TypeVar("Cache_co", covariant=True)

_FLOAT_BYTES = torch.float32.itemsize


class CacheUse(NamedTuple):
    """How a model's caches will be used."""

    # Whether blocks are freed behind a window. A drafter may be far behind the target, so it keeps them all.
    frees_windows: bool = False
    max_unconfirmed: int = 0  # the most tokens that a sequence's passes may run past its confirmed length


class CacheSpec(Protocol[Cache_co]):
    """Describes a cache before it exists, as its size depends on the memory that the weights leave."""

    def cost(self, kernels: Kernels) -> CacheCost: ...

    def allocate(self, kernels: Kernels, size: CacheSize) -> Cache_co: ...


@dataclass(frozen=True)
class KVCacheSpec:
    """The keys and values of one attention layer. The backend's attention op owns them."""

    attention: AttentionSpec
    dtype: torch.dtype

    def cost(self, kernels: Kernels) -> CacheCost:
        block_bytes = BLOCK_SIZE * kernels.kv_elements_per_token(self.attention) * self.dtype.itemsize
        if self.attention.uses_window_table:
            return CacheCost(window_block_bytes=block_bytes, window=self.attention.window)
        return CacheCost(block_bytes)

    def allocate(self, kernels: Kernels, size: CacheSize) -> Attention:
        num_blocks = size.num_window_blocks if self.attention.uses_window_table else size.num_blocks
        return kernels.attention(self.attention, num_blocks, self.dtype)


@dataclass(frozen=True)
class SharedKVCacheSpec:
    """No cache of its own: the layer attends to the keys and values of an earlier one."""

    attention: AttentionSpec
    source_layer: int

    def cost(self, kernels: Kernels) -> CacheCost:
        return CacheCost()


@dataclass(frozen=True)
class ConvCacheSpec:
    """The inputs of a short convolution, whose window is its taps."""

    conv: ShortConvSpec

    def cost(self, kernels: Kernels) -> CacheCost:
        taps, channels = self.conv.weight.shape
        block_bytes = BLOCK_SIZE * channels * _FLOAT_BYTES
        if self.conv.uses_window_table:
            return CacheCost(window_block_bytes=block_bytes, window=taps)
        return CacheCost(block_bytes)

    def allocate(self, kernels: Kernels, size: CacheSize) -> ShortConv:
        return kernels.short_conv(self.conv, size.num_window_blocks if self.conv.uses_window_table else size.num_blocks)


@dataclass(frozen=True)
class StateCacheSpec:
    """The recurrent states of a delta rule, with their snapshots."""

    delta_rule: DeltaRuleSpec

    def cost(self, kernels: Kernels) -> CacheCost:
        spec = self.delta_rule
        state_floats = kernels.delta_rule_state_floats(spec)
        return CacheCost(
            state_bytes=(state_floats + spec.ring_length * spec.ring_width) * _FLOAT_BYTES,
            snapshot_bytes=(state_floats + (spec.taps - 1) * spec.conv_channels) * _FLOAT_BYTES,
        )

    def allocate(self, kernels: Kernels, size: CacheSize) -> DeltaRule:
        return kernels.delta_rule(self.delta_rule, size.num_states, size.num_snapshots)


@dataclass(frozen=True)
class HiddenStateCacheSpec:
    """One vector for each token."""

    width: int
    dtype: torch.dtype

    def cost(self, kernels: Kernels) -> CacheCost:
        return CacheCost(BLOCK_SIZE * self.width * self.dtype.itemsize)

    def allocate(self, kernels: Kernels, size: CacheSize) -> PagedHiddenStates:
        return PagedHiddenStates(size.num_blocks, self.width, self.dtype, kernels.device)

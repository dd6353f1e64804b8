"""Cache specs: what a layer keeps for each block of tokens. The size of the cache and its allocation follow."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

from surefoot.engine.models.hidden_states import PagedHiddenStates
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.types import Attention, AttentionSpec

Cache_co = TypeVar("Cache_co", covariant=True)


class CacheSpec(Protocol[Cache_co]):
    """Describes a cache before it exists, as the number of blocks depends on the memory that the weights leave."""

    def block_bytes(self, kernels: Kernels) -> int: ...

    def allocate(self, kernels: Kernels, num_blocks: int) -> Cache_co: ...


@dataclass(frozen=True)
class KVCacheSpec:
    """The keys and values of one attention layer. The backend's attention op owns them."""

    attention: AttentionSpec
    dtype: torch.dtype

    def block_bytes(self, kernels: Kernels) -> int:
        return BLOCK_SIZE * kernels.kv_elements_per_token(self.attention) * self.dtype.itemsize

    def allocate(self, kernels: Kernels, num_blocks: int) -> Attention:
        return kernels.attention(self.attention, num_blocks, self.dtype)


@dataclass(frozen=True)
class HiddenStateCacheSpec:
    """One vector for each token."""

    width: int
    dtype: torch.dtype

    def block_bytes(self, kernels: Kernels) -> int:
        return BLOCK_SIZE * self.width * self.dtype.itemsize

    def allocate(self, kernels: Kernels, num_blocks: int) -> PagedHiddenStates:
        return PagedHiddenStates(num_blocks, self.width, self.dtype, kernels.device)

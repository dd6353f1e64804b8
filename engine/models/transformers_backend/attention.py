"""Plugs our paged attention into transformers' attention interface."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from surefoot.engine.models.layers.cache import KVCacheSpec
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import CacheCost, CacheSize
from surefoot.kernels.types import Attention, AttentionSpec, PagedBatch

ATTN_IMPLEMENTATION = "surefoot"
NO_ATTENTION_INTERFACE = "its code does not use transformers' attention interface"

# Arguments of transformers' attention functions that the kernels lack, and what a model that passes one does.
_UNSUPPORTED_ARGUMENTS = {
    "softcap": "caps its attention scores",
    "s_aux": "has attention sinks",
    "position_bias": "adds a bias to its attention scores",
}


class UnsupportedModelError(Exception):
    """The model needs something that the paged kernels do not do. The message completes "cannot run, as ..."."""


class _WindowMask(NamedTuple):
    """Stands in for a layer's attention mask. A config does not tell which layers use its window, but the masks do."""

    window: int | None


class AttentionLayers:
    """A model's attention layers with their KV caches, in the order in which a forward pass calls them.

    The first pass shows what the layers are. Until `allocate_cache`, each has one block of `probe_dtype`.
    """

    def __init__(self, kernels: Kernels, context_length: int, dtype: torch.dtype, probe_dtype: torch.dtype) -> None:
        self.cache_specs: list[KVCacheSpec] = []
        self._kernels = kernels
        self._context_length = context_length
        self._dtype = dtype
        self._probe_dtype = probe_dtype
        self._layers: list[Attention] = []
        self._identity_ropes: dict[int, Tensor] = {}  # by head_dim

    @property
    def cache_cost(self) -> CacheCost:
        return sum((spec.cost(self._kernels) for spec in self.cache_specs), CacheCost())

    def allocate_cache(self, size: CacheSize) -> None:
        self._layers = [spec.allocate(self._kernels, size) for spec in self.cache_specs]

    def get(self, index: int, heads: int, kv_heads: int, head_dim: int, window: int | None) -> Attention:
        """The layer for a pass's call number `index`. The first pass creates it from the other arguments."""
        if index == len(self._layers):
            rope = self._identity_rope(head_dim)
            spec = AttentionSpec(heads, kv_heads, head_dim, rope, window or self._context_length)
            self.cache_specs.append(KVCacheSpec(spec, self._dtype))
            self._layers.append(self._kernels.attention(spec, 1, self._probe_dtype))
        return self._layers[index]

    def _identity_rope(self, head_dim: int) -> Tensor:
        """A RoPE table that rotates nothing, as the model's code has already rotated its queries and keys."""
        if head_dim not in self._identity_ropes:
            cosines = torch.ones((self._context_length, head_dim // 2), device=self._kernels.device)
            self._identity_ropes[head_dim] = pad(cosines, (0, head_dim // 2))
        return self._identity_ropes[head_dim]


class ForwardContext(NamedTuple):
    """What attention needs of one forward pass. It travels in the model's keyword arguments, as `surefoot_context`."""

    layers: AttentionLayers | None  # None in a dry run, which only checks the arguments
    batch: PagedBatch | None
    call_numbers: Iterator[int]


def _paged_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    surefoot_context: ForwardContext | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, dim] each -> [1, tokens, heads, value's dim]. All the sequences lie end to end."""
    if surefoot_context is None:
        raise UnsupportedModelError("its layers do not pass their arguments on to transformers' attention interface")
    if not isinstance(attention_mask, _WindowMask | None):
        raise UnsupportedModelError("it builds an attention mask of its own")
    for name, behaviour in _UNSUPPORTED_ARGUMENTS.items():
        if kwargs.get(name) is not None:
            raise UnsupportedModelError(f"it {behaviour}, which the paged kernels do not")
    layers, batch, call_numbers = surefoot_context
    if layers is None or batch is None:
        next(call_numbers)
        return query.new_empty((1, query.shape[2], query.shape[1], value.shape[-1])), None
    window = kwargs.get("sliding_window") if attention_mask is None else attention_mask.window

    # The kernels take one even head_dim for keys and values, and divide the scores by its root. So the heads are
    # padded with zeros, and the queries are scaled to cancel that division.
    head_dim = max(key.shape[-1], value.shape[-1])
    head_dim += head_dim % 2
    if scaling is None:
        scaling = key.shape[-1] ** -0.5
    query = query * (scaling * math.sqrt(head_dim))
    parts = [_pad_heads(part, head_dim)[0].transpose(0, 1) for part in (query, key, value)]  # [tokens, heads, head_dim]
    qkv = torch.cat(parts, dim=1).flatten(1).contiguous()

    attention = layers.get(next(call_numbers), query.shape[1], key.shape[1], head_dim, window)
    attended = attention(qkv, batch).float().unflatten(1, (-1, head_dim))
    return attended[None, ..., : value.shape[-1]].contiguous(), None


def _pad_heads(heads: Tensor, head_dim: int) -> Tensor:
    return heads if heads.shape[-1] == head_dim else pad(heads, (0, head_dim - heads.shape[-1]))


def _window_mask(*_: object, local_size: int | None = None, **__: object) -> _WindowMask:
    return _WindowMask(local_size)


AttentionInterface.register(ATTN_IMPLEMENTATION, _paged_attention)
AttentionMaskInterface.register(ATTN_IMPLEMENTATION, _window_mask)

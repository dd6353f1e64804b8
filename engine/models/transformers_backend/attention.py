"""Our paged attention behind transformers' attention interface."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.types import Attention, AttentionSpec, PagedBatch

IMPLEMENTATION = "surefoot"
_EXTRAS = {
    "softcap": "caps its attention scores",
    "s_aux": "has attention sinks",
    "position_bias": "adds a bias to its attention scores",
}


class UnfitError(Exception):
    """The model needs something that the paged kernels do not do. The message completes "cannot run, as"."""


class _Sight(NamedTuple):
    """Stands in for a mask. A config does not tell which layers heed its window, but their masks do."""

    window: int | None


class PagedCaches:
    """A cache for each call of attention in a pass, in order. The first pass shows what they are."""

    def __init__(self, kernels: Kernels, context_length: int, first_dtype: torch.dtype) -> None:
        self._kernels, self._context_length, self._first_dtype = kernels, context_length, first_dtype
        self.specs: list[AttentionSpec] = []
        self._attentions: list[Attention] = []
        self._no_rotation: dict[int, Tensor] = {}

    def block_bytes(self, dtype: torch.dtype) -> int:
        return sum(map(self._kernels.cached_numbers, self.specs)) * BLOCK_SIZE * dtype.itemsize

    def allocate(self, num_blocks: int, dtype: torch.dtype) -> None:
        self._attentions = [self._kernels.attention(spec, num_blocks, dtype) for spec in self.specs]

    def attention(self, turn: int, heads: int, kv_heads: int, head_dim: int, window: int | None) -> Attention:
        if turn == len(self.specs):
            if head_dim not in self._no_rotation:  # the model has rotated its queries and keys already
                cosines = torch.ones((self._context_length, head_dim // 2), device=self._kernels.device)
                self._no_rotation[head_dim] = pad(cosines, (0, head_dim // 2))
            rope = self._no_rotation[head_dim]
            self.specs.append(AttentionSpec(heads, kv_heads, head_dim, rope, window or self._context_length))
            self._attentions.append(self._kernels.attention(self.specs[-1], 1, self._first_dtype))
        return self._attentions[turn]


class Pass(NamedTuple):
    """Travels with the model's keyword arguments."""

    caches: PagedCaches
    batch: PagedBatch
    turns: Iterator[int]


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    surefoot_pass: Pass | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, dim] each -> [1, tokens, heads, value's dim]. All sequences lie end to end."""
    if surefoot_pass is None:
        raise UnfitError("its layers do not pass their arguments on to transformers' attention interface")
    if not isinstance(attention_mask, _Sight | None):
        raise UnfitError("it builds an attention mask of its own")
    for name, habit in _EXTRAS.items():
        if more.get(name) is not None:
            raise UnfitError(f"it {habit}, which the paged kernels do not")
    caches, batch, turns = surefoot_pass
    window = more.get("sliding_window") if attention_mask is None else attention_mask.window
    # The kernels take one even width for keys and values, and scale the scores by it.
    dim = -(-max(key.shape[-1], value.shape[-1]) // 2) * 2
    query = query * ((key.shape[-1] ** -0.5 if scaling is None else scaling) * math.sqrt(dim))
    parts = [part if part.shape[-1] == dim else pad(part, (0, dim - part.shape[-1])) for part in (query, key, value)]
    qkv = torch.cat([part[0].transpose(0, 1) for part in parts], dim=1).flatten(1).contiguous()
    mixed = caches.attention(next(turns), query.shape[1], key.shape[1], dim, window)(qkv, batch)
    return mixed.float().unflatten(1, (-1, dim))[None, ..., : value.shape[-1]].contiguous(), None


def _sight(*_: object, local_size: int | None = None, **__: object) -> _Sight:
    return _Sight(local_size)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _sight)

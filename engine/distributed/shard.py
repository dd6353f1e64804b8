"""One rank's share of the layers, cut as in Megatron-LM: some heads of attention and some units of the MLP.

Each half of a layer then ends in a sum over the ranks.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from surefoot.engine.distributed.group import Group
from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.layers import LayerReader, Layers
from surefoot.engine.models.weights.model_files import ModelFiles
from surefoot.kernels.base import Kernels
from surefoot.kernels.quantization import GROUP
from surefoot.kernels.reference.layers import ReferenceStack
from surefoot.kernels.types import Linear, Masks, Norm, Projection


@dataclass(frozen=True)
class Split:
    """All that a rank needs to load its shard."""

    size: int
    folder: Path
    shape: Architecture
    kernels: str
    batch_invariant: bool
    dtype: torch.dtype
    as_int8: bool
    context_length: int


def read_shard(split: Split, files: ModelFiles, kernels: Kernels, group: Group) -> Layers:
    layers = _ShardReader(split, files, kernels, group.rank).all_layers()
    summed = [replace(x, attention_out=_Summed(x.attention_out, group), down=_Summed(x.down, group)) for x in layers]
    return Layers(kernels, summed, split.dtype, ReferenceStack)  # a compiled loop could not stop for the sums


class _ShardReader(LayerReader):
    def __init__(self, split: Split, files: ModelFiles, kernels: Kernels, rank: int) -> None:
        whole = split.shape
        heads = torch.arange(whole.heads).chunk(split.size)[rank]
        # A rank takes a KV head for each run of its heads that share one. So it is copied if ranks divide its heads.
        per_kv_head = whole.heads // whole.kv_heads
        kv_heads = heads[:: math.gcd(len(heads), per_kv_head)] // per_kv_head
        # Cutting through a group that shares a scale would round the weights otherwise than one rank does.
        grain = GROUP if split.as_int8 and whole.intermediate_size > GROUP * (split.size - 1) else 1
        grains = torch.arange(whole.intermediate_size) // grain
        units = torch.isin(grains, grains.unique().tensor_split(split.size)[rank]).nonzero().flatten()

        def dims(kept: Tensor, count: int) -> tuple[Tensor, int]:
            return (kept[:, None] * whole.head_dim + torch.arange(whole.head_dim)).flatten(), count * whole.head_dim

        self._rank = rank
        self._cuts = {  # the indices that are kept, and how many there are in all
            **dict.fromkeys(("q_proj", "o_proj"), dims(heads, whole.heads)),
            **dict.fromkeys(("k_proj", "v_proj"), dims(kv_heads, whole.kv_heads)),
            **dict.fromkeys(("gate_proj", "up_proj", "down_proj"), (units, whole.intermediate_size)),
        }
        own = replace(whole, heads=len(heads), kv_heads=len(kv_heads), intermediate_size=len(units))
        super().__init__(files, own, kernels, split.dtype, split.context_length, split.as_int8)

    def _projection(self, name: str, outputs: int, inputs: int) -> Projection:
        kept, whole = self._cuts[name.rpartition(".")[2]]
        if name.endswith(("o_proj", "down_proj")):
            weight, bias, as_int8 = super()._projection(name, outputs, whole)
            return Projection(
                weight.narrow(1, int(kept[0]), len(kept)).contiguous(), None if self._rank else bias, as_int8
            )
        weight, bias, as_int8 = super()._projection(name, whole, inputs)
        return Projection(weight.index_select(0, kept), None if bias is None else bias[kept], as_int8)


class _Summed:
    """A layer whose inputs are split between the ranks. The residual, like the bias, is added by rank 0 alone."""

    def __init__(self, part: Linear, group: Group) -> None:
        self._part, self._group = part, group
        self.embed = part.embed

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, wanted: Masks | None = None
    ) -> Tensor:
        return self._group.sum(self._part(x, norm, None if self._group.rank else residual, wanted))

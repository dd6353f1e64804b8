"""Reads weights by name, and hands them to the backend in the dtype or quantized format that was asked for."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from surefoot.engine.models.layers.cache import CacheUse
from surefoot.engine.models.rope import Rope
from surefoot.engine.models.weights.source import WeightSource
from surefoot.kernels.base import Kernels
from surefoot.kernels.experts import Experts, ExpertsSpec
from surefoot.kernels.quantization import QuantSpec
from surefoot.kernels.types import Linear, Norm
from surefoot.kernels.weights import LinearWeight, Matrix

if TYPE_CHECKING:
    from surefoot.engine.models.architecture import Architecture


class Partition(NamedTuple):
    """A dimension that tensor parallelism divides between the ranks."""

    size: int  # in the whole model
    indices: Tensor  # those that this rank holds

    @classmethod
    def whole(cls, size: int) -> "Partition":
        return cls(size, torch.arange(size))

    def join(self, *others: "Partition") -> "Partition":
        """Several dimensions end to end, as in the outputs of a fused layer."""
        size = self.size
        indices = [self.indices]
        for other in others:
            indices.append(size + other.indices)
            size += other.size
        return Partition(size, torch.cat(indices))


class LayerReader:
    """Reads a few tensors at a time, so that the model is never in memory twice.

    A layer says how its weights divide between ranks, through the last six methods. This reader keeps everything, and
    `ShardReader` in engine/distributed/shard.py overrides them to keep one rank's share.
    """

    def __init__(
        self,
        weights: WeightSource,
        architecture: "Architecture",
        kernels: Kernels,
        dtype: torch.dtype,
        quant: QuantSpec | None,
        context_length: int,
        cache_use: CacheUse | None = None,
    ) -> None:
        self.weights = weights
        self.architecture = architecture
        self.kernels = kernels
        self.dtype = dtype
        self.quant = quant
        self.context_length = context_length
        self.cache_use = cache_use or CacheUse()
        self._rope_tables: dict[Rope, Tensor] = {}
        self._rope_lock = threading.Lock()

    @property
    def layers_at_once(self) -> int:
        """Unpacking a quantized file keeps one core busy, so two layers are read at once. More would cost memory."""
        is_worthwhile = self.weights.is_quantized and self.kernels.device.type == "cpu" and torch.get_num_threads() > 1
        return 2 if is_worthwhile else 1

    def rope_table(self, rope: Rope) -> Tensor:
        """The table on the device, which layers share."""
        with self._rope_lock:
            if rope not in self._rope_tables:
                self._rope_tables[rope] = rope.table(self.context_length).to(self.kernels.device)
            return self._rope_tables[rope]

    def frees_blocks_behind(self, window: int | None) -> bool:
        """Whether a layer with this window gives back the blocks that it has passed."""
        return self.cache_use.frees_windows and window is not None and window < self.context_length

    def vector(self, name: str, size: int, indices: Tensor | None = None) -> Tensor:
        """A tensor of one dimension, or some of its entries, in float32 on the device."""
        values = self.weights.tensor(name, size)
        return (values if indices is None else values[indices]).to(self.kernels.device, torch.float32, copy=True)

    def norm(self, name: str, size: int) -> Norm:
        weight = self.vector(f"{name}.weight", size)
        return Norm(weight.add_(self.architecture.norm_offset), self.architecture.norm_eps)

    def conv_weight(self, name: str, channels: Partition, taps: int) -> Tensor:
        """[taps, channels]: the weights of a depthwise convolution, in float32 on the device."""
        weight = self.weights.tensor(f"{name}.weight", channels.size, 1, taps)[channels.indices, 0]
        return weight.T.contiguous().to(self.kernels.device, torch.float32)

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        """A layer that is not divided between ranks."""
        return self.kernels.single_linear(self.convert(self.weights.linear(name, outputs, inputs)))

    def vocab_layer(self, matrix: Matrix) -> Linear:
        """An embedding or an lm_head, from its [vocab, hidden] matrix."""
        return self.kernels.single_linear(self.convert(LinearWeight(matrix)))

    def convert(self, weight: LinearWeight) -> LinearWeight:
        """Gives a stored weight the dtype or the quantized format that was asked for."""
        return weight.cast(self.dtype).quantized(self.quant, self.kernels.device)

    def partition_heads(self, heads: int, kv_heads: int, head_dim: int) -> tuple[Partition, Partition]:
        """Divides the dimensions of the queries, and those of the keys or values, by whole heads."""
        return Partition.whole(heads * head_dim), Partition.whole(kv_heads * head_dim)

    def partition_units(self, size: int) -> Partition:
        """Divides the inner units of an MLP."""
        return Partition.whole(size)

    def partition_experts(self, num_experts: int) -> Sequence[int]:
        """The ids of the experts that this rank holds."""
        return range(num_experts)

    def experts(self, spec: ExpertsSpec) -> Experts:
        """A mixture of experts, whose result is the sum over the ranks."""
        return self.kernels.experts(spec)

    def column_parallel(self, name: str, outputs: Partition, inputs: int) -> LinearWeight:
        """The weights of a layer whose outputs are divided. The caller may fuse them with others."""
        return self.convert(self.weights.linear(name, outputs.size, inputs))

    def row_parallel(self, name: str, outputs: int, inputs: Partition) -> Linear:
        """A layer whose inputs are divided, and whose result is the sum over the ranks."""
        return self.linear(name, outputs, inputs.size)

"""Reads weights by name, and hands them to the backend in the dtype or quantized format that was asked for."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from surefoot.engine.models.weights.source import WeightSource
from surefoot.kernels.base import Kernels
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


class LayerReader:
    """Reads a few tensors at a time, so that the model is never in memory twice.

    A layer says how its weights divide between ranks, through the last four methods. This reader keeps everything, and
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
    ) -> None:
        self.weights = weights
        self.architecture = architecture
        self.kernels = kernels
        self.dtype = dtype
        self.quant = quant
        self.rope_table = architecture.rope_table(context_length).to(kernels.device)

    @property
    def layers_at_once(self) -> int:
        """Unpacking a quantized file keeps one core busy, so two layers are read at once. More would cost memory."""
        is_worthwhile = self.weights.is_quantized and self.kernels.device.type == "cpu" and torch.get_num_threads() > 1
        return 2 if is_worthwhile else 1

    def norm(self, name: str, size: int) -> Norm:
        weight = self.weights.tensor(f"{name}.weight", size)
        return Norm(weight.to(self.kernels.device, torch.float32, copy=True), self.architecture.norm_eps)

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        """A layer that is not divided between ranks."""
        return self.kernels.single_linear(self._convert(self.weights.linear(name, outputs, inputs)))

    def vocab_layer(self, matrix: Matrix) -> Linear:
        """An embedding or an lm_head, from its [vocab, hidden] matrix."""
        return self.kernels.single_linear(self._convert(LinearWeight(matrix)))

    def _convert(self, weight: LinearWeight) -> LinearWeight:
        return weight.cast(self.dtype).quantized(self.quant, self.kernels.device)

    def partition_heads(self, heads: int, kv_heads: int, head_dim: int) -> tuple[Partition, Partition]:
        """Divides the dimensions of the queries, and those of the keys or values, by whole heads."""
        return Partition.whole(heads * head_dim), Partition.whole(kv_heads * head_dim)

    def partition_units(self, size: int) -> Partition:
        """Divides the inner units of an MLP."""
        return Partition.whole(size)

    def column_parallel(self, name: str, outputs: Partition, inputs: int) -> LinearWeight:
        """The weights of a layer whose outputs are divided. The caller may fuse them with others."""
        return self._convert(self.weights.linear(name, outputs.size, inputs))

    def row_parallel(self, name: str, outputs: int, inputs: Partition) -> Linear:
        """A layer whose inputs are divided, and whose result is the sum over the ranks."""
        return self.linear(name, outputs, inputs.size)

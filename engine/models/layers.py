"""Reads the layers of models and EAGLE heads from their files."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.weights.model_files import ModelFiles
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.types import Attention, AttentionSpec, Layer, Linear, Norm, PagedBatch, Projection, Stack


def kv_block_bytes(kernels: Kernels, layers: Sequence[Layer], dtype: torch.dtype) -> int:
    return sum(kernels.cached_numbers(layer.attention_spec) for layer in layers) * BLOCK_SIZE * dtype.itemsize


class Layers:
    """A model's layers on one device, with their caches."""

    def __init__(
        self,
        kernels: Kernels,
        layers: Sequence[Layer],
        dtype: torch.dtype,
        stack: Callable[[Sequence[Layer], Sequence[Attention]], Stack],
    ) -> None:
        self._kernels, self._layers, self._dtype, self._make_stack = kernels, layers, dtype, stack
        self.block_bytes = kv_block_bytes(kernels, layers, dtype)

    def allocate_cache(self, num_blocks: int) -> None:
        attentions = [self._kernels.attention(layer.attention_spec, num_blocks, self._dtype) for layer in self._layers]
        self._stack = self._make_stack(self._layers, attentions)

    def __call__(self, x: Tensor, batch: PagedBatch, first: int, end: int) -> Tensor:
        return self._stack(x, batch, first, end)


class LayerReader:
    """Turns a checkpoint's tensors into the kernels' layers, a few at a time."""

    def __init__(
        self,
        files: ModelFiles,
        shape: Architecture,
        kernels: Kernels,
        dtype: torch.dtype,
        context_length: int,
        as_int8: bool,
    ) -> None:
        self._files = files
        self._shape = shape
        self._kernels = kernels
        self._dtype, self.as_int8 = dtype, as_int8
        self._rope = shape.rope_table(context_length).to(kernels.device)

    def _projection(self, name: str, outputs: int, inputs: int) -> Projection:
        has_bias = f"{name}.bias" in self._files.weight_files
        bias = self._files.tensor(f"{name}.bias", outputs) if has_bias else None
        return Projection(self._files.tensor(f"{name}.weight", outputs, inputs).to(self._dtype), bias, self.as_int8)

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        return self._kernels.linear(self._projection(name, outputs, inputs))

    def token_table(self, weight: Tensor) -> Linear:
        """An embedding or an output layer, from [tokens, hidden]."""
        return self._kernels.linear(Projection(weight.to(self._dtype), None, self.as_int8))

    def norm(self, name: str, size: int) -> Norm:
        weight = self._files.tensor(f"{name}.weight", size)
        return Norm(weight.to(self._kernels.device, torch.float32, copy=True), self._shape.norm_eps)

    def all_layers(self) -> list[Layer]:
        return [self.layer(f"model.layers.{index}", index) for index in range(len(self._shape.windows))]

    def layer(self, name: str, index: int, bare_inputs: int | None = None) -> Layer:
        """Given `bare_inputs`, attention takes that many inputs and no norm comes before it."""
        shape = self._shape
        hidden, inner = shape.hidden_size, shape.intermediate_size
        widths = {part: shape.head_dim * (shape.heads if part == "q" else shape.kv_heads) for part in "qkv"}
        inputs = bare_inputs or hidden
        parts = [self._projection(f"{name}.self_attn.{part}_proj", width, inputs) for part, width in widths.items()]
        biases = [torch.zeros(len(part.weight)) if part.bias is None else part.bias.float() for part in parts]
        has_bias = any(part.bias is not None for part in parts)
        weight = torch.cat([part.weight for part in parts])
        qkv = Projection(weight, torch.cat(biases) if has_bias else None, self.as_int8)
        head_norms = [self.norm(f"{name}.self_attn.{part}_norm", shape.head_dim) for part in "qk" if shape.norms_heads]
        window = shape.windows[index] or len(self._rope)
        return Layer(
            attention_norm=None if bare_inputs else self.norm(f"{name}.input_layernorm", hidden),
            qkv=self._kernels.linear(qkv),
            attention_spec=AttentionSpec(shape.heads, shape.kv_heads, shape.head_dim, self._rope, window, *head_norms),
            attention_out=self.linear(f"{name}.self_attn.o_proj", hidden, widths["q"]),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm", hidden),
            gated_up=self._kernels.linear(
                *(self._projection(f"{name}.mlp.{part}_proj", inner, hidden) for part in ("up", "gate"))
            ),
            down=self.linear(f"{name}.mlp.down_proj", hidden, inner),
        )

"""The transformer layer that models and EAGLE heads are both built from, and how it is read from their files."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.model_files import ModelFiles
from surefoot.kernels.interface import Attention, AttentionSpec, Linear, Norm, PagedBatch, Projection
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.reference import Kernels


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm | None
    qkv: Linear
    attention_spec: AttentionSpec
    attention_out: Linear
    mlp_norm: Norm
    gated_up: Linear
    down: Linear

    def forward(self, x: Tensor, residual: Tensor, attention: Attention, batch: PagedBatch) -> Tensor:
        """Attention reads `x` and adds to `residual`. The two differ only in an EAGLE-3 head's first layer."""
        x = self.attention_out(attention(self.qkv(x, self.attention_norm), batch), residual=residual)
        return self.down(self.gated_up(x, self.mlp_norm), residual=x)


def kv_block_bytes(layers: Sequence[Layer], dtype: torch.dtype) -> int:
    specs = (layer.attention_spec for layer in layers)
    return sum(2 * spec.kv_heads * spec.head_dim for spec in specs) * BLOCK_SIZE * dtype.itemsize


class LayerReader:
    """Turns a checkpoint's tensors into the kernels' layers, a few at a time."""

    def __init__(
        self, files: ModelFiles, shape: Architecture, kernels: Kernels, dtype: torch.dtype, context_length: int
    ) -> None:
        self._files = files
        self._shape = shape
        self._kernels = kernels
        self._dtype = dtype
        self._rope = shape.rope_table(context_length).to(kernels.device)

    def _projection(self, name: str, outputs: int, inputs: int) -> Projection:
        has_bias = f"{name}.bias" in self._files.weight_files
        bias = self._files.tensor(f"{name}.bias", outputs) if has_bias else None
        return Projection(self._files.tensor(f"{name}.weight", outputs, inputs).to(self._dtype), bias)

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        return self._kernels.linear(self._projection(name, outputs, inputs))

    def token_table(self, weight: Tensor) -> Linear:
        """An embedding or an output layer, from [tokens, hidden]."""
        return self._kernels.linear(Projection(weight.to(self._dtype)))

    def norm(self, name: str, size: int) -> Norm:
        weight = self._files.tensor(f"{name}.weight", size)
        return Norm(weight.to(self._kernels.device, torch.float32, copy=True), self._shape.norm_eps)

    def layer(self, name: str, index: int, bare_inputs: int | None = None) -> Layer:
        """Given `bare_inputs`, attention takes that many inputs and no norm comes before it."""
        shape = self._shape
        hidden, inner = shape.hidden_size, shape.intermediate_size
        widths = {part: shape.head_dim * (shape.heads if part == "q" else shape.kv_heads) for part in "qkv"}
        inputs = bare_inputs or hidden
        parts = [self._projection(f"{name}.self_attn.{part}_proj", width, inputs) for part, width in widths.items()]
        biases = [torch.zeros(len(part.weight)) if part.bias is None else part.bias.float() for part in parts]
        has_bias = any(part.bias is not None for part in parts)
        qkv = Projection(torch.cat([part.weight for part in parts]), torch.cat(biases) if has_bias else None)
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

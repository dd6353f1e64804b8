"""One decoder for Llama, Mistral, Qwen2 and Qwen3, over the paged cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.engine.models.checkpoint import Checkpoint
from surefoot.engine.models.features import Listener
from surefoot.kernels.interface import Attention, AttentionSpec, Linear, Norm, PagedBatch, Projection
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.reference import Kernels

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention_spec: AttentionSpec
    attention_out: Linear
    mlp_norm: Norm
    gated_up: Linear
    down: Linear


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The type that the checkpoint's weights are in, or float32 if they are wider still."""
    shape = checkpoint.architecture
    dtype = checkpoint.tensor(_embedding_name(checkpoint), shape.vocab_size, shape.hidden_size).dtype
    return dtype if dtype.itemsize == 2 else torch.float32


def _embedding_name(checkpoint: Checkpoint) -> str:
    """Of two tied tensors, a checkpoint may keep either."""
    return (
        _HEAD if checkpoint.architecture.ties_embeddings and _EMBEDDING not in checkpoint.weight_files else _EMBEDDING
    )


class Decoder:
    """Weights and cache are held in `dtype`. Only the first `vocab_size` tokens are loaded, so logits past the
    tokenizer's end are never computed, let alone sampled."""

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype, vocab_size: int, context_length: int
    ) -> None:
        self.context_length = context_length
        self._kernels = kernels
        self.dtype = dtype
        self.vocab_size = vocab_size
        reader = _Reader(checkpoint, kernels, dtype, context_length)
        self.embedding, self.head = reader.embedding_and_head(vocab_size)
        self._layers = [reader.layer(index) for index in range(len(checkpoint.architecture.windows))]
        self.final_norm = reader.norm("model.norm", checkpoint.architecture.hidden_size)
        self._attentions: list[Attention] = []
        checkpoint.check_all_read()

    @property
    def block_bytes(self) -> int:
        specs = (layer.attention_spec for layer in self._layers)
        return sum(2 * spec.kv_heads * spec.head_dim for spec in specs) * BLOCK_SIZE * self.dtype.itemsize

    def allocate_cache(self, num_blocks: int) -> None:
        self._attentions = [
            self._kernels.attention(layer.attention_spec, num_blocks, self.dtype) for layer in self._layers
        ]

    def forward(self, tokens: Tensor, batch: PagedBatch, listener: Listener | None = None) -> Tensor:
        """[tokens] -> [tokens, hidden], before the final norm."""
        x, tapped = self.embedding.embed(tokens), {}
        for boundary, (layer, attention) in enumerate(zip(self._layers, self._attentions, strict=True)):
            if listener is not None and boundary in listener.taps:
                tapped[boundary] = x
            x = layer.attention_out(attention(layer.qkv(x, layer.attention_norm), batch), residual=x)
            x = layer.down(layer.gated_up(x, layer.mlp_norm), residual=x)
        if listener is not None:
            tapped[len(self._layers)] = x
            listener.note([tapped[boundary] for boundary in listener.taps], batch)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden, self.final_norm)


class _Reader:
    """Turns a checkpoint's tensors into the kernels' layers, a few at a time."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype, context_length: int) -> None:
        self._checkpoint = checkpoint
        self._shape = checkpoint.architecture
        self._kernels = kernels
        self._dtype = dtype
        self._rope = self._shape.rope_table(context_length).to(kernels.device)

    def _projection(self, name: str, outputs: int, inputs: int) -> Projection:
        has_bias = f"{name}.bias" in self._checkpoint.weight_files
        bias = self._checkpoint.tensor(f"{name}.bias", outputs) if has_bias else None
        return Projection(self._checkpoint.tensor(f"{name}.weight", outputs, inputs).to(self._dtype), bias)

    def norm(self, name: str, size: int) -> Norm:
        weight = self._checkpoint.tensor(f"{name}.weight", size)
        return Norm(weight.to(self._kernels.device, torch.float32, copy=True), self._shape.norm_eps)

    def embedding_and_head(self, vocab_size: int) -> tuple[Linear, Linear]:
        def read(name: str) -> Tensor:
            return self._checkpoint.tensor(name, self._shape.vocab_size, self._shape.hidden_size)[:vocab_size]

        name = _embedding_name(self._checkpoint)
        embedding = self._kernels.linear(Projection(read(name).to(self._dtype)))
        if self._shape.ties_embeddings and (
            _HEAD not in self._checkpoint.weight_files or read(_HEAD).equal(read(name))
        ):
            return embedding, embedding
        return embedding, self._kernels.linear(Projection(read(_HEAD).to(self._dtype)))

    def layer(self, index: int) -> Layer:
        shape, name = self._shape, f"model.layers.{index}"
        hidden, inner = shape.hidden_size, shape.intermediate_size
        widths = {part: shape.head_dim * (shape.heads if part == "q" else shape.kv_heads) for part in "qkv"}
        parts = [self._projection(f"{name}.self_attn.{part}_proj", width, hidden) for part, width in widths.items()]
        biases = [torch.zeros(len(part.weight)) if part.bias is None else part.bias.float() for part in parts]
        has_bias = any(part.bias is not None for part in parts)
        qkv = Projection(torch.cat([part.weight for part in parts]), torch.cat(biases) if has_bias else None)
        head_norms = [self.norm(f"{name}.self_attn.{part}_norm", shape.head_dim) for part in "qk" if shape.norms_heads]
        window = shape.windows[index] or len(self._rope)
        return Layer(
            attention_norm=self.norm(f"{name}.input_layernorm", hidden),
            qkv=self._kernels.linear(qkv),
            attention_spec=AttentionSpec(shape.heads, shape.kv_heads, shape.head_dim, self._rope, window, *head_norms),
            attention_out=self._kernels.linear(self._projection(f"{name}.self_attn.o_proj", hidden, widths["q"])),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm", hidden),
            gated_up=self._kernels.linear(
                *(self._projection(f"{name}.mlp.{part}_proj", inner, hidden) for part in ("up", "gate"))
            ),
            down=self._kernels.linear(self._projection(f"{name}.mlp.down_proj", hidden, inner)),
        )

"""One decoder for Llama, Mistral, Qwen2 and Qwen3, over the paged cache."""

from itertools import pairwise

import torch
from torch import Tensor

from surefoot.engine.models.checkpoint import Checkpoint
from surefoot.engine.models.features import Listener
from surefoot.engine.models.layers import LayerReader, kv_block_bytes
from surefoot.kernels.interface import Masks, PagedBatch
from surefoot.kernels.reference import Kernels


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The type that the checkpoint's weights are in, or float32 if they are wider still."""
    dtype = checkpoint.embedding_weight().dtype
    return dtype if dtype.itemsize == 2 else torch.float32


class Decoder:
    """The cache is held in `dtype`, and so are the weights unless `as_int8`. Only the first `vocab_size` tokens are
    loaded, so logits past the tokenizer's end are never computed, let alone sampled."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        vocab_size: int,
        context_length: int,
        as_int8: bool = False,
    ) -> None:
        self.context_length = context_length
        self._kernels = kernels
        self.dtype = dtype
        self.is_int8 = as_int8
        self.vocab_size = vocab_size
        shape = checkpoint.architecture
        self.width = shape.hidden_size
        reader = LayerReader(checkpoint, shape, kernels, dtype, context_length, as_int8)
        self.embedding = reader.token_table(checkpoint.embedding_weight()[:vocab_size])
        is_tied = checkpoint.head_is_embedding(vocab_size)
        self.head = self.embedding if is_tied else reader.token_table(checkpoint.head_weight()[:vocab_size])
        self._layers = [reader.layer(f"model.layers.{index}", index) for index in range(len(shape.windows))]
        self.final_norm = reader.norm("model.norm", shape.hidden_size)
        checkpoint.check_all_read()

    @property
    def block_bytes(self) -> int:
        return kv_block_bytes(self._kernels, self._layers, self.dtype)

    def allocate_cache(self, num_blocks: int) -> None:
        attentions = [self._kernels.attention(layer.attention_spec, num_blocks, self.dtype) for layer in self._layers]
        self._stack = self._kernels.stack(self._layers, attentions)

    def forward(self, tokens: Tensor, batch: PagedBatch, listener: Listener | None = None) -> Tensor:
        """[tokens] -> [tokens, hidden], before the final norm."""
        depth, states = len(self._layers), {0: self.embedding.embed(tokens)}
        for first, end in pairwise(sorted({0, *(listener.taps if listener else ()), depth})):
            states[end] = self._stack(states[first], batch, first, end)
        if listener is not None:
            listener.note([states[boundary] for boundary in listener.taps], batch)
        return states[depth]

    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        """Those that are not `wanted` may be anything."""
        return self.head(hidden, self.final_norm, None, wanted)

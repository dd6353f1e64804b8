"""One decoder for Llama, Mistral, Qwen2 and Qwen3, over the paged cache."""

from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor

from surefoot.engine.models.hidden_states import HiddenStateSink
from surefoot.engine.models.layers import LayerReader, Layers
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.kernels.base import Kernels
from surefoot.kernels.types import Masks, Norm, PagedBatch, Stack


class CachedStack(Stack, Protocol):
    block_bytes: int

    def allocate_cache(self, num_blocks: int) -> None: ...


class Decoder:
    """The cache is held in `dtype`, and so are the weights unless `as_int8`. Only the first `vocab_size` tokens are
    loaded, so logits past the tokenizer's end are never computed, let alone sampled. `layers` is given if those
    are spread over several ranks."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        vocab_size: int,
        context_length: int,
        as_int8: bool = False,
        layers: CachedStack | None = None,
    ) -> None:
        self.context_length = context_length
        self.dtype = dtype
        self.is_int8 = as_int8
        self.vocab_size = vocab_size
        shape = checkpoint.architecture
        self.width, self._depth = shape.hidden_size, len(shape.windows)
        reader = LayerReader(checkpoint, shape, kernels, dtype, context_length, as_int8)
        self.embedding = reader.token_table(checkpoint.embedding_weight()[:vocab_size])
        is_tied = checkpoint.head_is_embedding(vocab_size)
        self.head = self.embedding if is_tied else reader.token_table(checkpoint.head_weight()[:vocab_size])
        self._layers = layers or Layers(kernels, reader.all_layers(), dtype, kernels.stack)
        self.final_norm: Norm | None = reader.norm("model.norm", shape.hidden_size)
        checkpoint.check_all_read()

    @property
    def block_bytes(self) -> int:
        return self._layers.block_bytes

    def allocate_cache(self, num_blocks: int) -> None:
        self._layers.allocate_cache(num_blocks)

    def forward(self, tokens: Tensor, batch: PagedBatch, sink: HiddenStateSink | None = None) -> Tensor:
        """[tokens] -> [tokens, hidden], before the final norm."""
        depth, states = self._depth, {0: self.embedding.embed(tokens)}
        for first, end in pairwise(sorted({0, *(sink.taps if sink else ()), depth})):
            states[end] = self._layers(states[first], batch, first, end)
        if sink is not None:
            sink.write([states[boundary] for boundary in sink.taps], batch)
        return states[depth]

    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        """Those that are not `wanted` may be anything."""
        return self.head(hidden, self.final_norm, None, wanted)

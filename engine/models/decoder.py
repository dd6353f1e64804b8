"""Our own decoder, which runs every family in the registry: an embedding, the family's layers, and an lm_head."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from surefoot.engine.models.layers.reader import LayerReader
from surefoot.engine.models.layers.stack import LayerStack, LocalLayerStack
from surefoot.engine.models.weights.checkpoint import FINAL_NORM, Checkpoint
from surefoot.kernels.base import Kernels
from surefoot.kernels.quantization import QuantSpec
from surefoot.kernels.types import Masks, Norm, PagedBatch
from surefoot.spec_decode.types import HiddenStateSink


class Decoder:
    """A `LanguageModel` on the kernels alone.

    Only the first `vocab_size` rows of the embedding and the lm_head are loaded, so logits past the tokenizer's last
    token are never computed, let alone sampled. `stack` is given where the layers are spread over several ranks.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        vocab_size: int,
        context_length: int,
        quant: QuantSpec | None = None,
        stack: LayerStack | None = None,
    ) -> None:
        arch = checkpoint.architecture
        self.context_length = context_length
        self.vocab_size = vocab_size
        self.width = arch.hidden_size
        self.dtype = dtype
        self.quant = quant
        self._num_layers = arch.num_layers

        reader = LayerReader(checkpoint.weights, arch, kernels, dtype, quant, context_length)
        self.embedding = reader.vocab_layer(checkpoint.embedding_matrix()[:vocab_size])
        if checkpoint.ties_lm_head(vocab_size):
            self.lm_head = self.embedding
        else:
            self.lm_head = reader.vocab_layer(checkpoint.lm_head_matrix()[:vocab_size])
        self.stack = stack or LocalLayerStack(kernels, arch.read_layers(reader))
        self.final_norm: Norm | None = reader.norm(FINAL_NORM, arch.hidden_size)
        checkpoint.check_all_read()

    @property
    def block_bytes(self) -> int:
        return self.stack.block_bytes

    def allocate_cache(self, num_blocks: int) -> None:
        self.stack.allocate_cache(num_blocks)

    def forward(self, tokens: Tensor, batch: PagedBatch, sink: HiddenStateSink | None = None) -> Tensor:
        """[tokens] -> [tokens, hidden], before the final norm. The layers run in one call between aux hidden states."""
        aux_layers = () if sink is None else sink.aux_hidden_state_layers
        if self._num_layers in aux_layers:
            batch = replace(batch, wanted_rows=None)  # the sink wants every row
        entering = {0: self.embedding.embed(tokens)}  # the residual stream, by the layer that it enters
        for start, end in pairwise(sorted({0, *aux_layers, self._num_layers})):
            entering[end] = self.stack(entering[start], batch, start, end)
        if sink is not None:
            sink.write([entering[layer] for layer in aux_layers], batch)
        return entering[self._num_layers]

    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        return self.lm_head(hidden, self.final_norm, wanted=wanted)

"""Our own decoder, which runs every family in the registry: an embedding, the family's layers, and an lm_head."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from surefoot.engine.models.layers.cache import CacheUse
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.engine.models.layers.stack import LayerStack, LocalLayerStack
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import CacheCost, CacheSize, Restore
from surefoot.kernels.quantization import QuantSpec
from surefoot.kernels.types import Masks, Norm, PagedBatch
from surefoot.spec_decode.types import HiddenStateSink

_SUPPRESSED_LOGIT = -1e4  # far below any real one, and finite, so that a constraint can still demand such a token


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
        cache_use: CacheUse | None = None,
    ) -> None:
        arch = checkpoint.architecture
        self.context_length = context_length
        self.vocab_size = vocab_size
        self.width = arch.hidden_size
        self.dtype = dtype
        self.quant = quant
        self._num_layers = arch.num_layers
        self._kernels = kernels
        self._embedding_scale = torch.tensor(arch.embedding_scale, dtype=dtype).item()  # rounded, as in training
        self._logit_soft_cap = arch.logit_soft_cap
        suppressed = [token for token in checkpoint.suppressed_ids if 0 <= token < vocab_size]
        self._suppressed_ids = torch.tensor(suppressed, device=kernels.device) if suppressed else None

        reader = LayerReader(checkpoint.weights, arch, kernels, dtype, quant, context_length, cache_use)
        self.embedding = reader.vocab_layer(checkpoint.embedding_matrix()[:vocab_size])
        if checkpoint.ties_lm_head(vocab_size):
            self.lm_head = self.embedding
        else:
            self.lm_head = reader.vocab_layer(checkpoint.lm_head_matrix()[:vocab_size])
        self._layer_inputs = arch.read_layer_inputs(reader, vocab_size)
        self.stack = stack or LocalLayerStack(kernels, arch.read_layers(reader))
        self.final_norm: Norm | None = reader.norm(arch.final_norm_name, arch.hidden_size)
        checkpoint.check_all_read(is_sharded=stack is not None)

    @property
    def cache_cost(self) -> CacheCost:
        return self.stack.cache_cost

    def allocate_cache(self, size: CacheSize) -> None:
        self.stack.allocate_cache(size)

    def restore_states(self, restores: Sequence[Restore]) -> None:
        self.stack.restore_states(restores)

    def embed(self, tokens: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden], as the first layer takes them."""
        embedded = self.embedding.embed(tokens)
        return embedded if self._embedding_scale == 1 else embedded.mul_(self._embedding_scale)

    def forward(self, tokens: Tensor, batch: PagedBatch, sink: HiddenStateSink | None = None) -> Tensor:
        """[tokens] -> [tokens, hidden], before the final norm. The layers run in one call between aux hidden states."""
        aux_layers = () if sink is None else sink.aux_hidden_state_layers
        if self._num_layers in aux_layers:
            batch = replace(batch, wanted_rows=None)  # the sink wants every row
        embedded = self.embed(tokens)
        if self._layer_inputs is not None:
            batch = replace(batch, layer_inputs=self._layer_inputs(tokens, embedded))
        entering = {0: embedded}  # the residual stream, by the layer that it enters
        for start, end in pairwise(sorted({0, *aux_layers, self._num_layers})):
            entering[end] = self.stack(entering[start], batch, start, end)
        if sink is not None:
            sink.write([entering[layer] for layer in aux_layers], batch)
        return entering[self._num_layers]

    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        logits = self.lm_head(hidden, self.final_norm, wanted=wanted)
        if self._logit_soft_cap is not None:
            self._kernels.soft_cap(logits, self._logit_soft_cap)
        if self._suppressed_ids is not None:
            logits.index_fill_(1, self._suppressed_ids, _SUPPRESSED_LOGIT)
        return logits

"""The network that EAGLE and MTP heads share: a layer or two that draft one token a pass.

Row i pairs the feature of position i with token i + 1, and predicts token i + 2. A feature is one vector of the head's
width. At a confirmed position it is made from the target's aux hidden states, and past those it is the head's own
output for the row before.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.heads.checkpoint import HeadCheckpoint
from surefoot.engine.models.heads.vocabulary import DraftVocab, read_embedding, read_lm_head
from surefoot.engine.models.layers.base import DecoderLayer
from surefoot.engine.models.layers.cache import HiddenStateCacheSpec
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.engine.models.layers.stack import LocalLayerStack
from surefoot.kernels.paging import CacheCost, CacheSize
from surefoot.kernels.reference.layers import rms_norm
from surefoot.kernels.types import Masks, Norm, PagedBatch


class HeadParts(NamedTuple):
    """What sets one kind of head apart."""

    make_features: Callable[[Sequence[Tensor]], Tensor]  # from the target's aux hidden states
    make_input: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # embeddings, features -> the first input, residual
    layers: Sequence[DecoderLayer]
    final_norm: Norm | None  # before the lm_head
    feedback_norm: Norm | None  # on the output that stands in for the next feature


class FinalOutput:
    """Makes features that are the target's output, after its final norm."""

    def __init__(self, final_norm: Norm | None) -> None:
        self._norm = final_norm

    def __call__(self, hidden_states: Sequence[Tensor]) -> Tensor:
        return rms_norm(hidden_states[0], self._norm)


class FeatureHead:
    """A head with its KV cache. It is also the `HiddenStateSink` of the target's passes."""

    def __init__(
        self, checkpoint: HeadCheckpoint, target: LanguageModel, reader: LayerReader, parts: HeadParts
    ) -> None:
        self.aux_hidden_state_layers = checkpoint.aux_layers
        self.context_length = target.context_length  # the head's config gives only the length that it was trained at
        self.vocab_size = target.vocab_size
        self.width = checkpoint.architecture.hidden_size
        self._kernels = reader.kernels
        self._parts = parts
        # A residual stream has outliers past float16's range.
        feature_dtype = torch.bfloat16 if target.dtype == torch.float16 else target.dtype
        self._feature_cache_spec = HiddenStateCacheSpec(self.width, feature_dtype)
        self._stack = LocalLayerStack(reader.kernels, parts.layers)
        self._vocab = DraftVocab(checkpoint, target.vocab_size, reader.kernels.device)
        self.embedding = read_embedding(checkpoint, target, reader)
        self.lm_head = read_lm_head(checkpoint, target, reader, self._vocab)
        checkpoint.check_all_read()
        self.allocate_cache(CacheSize(0))

    @property
    def cache_cost(self) -> CacheCost:
        """A block has the head's KV, and the features of its positions."""
        return self._stack.cache_cost + self._feature_cache_spec.cost(self._kernels)

    def allocate_cache(self, size: CacheSize) -> None:
        self._feature_cache = self._feature_cache_spec.allocate(self._kernels, size)
        self._stack.allocate_cache(size)

    def write(self, aux_hidden_states: Sequence[Tensor], batch: PagedBatch) -> None:
        """Stores the feature of each position in a pass of the target."""
        self._feature_cache.write(self._parts.make_features(aux_hidden_states), batch)

    def features(self, batch: PagedBatch) -> Tensor:
        """[rows, width]: the features that `write` stored for these positions."""
        return self._feature_cache.read(batch)

    def forward(self, tokens: Tensor, features: Tensor, batch: PagedBatch) -> Tensor:
        """[rows], [rows, width] -> [rows, width]. The row at position i takes token i + 1 and the feature of i."""
        x, residual = self._parts.make_input(self.embedding.embed(tokens.contiguous()), features.contiguous())
        return self._stack(x, batch, 0, len(self._stack.layers), residual)

    def feedback(self, hidden: Tensor) -> Tensor:
        """Turns the head's output into the feature of the next position, which the target has not reached."""
        return rms_norm(hidden, self._parts.feedback_norm)

    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        """[rows, width] -> [rows, vocab_size], by the target's ids. Tokens that the head cannot draft get -inf."""
        draft_logits = self.lm_head(
            hidden.contiguous(), self._parts.final_norm, wanted=wanted if self._vocab.is_whole else None
        )
        return self._vocab.by_target_ids(draft_logits)

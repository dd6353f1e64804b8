"""What the engine needs of a language model, whether our own decoder or the transformers backend runs it."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from surefoot.kernels.paging import CacheCost, CacheSize, Restore
from surefoot.kernels.quantization import QuantSpec
from surefoot.kernels.types import Linear, Masks, Norm, PagedBatch
from surefoot.spec_decode.types import HiddenStateSink


class LanguageModel(Protocol):
    """A target or a draft model, with its KV cache."""

    context_length: int
    vocab_size: int
    width: int  # of the hidden states that `forward` returns
    dtype: torch.dtype  # of the KV cache, and of weights that are not quantized
    quant: QuantSpec | None  # what the weights were rounded to as they were loaded

    # A head may share these.
    embedding: Linear
    lm_head: Linear
    final_norm: Norm | None  # None if `forward` has already applied it

    @property
    def cache_cost(self) -> CacheCost:
        """What its caches take, over all layers."""

    def allocate_cache(self, size: CacheSize) -> None:
        """Replaces the caches with empty ones. This must come before the first pass."""

    def restore_states(self, restores: Sequence[Restore]) -> None:
        """Copies snapshots to slots' recurrent states."""

    def forward(self, tokens: Tensor, batch: PagedBatch, sink: HiddenStateSink | None = None) -> Tensor:
        """[tokens] -> [tokens, width]. Fills the KV cache, and gives `sink` the aux hidden states that it asks for."""

    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        """[rows, width] -> [rows, vocab_size]. Logits that are not in `wanted` may be anything."""

"""What the engine needs of a language model, whichever code runs it."""

from typing import Protocol

import torch
from torch import Tensor

from surefoot.engine.models.hidden_states import HiddenStateSink
from surefoot.kernels.types import Linear, Masks, Norm, PagedBatch


class LanguageModel(Protocol):
    context_length: int
    vocab_size: int
    width: int
    dtype: torch.dtype  # of the cache
    is_int8: bool
    # An EAGLE head may share these.
    embedding: Linear
    head: Linear
    final_norm: Norm | None  # None if `forward` has applied it

    @property
    def block_bytes(self) -> int: ...

    def allocate_cache(self, num_blocks: int) -> None: ...

    def forward(self, tokens: Tensor, batch: PagedBatch, sink: HiddenStateSink | None = None) -> Tensor:
        """[tokens] -> [tokens, width]"""

    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        """[rows, width] -> [rows, vocab_size]. Those that are not `wanted` may be anything."""

"""The interface for custom logits processors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Prefixes:
    """The tokens that come before each row of logits: the prompt, the reply so far, and then any draft tokens.

    The engine builds this, and passes it to a `LogitsProcessor`.
    """

    def __init__(self, table: Tensor, slots: Tensor, lengths: Tensor, prompt_lengths: Tensor) -> None:
        self._table = table  # [slots, positions] token ids
        self._slots = slots  # [rows]
        self.lengths = lengths
        """[rows] The number of tokens in each prefix, prompt included."""
        self.output_lengths = lengths - prompt_lengths
        """[rows] The number of tokens in each prefix that come after the prompt."""

    def last(self, count: int) -> Tensor:
        """Returns [rows, count]: the last tokens of each prefix, in order. A short prefix is left-padded with -1."""
        positions = self.lengths[:, None] + torch.arange(-count, 0, device=self.lengths.device)
        return torch.where(positions >= 0, self._table[self._slots[:, None], positions.clamp(min=0)], -1)

    def token_ids(self, row: int) -> Tensor:
        """Returns one row's whole prefix. Unlike the other members, on a GPU this synchronizes with the device."""
        return self._table[self._slots[row], : int(self.lengths[row])].clone()


class LogitsProcessor(Protocol):
    """Maps [rows, vocab] float32 logits to new logits. It may change them in place.

    One call may cover several sequences, and several positions of each. After a rejected draft, a position comes again
    with another prefix. So a row's result must depend only on its own logits and prefix: keep no state between calls.
    """

    def __call__(self, logits: Tensor, prefixes: Prefixes, /) -> Tensor: ...


@dataclass(frozen=True)
class TransformersProcessor:
    """Adapts a transformers-style `processor(input_ids, scores)` to `LogitsProcessor`, by calling it for each row."""

    processor: Callable[..., Tensor]

    def __call__(self, logits: Tensor, prefixes: Prefixes, /) -> Tensor:
        rows = [self.processor(prefixes.token_ids(row)[None], scores[None]) for row, scores in enumerate(logits)]
        return torch.cat(rows)

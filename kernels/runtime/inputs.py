"""The inputs of a forward pass: how the host describes them, and how the device builds them from its tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self, TypeVar

from torch import Tensor

from surefoot.kernels.base import Kernels
from surefoot.kernels.types import PagedBatch

T = TypeVar("T")

PAD_INDEX = -1
"""The `seq_idx` of padding."""


class BatchShape(NamedTuple):
    """The shape of a forward pass. A CUDA graph serves all passes of one shape."""

    query_bounds: tuple[int, ...]  # upper bounds on each sequence's rows
    num_rows: int  # those of all sequences, plus any padding
    context_bound: int  # above every position

    @classmethod
    def exact(cls, query_lens: Sequence[int], context_bound: int) -> Self:
        """The shape with no padding."""
        return cls(tuple(query_lens), sum(query_lens), context_bound)


class PaddedBatch(NamedTuple):
    """The sequences of one pass, on the host. Real sequences come first, then padding.

    A sequence of padding has one row if every sequence has, and otherwise none.
    """

    seq_indices: Sequence[int]  # into the step's batch, or PAD_INDEX
    slots: Sequence[int]
    query_lens: Sequence[int]
    shape: BatchShape
    eager: bool  # whether it runs outside CUDA graphs, and so has no padding

    @property
    def query_start(self) -> list[int]:
        """Each sequence's first row, then the end of the last."""
        return [0, *accumulate(self.query_lens)]

    def rows(self) -> list[tuple[int, int]]:
        """Returns (seq_idx, offset within the sequence's rows) for every row, padding included."""
        pairs = zip(self.seq_indices, self.query_lens, strict=True)
        rows = [(seq_idx, offset) for seq_idx, query_len in pairs for offset in range(query_len)]
        return rows + [(PAD_INDEX, 0)] * (self.shape.num_rows - len(rows))

    def pad(self, values: Sequence[T], fill: T) -> list[T]:
        """Extends a list that has a value for each real sequence to cover the padding."""
        return [*values, *[fill] * (len(self.slots) - len(values))]


@dataclass(frozen=True)
class InputBuilder:
    """Builds a pass's token ids and `PagedBatch` on the device, where the true lengths are.

    Padding rows take the last slot of both tables, so their KV goes to a block that no sequence has.
    """

    kernels: Kernels
    tokens: Tensor  # [slots, positions]
    block_table: Tensor  # [slots, blocks]

    def __call__(
        self, shape: BatchShape, slots: Tensor, query_start: Tensor, starts: Tensor, lookahead: int = 0
    ) -> tuple[Tensor, PagedBatch]:
        """Sequence i begins at position `starts[i]`. Each row takes the token `lookahead` past its position."""
        tokens, positions, row_slots = self.kernels.prepare_inputs(
            self.tokens, slots, starts, query_start, shape.num_rows, lookahead
        )
        batch = PagedBatch(positions, row_slots, query_start, self.block_table, shape.query_bounds, shape.context_bound)
        return tokens, batch

"""Makes the inputs of a forward pass from the device's tables."""

from dataclasses import dataclass

from torch import Tensor

from surefoot.kernels.base import Kernels
from surefoot.kernels.runtime.launcher import BatchShape
from surefoot.kernels.types import PagedBatch


@dataclass(frozen=True)
class InputBuilder:
    """The last slot of both tables is spare. Padding goes there, and so to a block that no sequence has."""

    kernels: Kernels
    tokens: Tensor  # [slots, positions]
    block_table: Tensor  # [slots, blocks]

    def __call__(
        self, frame: BatchShape, slots: Tensor, starts: Tensor, query_start: Tensor, lookahead: int = 0
    ) -> tuple[Tensor, PagedBatch]:
        tokens, positions, row_slots = self.kernels.prepare_inputs(
            self.tokens, slots, starts, query_start, frame.rows, lookahead
        )
        return tokens, PagedBatch(
            positions, row_slots, query_start, self.block_table, frame.bounds, frame.context_bound
        )

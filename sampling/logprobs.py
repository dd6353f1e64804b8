"""Log-probabilities of chosen tokens, and the likeliest tokens beside them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from surefoot.kernels.base import Kernels
from surefoot.kernels.runtime.memory import Download

Ranked = tuple[int, float, int]
"""A token id, its log-probability, and its rank from 1."""


ROWS_AT_ONCE = 32  # ranking takes several int64 copies of its rows


def _rank(kernels: Kernels, scores: Tensor, chosen: Tensor, top_count: int) -> tuple[Tensor, Tensor, Tensor]:
    # One integer that orders by score and then by id. No two are equal, so topk has no ties to settle.
    bits = (scores + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    order = ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() << 32) - torch.arange(scores.shape[1], device=scores.device)
    ids = torch.cat([chosen[:, None], order.topk(top_count).indices], dim=1)
    return ids, kernels.log_softmax(scores).gather(1, ids), (order >= order.gather(1, chosen[:, None])).sum(1)


class RankedRows:
    """Ranks [rows, vocab] scores on the device, for the host to read later. Ties go to the lower id."""

    def __init__(self, kernels: Kernels, scores: Tensor, chosen: Tensor, top_count: int) -> None:
        slices = zip(scores.split(ROWS_AT_ONCE), chosen.split(ROWS_AT_ONCE), strict=True)
        parts = [_rank(kernels, some, theirs, top_count) for some, theirs in slices]
        self._ids, self._logprobs, self._ranks = (Download(torch.cat(column)) for column in zip(*parts, strict=True))

    def __len__(self) -> int:
        return len(self._ranks.result())

    def row(self, row: int, top_count: int) -> Iterator[Ranked]:
        """The chosen token, then those of the `top_count` likeliest that could have been chosen."""
        ids, logprobs = (part.result()[row, : top_count + 1].tolist() for part in (self._ids, self._logprobs))
        yield ids[0], logprobs[0], int(self._ranks.result()[row])
        for rank in range(1, len(ids)):
            if logprobs[rank] > -math.inf:
                yield ids[rank], logprobs[rank], rank

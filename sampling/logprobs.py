"""Log-probabilities and ranks of the chosen tokens, and of the top tokens at their positions."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from surefoot.kernels.base import Kernels
from surefoot.kernels.runtime.transfer import Download

RankedToken = tuple[int, float, int]
"""A token id, its log-probability, and its rank, which is 1 for the likeliest."""

ROWS_AT_ONCE = 32  # bounds memory, since ranking makes several int64 copies of its rows


class RankedLogprobs:
    """Ranks [rows, vocab] float32 scores on the device, and starts copying the results to the host.

    `chosen` has one token id for each row. Ties go to the lower id.
    """

    def __init__(self, kernels: Kernels, scores: Tensor, chosen: Tensor, top_count: int) -> None:
        chunks = zip(scores.split(ROWS_AT_ONCE), chosen.split(ROWS_AT_ONCE), strict=True)
        results = [_rank(kernels, chunk_scores, chunk_chosen, top_count) for chunk_scores, chunk_chosen in chunks]
        token_ids, logprobs, chosen_ranks = zip(*results, strict=True)
        self._token_ids = Download(torch.cat(token_ids))
        self._logprobs = Download(torch.cat(logprobs))
        self._chosen_ranks = Download(torch.cat(chosen_ranks))

    def __len__(self) -> int:
        return len(self._chosen_ranks.result())

    def row(self, row: int, top_count: int) -> Iterator[RankedToken]:
        """Yields the chosen token, then the `top_count` likeliest, leaving out any of probability zero.

        Waits for the copy to the host.
        """
        token_ids = self._token_ids.result()[row, : top_count + 1].tolist()
        logprobs = self._logprobs.result()[row, : top_count + 1].tolist()
        yield token_ids[0], logprobs[0], int(self._chosen_ranks.result()[row])
        for rank in range(1, len(token_ids)):
            if logprobs[rank] > -math.inf:
                yield token_ids[rank], logprobs[rank], rank


def _rank(kernels: Kernels, scores: Tensor, chosen: Tensor, top_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns token ids and their logprobs, as [rows, 1 + top_count] with the chosen token first, and its rank."""
    keys = _sort_keys(scores)
    token_ids = torch.cat([chosen[:, None], keys.topk(top_count).indices], dim=1)
    logprobs = kernels.log_softmax(scores).gather(1, token_ids)
    chosen_ranks = (keys >= keys.gather(1, chosen[:, None])).sum(1)
    return token_ids, logprobs, chosen_ranks


def _sort_keys(scores: Tensor) -> Tensor:
    """Returns int64 keys that order tokens by score, and then by lower id. No two are equal, so topk meets no ties."""
    bits = (scores + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    # Flipping all but the sign bit of a negative float makes the integers sort as the floats do.
    ordered_bits = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return (ordered_bits.long() << 32) - torch.arange(scores.shape[1], device=scores.device)

"""The shapes that passes are padded to. They are few, so that all their CUDA graphs can be captured at start."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from surefoot.kernels.runtime.inputs import BatchShape

# Small passes are bound by reading the weights, so their padding is free. Past the last size, a pass takes the device
# longer than it takes the host to launch without a graph.
_ROW_BUCKETS = (1, 2, 4, 8, 16, *range(32, 256, 32), *range(256, 512, 64), *range(512, 1025, 128))


class ShapeBuckets:
    """A pass's shape is its rows, rounded up to a bucket, and its kind: decoding, verifying drafts, or prefill."""

    def __init__(self, max_num_seqs: int, max_num_rows: int, max_draft_len: int, context_length: int) -> None:
        self._max_num_seqs = max_num_seqs
        self._max_num_rows = max_num_rows
        self._max_verify_len = 1 + max_draft_len
        self._context_length = context_length
        largest = min(max_num_rows, _ROW_BUCKETS[-1])
        self._buckets = [*(rows for rows in _ROW_BUCKETS if rows < largest), largest]

    def shape(self, query_lens: Sequence[int]) -> BatchShape | None:
        """The shape for a pass with these rows for each sequence. None if it is larger than every bucket."""
        index = bisect_left(self._buckets, sum(query_lens))
        if index == len(self._buckets):
            return None
        num_rows = self._buckets[index]
        num_seqs = min(num_rows, self._max_num_seqs)
        longest = max(query_lens)
        if longest == 1:
            return BatchShape((1,) * num_seqs, num_seqs, self._context_length)
        query_bound = self._max_verify_len if longest <= self._max_verify_len else num_rows
        return BatchShape((query_bound,) * num_seqs, num_rows, self._context_length)

    def examples(self, max_query_len: int) -> Iterator[list[int]]:
        """Yields the query lengths of a pass of each shape, the largest first, after one of the most rows allowed.

        No sequence has more than `max_query_len` rows.
        """
        query_bounds = {min(bound, max_query_len) for bound in (1, self._max_verify_len, max_query_len)}
        seen = set()
        for num_rows in [self._max_num_rows, *reversed(self._buckets)]:
            for bound in sorted(query_bounds, reverse=True):
                starts = range(0, num_rows, bound)[: self._max_num_seqs]
                query_lens = [min(bound, num_rows - start) for start in starts]
                shape = self.shape(query_lens) or tuple(query_lens)
                if shape not in seen:
                    seen.add(shape)
                    yield query_lens

"""The tokens that start with a space, indexed by what follows it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class SpacedTokens(NamedTuple):
    """Three arrays with an entry for each such token. Its rest is its text after the space."""

    ids: NDArray[np.int64]
    heads: NDArray[np.int64]  # the longest token that the rest starts with, or -1 if there is none
    is_whole: NDArray[np.bool_]  # whether that token is all of the rest

    @classmethod
    def of(cls, token_bytes: Sequence[bytes], token_ids: Mapping[bytes, int]) -> Self:
        ids = [token for token, raw in enumerate(token_bytes) if raw.startswith(b" ")]
        heads = []
        is_whole = []
        for token in ids:
            rest = token_bytes[token][1:]
            starts = (rest[:end] for end in range(len(rest), 0, -1))
            heads.append(next((token_ids[start] for start in starts if start in token_ids), -1))
            is_whole.append(rest in token_ids)
        return cls(np.array(ids, np.int64), np.array(heads, np.int64), np.array(is_whole, np.bool_))

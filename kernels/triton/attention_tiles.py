"""Chooses attention's tile shapes, and which sequences take each.

A row is a token and one of the query heads that share a KV head. A tile is some rows of one sequence.
"""

from typing import NamedTuple

import torch

from surefoot.kernels.triton.launch import tile_size

_ANY_LENGTH = 2**31 - 1
_MAX_SHORT_QUERY = 32  # tokens; above the usual longest draft, so that a pass without prefill needs one launch
_KEY_TILE_BYTES = 16 << 10  # two tiles each of keys and values must fit in the 99 KB of a small GPU's shared memory


class Tiling(NamedTuple):
    """A tile shape, for the sequences that have from `min_tokens` to `max_tokens` tokens in a pass."""

    rows: int
    keys: int
    num_warps: int
    min_tokens: int = 1
    max_tokens: int = _ANY_LENGTH
    # A sequence's keys are split until the pass has about this many programs, or never if it is 0. The default is a
    # few for each multiprocessor of a large GPU.
    target_programs: int = 512
    min_keys_per_split: int = 128  # fewer would not repay the writing and merging of a partial result
    is_pipelined: bool = True  # whether there is room to copy keys and values ahead of the arithmetic


def choose_tilings(
    group: int, head_dim: int, dtype: torch.dtype, query_bound: int, batch_invariant: bool
) -> tuple[Tiling, ...]:
    """The tilings that together cover sequences of up to `query_bound` tokens, with `group` rows for each token.

    A bound of 1 and the largest bound between them meet every tile shape that any other bound does.
    """
    key_bytes = tile_size(head_dim) * dtype.itemsize
    keys = tile_size(_KEY_TILE_BYTES // key_bytes, 16, 64)
    if dtype == torch.float32 or head_dim > 256:  # larger tiles would spill registers
        tiling = Tiling(rows=16, keys=min(keys, 32), num_warps=8, is_pipelined=keys * key_bytes <= _KEY_TILE_BYTES)
        return (tiling._replace(target_programs=0) if batch_invariant else tiling,)
    is_wide = head_dim > 128
    if batch_invariant:  # another tile shape, or a split, would change the order of a row's sums
        return (Tiling(rows=16 if is_wide else 64, keys=keys, num_warps=4, target_programs=0),)

    rows = 16 if is_wide or query_bound * group <= 16 else 32
    short = Tiling(rows, keys, num_warps=4, max_tokens=_MAX_SHORT_QUERY)
    if query_bound <= _MAX_SHORT_QUERY:
        return (short,)
    prefill = Tiling(
        rows=32 if is_wide else 128,
        keys=keys,
        num_warps=8,
        min_tokens=_MAX_SHORT_QUERY + 1,
        target_programs=256,
        min_keys_per_split=1024,
    )
    return short, prefill

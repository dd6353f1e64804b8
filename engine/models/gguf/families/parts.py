"""Names a stored tensor of a layer, and says which piece of one holds a tensor of the model."""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

_LAYER_TENSOR = re.compile(r"blk\.(0|[1-9][0-9]{0,5})\.([\w.]+?)(\.weight|\.bias|\.scale|)")


class LayerTensor(NamedTuple):
    """A stored name such as blk.3.attn_q.weight, taken apart."""

    name: str
    layer: int
    kind: str  # attn_q
    suffix: str  # .weight, or empty

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """None for a tensor outside the layers."""
        match = _LAYER_TENSOR.fullmatch(name)
        return cls(name, int(match[1]), match[2], match[3]) if match else None


class Part(NamedTuple):
    """One of the model's tensors, as rows of a stored one."""

    stored_name: str
    rows: slice | NDArray[np.int64] | None = None  # all of them, in their order, if None
    expert: int | None = None  # whose rows they are, where the stored tensor stacks a layer's experts


def consecutive_rows(sizes: Mapping[str, int]) -> dict[str, slice]:
    """The rows of matrices of these sizes that lie end to end."""
    rows = {}
    start = 0
    for name, size in sizes.items():
        rows[name] = slice(start, start + size)
        start += size
    return rows

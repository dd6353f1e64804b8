"""Allocates large buffers, and reports a GPU that has run out of memory."""

import contextlib
import math
import mmap
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from surefoot.errors import SurefootError

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocates zeros. On a CPU they are a fresh mapping, so a page takes no memory until it is touched."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size == 0:
        return torch.zeros(tuple(shape), dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(tuple(shape))


def weight_buffer(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocates zeros on the host, in huge pages where the system has them.

    Huge pages are far quicker to fault in, and a pass over the weights misses the TLB less often.
    """
    size = math.prod(shape) * dtype.itemsize
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, access=mmap.ACCESS_COPY)
    raw = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -raw.data_ptr() % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return raw[start : start + size].view(dtype).view(tuple(shape))


class WeightArena:
    """Cuts many small buffers from a few of `weight_buffer`'s. A mapping for each expert would pass Linux's limit."""

    def __init__(self, expected_count: int) -> None:
        self._expected_count = expected_count
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, num_bytes: int) -> Tensor:
        """Zeros, aligned to a cache line. The buffers that are still expected are taken to be of this size too."""
        size = num_bytes + -num_bytes % _CACHE_LINE
        if size > len(self._free):
            self._free = weight_buffer((size * max(1, self._expected_count),), torch.uint8)
        self._expected_count -= 1
        buffer, self._free = self._free.tensor_split([size])
        return buffer


@contextlib.contextmanager
def out_of_memory_as(error_type: type[SurefootError], when: str, advice: str) -> Iterator[None]:
    """Turns torch's OutOfMemoryError into an error that says what to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise error_type(f"the GPU ran out of memory {when}; {advice}") from error

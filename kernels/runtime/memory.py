"""Allocates large buffers, and reports a GPU that has run out of memory."""

import contextlib
import math
import mmap
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from surefoot.errors import SurefootError

_HUGE_PAGE = 2 << 20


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


@contextlib.contextmanager
def out_of_memory_as(error_type: type[SurefootError], when: str, advice: str) -> Iterator[None]:
    """Turns torch's OutOfMemoryError into an error that says what to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise error_type(f"the GPU ran out of memory {when}; {advice}") from error

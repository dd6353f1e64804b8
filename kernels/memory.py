"""Large buffers that cost memory only where they are written, copies between host and device, and their timing."""

import contextlib
import math
import mmap
import time
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros. On a CPU they are a fresh mapping, so the system supplies each page when it is first touched."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size == 0:
        return torch.zeros(tuple(shape), dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(tuple(shape))


def weight_buffer(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Host memory that will all be written, in huge pages where the system has them: they are far quicker to fault
    in, and a pass over the weights misses the TLB less."""
    size = math.prod(shape) * dtype.itemsize
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, access=mmap.ACCESS_COPY)
    raw = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -raw.data_ptr() % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return raw[start : start + size].view(dtype).view(tuple(shape))


def upload(values: Sequence[object] | Tensor, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Host values on the device, without waiting for the work that is queued there."""
    host = values if isinstance(values, Tensor) else torch.tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


class Download:
    """A copy to the host that starts now and is waited for in `result`."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def result(self) -> Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host


def is_free_to_read(device: torch.device) -> bool:
    """Whether the host can look at a result without waiting for queued work."""
    return device.type == "cpu"


class Stopwatch:
    """Times the device's work from now until `stop`, without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._started, self.host_seconds = device, time.perf_counter(), 0.0
        self._events: list[torch.cuda.Event] = []
        self._mark()

    def _mark(self) -> None:
        if self._device.type == "cuda":
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record(torch.cuda.current_stream(self._device))

    def stop(self) -> Self:
        self._mark()
        self.host_seconds = time.perf_counter() - self._started
        return self

    @property
    def has_stopped(self) -> bool:
        return not self._events or bool(self._events[-1].query())

    @property
    def seconds(self) -> float:
        if not self._events:
            return self.host_seconds
        self._events[1].synchronize()
        return float(self._events[0].elapsed_time(self._events[1])) / 1000

"""Large buffers that cost memory only where they are written, copies between host and device, and their timing."""

import contextlib
import functools
import math
import mmap
import time
from collections.abc import Iterator, Sequence
from typing import Self

import torch
from torch import Tensor

from surefoot.errors import SurefootError

_HUGE_PAGE = 2 << 20


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros. On a CPU they are a fresh mapping, so the system supplies each page when it is first touched."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size == 0:
        return torch.zeros(tuple(shape), dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(tuple(shape))


def weight_buffer(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros on the host that will all be written, in huge pages where the system has them: they are far quicker to
    fault in, and a pass over the weights misses the TLB less."""
    size = math.prod(shape) * dtype.itemsize
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, access=mmap.ACCESS_COPY)
    raw = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -raw.data_ptr() % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return raw[start : start + size].view(dtype).view(tuple(shape))


def pinned_for(device: torch.device, tensor: Tensor) -> Tensor:
    """A copy to a GPU is asynchronous only from pinned memory. torch reuses such a buffer once its copy is done."""
    return tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor


def upload(values: Sequence[object] | Tensor, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Host values on the device, without waiting for the work that is queued there."""
    host = values if isinstance(values, Tensor) else torch.tensor(values, dtype=dtype)
    return host if device.type == "cpu" else pinned_for(device, host).to(device, non_blocking=True)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Download:
    """A copy to the host that starts now and is waited for in `result`. From a GPU it goes to pinned memory on a
    stream of its own, beside the work that is queued next, so the tensor must not be written again."""

    def __init__(self, tensor: Tensor) -> None:
        self._host, self._arrived = tensor, None
        if tensor.is_cuda:
            stream = _copy_stream(tensor.device)
            stream.wait_stream(torch.cuda.current_stream(tensor.device))
            with torch.cuda.stream(stream):
                self._host = tensor.to("cpu", non_blocking=True)
            tensor.record_stream(stream)
            self._arrived = stream.record_event()

    def result(self) -> Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host


def made_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton and CUDA graphs use the current GPU, whichever one the tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def short_of_memory(kind: type[SurefootError], when: str, mend: str) -> Iterator[None]:
    """Turns the device's running out of memory into an error that says what to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise kind(f"the GPU ran out of memory {when}; {mend}") from error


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

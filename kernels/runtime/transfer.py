"""Copies between the host and the device that do not wait for the device's queued work."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def _pinned_for(device: torch.device, tensor: Tensor) -> Tensor:
    """Pins a host tensor that is bound for a GPU, since only a copy from pinned memory is asynchronous.

    torch reuses the pinned buffer once its copy is done.
    """
    return tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor


def int_tensor(values: Sequence[object]) -> Tensor:
    """Makes an int64 tensor on the host. For a long list, numpy is several times as fast as `torch.tensor`."""
    return torch.from_numpy(np.array(values, np.int64))


def upload(values: Sequence[object] | Tensor, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copies host values to the device."""
    if isinstance(values, Tensor):
        host = values
    else:
        host = int_tensor(values) if dtype == torch.int64 else torch.tensor(values, dtype=dtype)
    return host if device.type == "cpu" else _pinned_for(device, host).to(device, non_blocking=True)


def upload_into(buffer: Tensor, value: Tensor) -> None:
    """Copies a host tensor to the first rows of a buffer on the device."""
    rows = buffer[: len(value)]
    staged = rows if buffer.is_cpu else torch.empty(value.shape, dtype=value.dtype, pin_memory=buffer.is_cuda)
    # Not torch's copy: its threads go on spinning afterwards, on the cores that the next masks need.
    np.copyto(staged.numpy(), value.numpy())
    if staged is not rows:
        rows.copy_(staged, non_blocking=True)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def write_entries(table: Tensor, entries: Sequence[int]) -> None:
    """Writes to a table of two dimensions on the device. `entries` has the row, the column and the value of each."""
    if entries:
        rows, columns, values = upload(entries, table.device).view(-1, 3).unbind(1)
        table[rows, columns] = values


class Download:
    """A copy to the host that starts now and is waited for in `result`.

    On a GPU it runs on its own stream, beside the work that is queued next. So the tensor must not be written again.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor
        self._arrived = None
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

"""Selects the current GPU, and times the work on a device."""

import contextlib
import time
from typing import Self

import torch


def use_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes a GPU the current one. Triton and CUDA graphs use the current GPU, whichever one the tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Stopwatch:
    """Times the device's work from now until `stop`. Only reading `seconds` waits for that work."""

    def __init__(self, device: torch.device) -> None:
        self.host_seconds = 0.0
        self._device = device
        self._start_time = time.perf_counter()
        self._events: list[torch.cuda.Event] = []
        self._record_event()

    def stop(self) -> Self:
        self._record_event()
        self.host_seconds = time.perf_counter() - self._start_time
        return self

    @property
    def seconds(self) -> float:
        if not self._events:
            return self.host_seconds
        start, end = self._events
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def _record_event(self) -> None:
        if self._device.type == "cuda":
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record(torch.cuda.current_stream(self._device))

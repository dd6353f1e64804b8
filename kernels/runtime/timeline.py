"""Keeps account of where a step's time goes: the device's work, the host's own work, and the host's waits."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from surefoot.kernels.runtime.device import Stopwatch
from surefoot.kernels.runtime.transfer import Download

T = TypeVar("T")


class Span(Protocol):
    """A piece of the device's work."""

    @property
    def seconds(self) -> float:
        """How long it took. Reading this waits until it is done."""


class Timeline:
    """The clocks of one engine. Stages and reads go through it, so a benchmark can put a modelled one in its place."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.overlaps_host = device.type != "cpu"
        """Whether the device works while the host goes on. If so, reading a result stalls them both."""
        self.num_reads = 0
        self.log: list[Span] | None = None
        """If a benchmark sets this to a list, all the device's work is appended to it."""
        self._blocked_seconds = 0.0
        self._spans: list[Span] = []

    def now(self) -> float:
        return time.perf_counter()

    def host_clock(self) -> float:
        """A clock that stands still while the host waits for the device, or on a CPU does the device's work."""
        return self.now() - self._blocked_seconds

    def run(self, work: Callable[[], T]) -> T:
        """Launches work on the device, and times it."""
        stopwatch = Stopwatch(self.device)
        result = work()
        self._keep(stopwatch.stop())
        if not self.overlaps_host:
            self._blocked_seconds += stopwatch.host_seconds
        return result

    def lap(self) -> list[Span]:
        """Returns the work that was launched since the last lap."""
        spans = self._spans
        self._spans = []
        return spans

    def wait_for(self, spans: Sequence[Span]) -> float:
        """Waits until some work is done, and returns how long the device took over it."""
        started = self.now()
        seconds = sum(span.seconds for span in spans)
        self._blocked_seconds += self.now() - started
        return seconds

    def download(self, tensor: Tensor) -> Download:
        return Download(tensor)

    def read(self, download: Download) -> Tensor:
        """Waits for a download."""
        started = self.now()
        tensor = download.result()
        self._blocked_seconds += self.now() - started
        self.num_reads += 1
        return tensor

    def _keep(self, span: Span) -> None:
        self._spans.append(span)
        if self.log is not None:
            self.log.append(span)

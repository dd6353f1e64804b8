"""Times the drafter's passes for the tuner."""

from typing import NamedTuple

from surefoot.kernels.runtime.device import Stopwatch
from surefoot.sampling.device_state import DeviceState
from surefoot.spec_decode.types import PassSize


class TimedPasses(NamedTuple):
    """Passes that were launched together, as in one CUDA graph, and so have one timing."""

    sizes: list[PassSize]
    stopwatch: Stopwatch


class PassTimer:
    """Collects the timings of one step's drafter passes, without making the launcher flush early."""

    def __init__(self, device_state: DeviceState) -> None:
        self.timings: list[TimedPasses] = []
        self._device_state = device_state
        self._running: TimedPasses | None = None

    def start(self) -> None:
        """Starts a timing, unless one is still running because its passes are queued."""
        if self._running is None:
            self._running = TimedPasses([], Stopwatch(self._device_state.device))

    def add(self, size: PassSize) -> None:
        assert self._running is not None
        self._running.sizes.append(size)

    def stop_if_launched(self) -> None:
        if self._running is not None and self._device_state.launcher.is_idle:
            self._running.stopwatch.stop()
            self.timings.append(self._running)
            self._running = None

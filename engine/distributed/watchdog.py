"""Notices, on rank 0, that a wait for the other ranks will not end.

On a CPU, rank 0 waits inside a collective. On a GPU a collective is only queued, and rank 0 blocks later, wherever it
next reads from the device. So a wait lasts until the device has done the work that was queued during it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from surefoot.kernels.runtime.device import use_device

_POLL_SECONDS = 1


class _Wait(NamedTuple):
    limit_seconds: float
    has_ended: Callable[[], bool]


class Watchdog:
    """Times rank 0's latest wait. The device works in order, so that one cannot end before the earlier ones."""

    def __init__(self, device: torch.device, count_collectives: Callable[[], int]) -> None:
        self._device = device
        self._count_collectives = count_collectives
        self._wait: _Wait | None = None

    @contextlib.contextmanager
    def watching(self, limit_seconds: float) -> Iterator[None]:
        """Marks a block that depends on the other ranks. Each collective in it starts the time again."""
        self._wait = _Wait(limit_seconds, has_ended=lambda: False)
        try:
            yield
        except BaseException:
            self._wait = None
            raise
        self._wait = _Wait(limit_seconds, has_ended=_mark_queued_work(self._device))

    def wait_for_timeout(self, cancelled: threading.Event) -> float | None:
        """Blocks until a wait has passed its limit, and returns that limit. Returns None once `cancelled` is set.

        It counts polls rather than reading a clock, so time for which rank 0 itself was suspended does not count.
        """
        last_progress = None
        ended_wait = None
        stalled_seconds = 0.0
        while not cancelled.wait(_POLL_SECONDS):
            wait = self._wait
            progress = (wait, self._count_collectives())
            stalled_seconds = stalled_seconds + _POLL_SECONDS if progress == last_progress else 0
            last_progress = progress
            if wait is None or wait is ended_wait or stalled_seconds < wait.limit_seconds:
                continue
            if not wait.has_ended():
                return wait.limit_seconds
            ended_wait = wait
        return None


def _mark_queued_work(device: torch.device) -> Callable[[], bool]:
    """Returns a function that tells, in any thread, whether the device has done all that is queued on it now."""
    if device.type != "cuda":
        return lambda: True
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device))

    def is_done() -> bool:
        try:
            with use_device(device):
                return bool(event.query())
        except RuntimeError:  # a CUDA error ends the work too, and the engine's own thread reports it
            return True

    return is_done

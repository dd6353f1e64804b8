"""The clock of a modelled H100, which runs a model of Llama 3 8B's shape in bfloat16."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot.kernels.runtime.cuda_graphs import Replay
from surefoot.kernels.runtime.timeline import T, Timeline
from surefoot.kernels.runtime.transfer import Download

_US = 1e-6
_REPLAY_HOST_SECONDS = 40 * _US  # for the driver: a copy of the inputs, two events, and the graph
_READ_SECONDS = 30 * _US  # from the end of the device's work until the host has its result
_STAGE_SECONDS = 30 * _US  # on the device, for any stage's small kernels
_EAGER_STAGE_HOST_SECONDS = 500 * _US  # for launching those one by one


class Cost(NamedTuple):
    """The cost of an op that reads its weights or does its arithmetic, whichever takes longer."""

    weights: float
    arithmetic_per_row: float
    fixed: float
    traffic_per_row: float
    per_cached_token: float = 0.0
    eager_host: float = 0.0  # for launching it without a graph

    def seconds(self, num_rows: int, num_cached_tokens: int) -> float:
        roofline = max(self.weights, self.arithmetic_per_row * num_rows)
        return roofline + self.fixed + self.traffic_per_row * num_rows + self.per_cached_token * num_cached_tokens


# Weights are read at 2.75 TB/s and the KV cache at 2 TB/s, and arithmetic runs at 680 TFLOP/s.
TARGET_LAYERS = Cost(5080 * _US, 20.5 * _US, 560 * _US, 4 * _US, 0.0655 * _US, eager_host=7000 * _US)
TARGET_LOGITS = Cost(380 * _US, 1.54 * _US, 70 * _US, 2.5 * _US)  # with the masks' copy, the pipeline and the verifier
HEAD_LAYER = Cost(180 * _US, 0.72 * _US, 60 * _US, 0.13 * _US, 0.002 * _US, eager_host=300 * _US)
HEAD_LOGITS = Cost(95 * _US, 0.38 * _US, 105 * _US, 2.5 * _US)
# A DSpark head of five layers, on the target's lm_head. It makes its context within the target's pass.
DSPARK_CONTEXT = Cost(92 * _US, 0.37 * _US, 40 * _US, 0.13 * _US, eager_host=300 * _US)
DSPARK_LAYERS = Cost(795 * _US, 3.2 * _US, 130 * _US, 0.63 * _US, 0.010 * _US, eager_host=1400 * _US)
DSPARK_LOGITS = Cost(380 * _US, 1.54 * _US, 10 * _US, 0.8 * _US)
DSPARK_DRAW = Cost(24 * _US, 0.1 * _US, 115 * _US, 2.9 * _US)  # the Markov head and the pipeline


class _Span:
    def __init__(self, timeline: "ModelledTimeline", seconds: float, end: float) -> None:
        self._timeline = timeline
        self._seconds = seconds
        self._end = end

    @property
    def seconds(self) -> float:
        self._timeline.wait_until(self._end)
        return self._seconds


class _Download(Download):
    def __init__(self, timeline: "ModelledTimeline", tensor: Tensor, arrival: float) -> None:
        super().__init__(tensor)
        self._timeline = timeline
        self._arrival = arrival

    def result(self) -> Tensor:
        self._timeline.wait_until(self._arrival)
        return super().result()


class ModelledTimeline(Timeline):
    """Runs with the real clock while the host works, stops while the CPU stands in for the device, and skips waits."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.overlaps_host = True
        self._offset = 0.0  # from the real clock
        self._busy_until = 0.0
        self._device_seconds = 0.0  # of the stage that is running
        self._eager_host_seconds = 0.0
        self._is_replay = False

    def now(self) -> float:
        return time.perf_counter() + self._offset

    def wait_until(self, moment: float) -> None:
        self._offset += max(0, moment - self.now())

    def charge(self, cost: Cost, num_rows: int, num_cached_tokens: int = 0) -> None:
        """Adds an op to the stage that is running."""
        self._device_seconds += cost.seconds(num_rows, num_cached_tokens)
        self._eager_host_seconds += cost.eager_host

    def capture(self, function: Callable[[], Any]) -> Replay:
        """A `Capture`. Each replay runs the stage anew."""

        def replay() -> Any:
            self._is_replay = True
            return function()

        return replay

    def run(self, work: Callable[[], T]) -> T:
        launched = self.now()
        self._device_seconds = _STAGE_SECONDS
        self._eager_host_seconds = _EAGER_STAGE_HOST_SECONDS
        self._is_replay = False
        result = work()
        host_done = launched + (_REPLAY_HOST_SECONDS if self._is_replay else self._eager_host_seconds)
        start = max(self._busy_until, host_done if self._is_replay else launched)
        self._busy_until = max(start + self._device_seconds, host_done)
        self._keep(_Span(self, self._busy_until - start, self._busy_until))
        self._offset = host_done - time.perf_counter()
        return result

    def download(self, tensor: Tensor) -> Download:
        return _Download(self, tensor, max(self._busy_until, self.now()) + _READ_SECONDS)

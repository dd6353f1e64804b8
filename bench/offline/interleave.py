"""Runs the same requests on several engines, which take turns so briefly that all meet the same machine."""

import time
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import torch

from surefoot import LLM, RequestOutput
from surefoot.bench.offline.plan import Job
from surefoot.engine.inputs.prompts import encode_chat
from surefoot.engine.llm import submit
from surefoot.kernels.runtime.cuda_graphs import GraphLauncher

# Short beside a shared machine's changes of speed, and long beside refilling the processor's caches.
_TURN_SECONDS = 0.25


@dataclass(frozen=True)
class Lap:
    """One config's work on one slice. All times are on its own clock."""

    jobs: list[Job]
    results: list[RequestOutput]
    seconds: float


class PausableLLM(LLM):
    @property
    def captures_graphs(self) -> bool:
        return isinstance(self._open_engine().runner.device_state.launcher, GraphLauncher)

    def begin(self, jobs: Sequence[Job]) -> list[RequestOutput]:
        return [submit(self._open_engine(), job.row.messages, encode_chat, job.params)[0] for job in jobs]

    def work_until(self, deadline: float) -> bool:
        """At least one step. Returns whether work is left."""
        engine = self._open_engine()
        while engine.is_busy:
            engine.step()
            if time.perf_counter() >= deadline:
                break
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # or a step in flight would run on the next engine's clock
        return engine.is_busy


class _OwnClock:
    """Runs only during an engine's turns."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._starts: list[float] = []
        self._readings: list[float] = []  # at each start

    def add_turn(self, start: float, end: float) -> None:
        self._starts.append(start)
        self._readings.append(self.seconds)
        self.seconds += end - start

    def reading_at(self, moment: float) -> float:
        """Counted from the first turn's start on the machine's clock, so that it is never zero."""
        turn = bisect_right(self._starts, moment) - 1
        return self._starts[0] + self._readings[turn] + moment - self._starts[turn]


def run_relay(engines: Mapping[str, PausableLLM], jobs: list[Job]) -> dict[str, Lap]:
    """The engines start in the order given. After that, the turn is always of the one that has had least time."""
    clocks = {label: _OwnClock() for label in engines}
    results: dict[str, list[RequestOutput]] = {}
    busy = list(engines)
    while busy:
        label = min(busy, key=lambda each: clocks[each].seconds)
        start = time.perf_counter()
        if label not in results:
            results[label] = engines[label].begin(jobs)
        if not engines[label].work_until(start + _TURN_SECONDS):
            busy.remove(label)
        clocks[label].add_turn(start, time.perf_counter())
    for label, clock in clocks.items():
        for metrics in (result.metrics for result in results[label]):
            for name in (each.name for each in fields(metrics)):
                if (moment := getattr(metrics, name)) is not None:
                    setattr(metrics, name, clock.reading_at(moment))
    return {label: Lap(jobs, results[label], clocks[label].seconds) for label in engines}

"""Runs the same requests on several engines in short turns, so that a change in the machine's speed hits all alike."""

import time
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import torch

from surefoot import LLM, RequestOutput
from surefoot.bench.offline.plan import PlannedRequest
from surefoot.engine.llm import submit
from surefoot.engine.outputs import RequestMetrics

# Shorter than a shared machine's changes of speed, and much longer than it takes to refill the processor's caches.
_TURN_SECONDS = 0.25


@dataclass(frozen=True)
class TimedSlice:
    """One config's results for one slice of the requests. All times leave out the other engines' turns."""

    requests: list[PlannedRequest]
    results: list[RequestOutput]
    seconds: float


class PausableLLM(LLM):
    """An `LLM` whose caller decides when the engine steps."""

    @property
    def device(self) -> torch.device:
        return self._open_engine().device

    def add_requests(self, requests: Sequence[PlannedRequest]) -> list[RequestOutput]:
        """Queues the requests. The results fill in as the engine steps."""
        engine = self._open_engine()
        encode = engine.processor.chat_encoder.encode
        return [submit(engine, request.row.messages, encode, request.params)[0] for request in requests]

    def step_until(self, deadline: float) -> bool:
        """Steps the engine until the deadline, and at least once. Returns whether work is left."""
        engine = self._open_engine()
        while engine.is_busy:
            engine.step()
            if time.perf_counter() >= deadline:
                break
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # or a step in flight would run on the next engine's clock
        return engine.is_busy


class _EngineClock:
    """A clock that runs only during one engine's turns."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._turn_starts: list[float] = []  # in wall time
        self._seconds_before_turn: list[float] = []

    def add_turn(self, start: float, end: float) -> None:
        self._turn_starts.append(start)
        self._seconds_before_turn.append(self.seconds)
        self.seconds += end - start

    def convert(self, metrics: RequestMetrics) -> None:
        """Moves a request's timestamps from wall time to this clock, in place."""
        for field in fields(metrics):
            wall_time = getattr(metrics, field.name)
            if wall_time is not None:
                setattr(metrics, field.name, self._time_at(wall_time))

    def _time_at(self, wall_time: float) -> float:
        turn = bisect_right(self._turn_starts, wall_time) - 1
        origin = self._turn_starts[0]  # rather than 0, which would read as a missing timestamp
        return origin + self._seconds_before_turn[turn] + wall_time - self._turn_starts[turn]


def run_interleaved(engines: Mapping[str, PausableLLM], requests: list[PlannedRequest]) -> dict[str, TimedSlice]:
    """Runs the requests on every engine, and returns each engine's results and time, by label.

    The engines start in the order given. After that, each turn goes to the engine that has had the least time.
    """
    clocks = {label: _EngineClock() for label in engines}
    results: dict[str, list[RequestOutput]] = {}
    unfinished = list(engines)
    while unfinished:
        label = min(unfinished, key=lambda each: clocks[each].seconds)
        start = time.perf_counter()
        if label not in results:
            results[label] = engines[label].add_requests(requests)
        has_work_left = engines[label].step_until(start + _TURN_SECONDS)
        clocks[label].add_turn(start, time.perf_counter())
        if not has_work_left:
            unfinished.remove(label)
    for label, clock in clocks.items():
        for result in results[label]:
            clock.convert(result.metrics)
    return {label: TimedSlice(requests, results[label], clocks[label].seconds) for label in engines}

"""The engine's loop: schedule a step, launch it, and hand finished steps' tokens to their replies."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any, NamedTuple

from surefoot.engine.core.pending_request import PendingRequest
from surefoot.engine.core.scheduler import Scheduler
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.distributed.ranks import Ranks
from surefoot.engine.inputs.processor import InputProcessor
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.worker.model_runner import LaunchedStep, ModelRunner
from surefoot.sampling.params import SamplingParams

_IDLE_SECONDS = 0.02


class EngineStats(NamedTuple):
    num_running: int  # sequences that have a slot
    num_waiting: int  # sequences that wait for a slot or for their grammar
    num_preemptions: int  # since the engine started
    kv_cache_usage: float  # the share of blocks in use


class Engine:
    def __init__(
        self,
        processor: InputProcessor,
        scheduler: Scheduler[SequenceState],
        runner: ModelRunner,
        depth: int,
        ranks: Ranks | None = None,
    ) -> None:
        self.processor = processor
        self.scheduler = scheduler
        self.runner = runner
        self.ranks = ranks
        self.depth = depth
        """Steps launched before the oldest is read. More than one gains only on a device that runs by itself."""
        self.on_finish: list[Callable[[SequenceState], None]] = []
        """Called with each reply that a step ends, while it still has its blocks."""
        self._in_flight: deque[LaunchedStep] = deque()
        self._arrivals: list[PendingRequest] = []
        self.config = processor.config
        self.tokenizer = processor.tokenizer
        self.max_model_len = processor.max_model_len
        self.device = runner.device_state.kernels.device

    def close(self) -> None:
        if self.ranks is not None:
            self.ranks.close()

    def stats(self) -> EngineStats:
        pool = self.scheduler.pool
        return EngineStats(
            num_running=len(self.scheduler.running),
            num_waiting=self.waiting,
            num_preemptions=self.scheduler.preemptions,
            kv_cache_usage=1 - pool.free / pool.size,
        )

    @property
    def is_busy(self) -> bool:
        return bool(self._arrivals or self.scheduler.waiting or self.scheduler.running)

    @property
    def waiting(self) -> int:
        """Replies that have no slot yet, or have lost theirs."""
        return len(self.scheduler.waiting) + sum(len(arrival.replies) for arrival in self._arrivals)

    def add(self, prompt: EncodedPrompt, params: SamplingParams) -> list[SequenceState]:
        """Queues a request's replies. If it raises, the engine is as it was. A constraint compiles in the background,
        and one that is refused ends its replies in a later step."""
        return self.enqueue(self.processor.process(prompt, params))

    def enqueue(self, arrival: PendingRequest) -> list[SequenceState]:
        """Unlike the engine, `processor` may be used from any thread."""
        self._arrivals.append(arrival)
        return list(arrival.replies)

    def abort(self, replies: Iterable[SequenceState]) -> None:
        for reply in replies:
            self.scheduler.remove(reply)
            if reply.output.finish_reason is None:
                reply.finish("abort")
        self._arrivals = [arrival for arrival in self._arrivals if not arrival.replies[0].request.finished]

    def admit_arrivals(self) -> list[SequenceState]:
        """Returns the replies that were refused. It waits for a grammar only if there is nothing else to do."""
        grammars: list[futures.Future[Any]] = [
            arrival.grammar for arrival in self._arrivals if arrival.grammar is not None
        ]
        if len(grammars) == len(self._arrivals) and not (self.scheduler.waiting or self.scheduler.running):
            futures.wait(grammars, _IDLE_SECONDS, futures.FIRST_COMPLETED)
        arrivals, self._arrivals, refused = self._arrivals, [], []
        for arrival in arrivals:
            if not arrival.is_ready:
                self._arrivals.append(arrival)
                continue
            for reply in arrival.attach_matchers():
                if reply.output.finish_reason is None:
                    self.scheduler.add(reply)
                else:
                    refused.append(reply)
        return refused

    def _can_run_ahead(self) -> bool:
        """Not if most replies must wait for their own results, as they would then get only every other launch."""
        running = self.scheduler.running
        return bool(running) and 2 * sum(r.needs_host_sync and not r.is_prefilling for r in running) <= len(running)

    def step(self) -> list[SequenceState]:
        """Returns the replies that moved on."""
        moved = self.admit_arrivals() if self._arrivals else []
        plan = self.scheduler.schedule() if not self._in_flight or self._can_run_ahead() else []
        if plan:
            for metrics in (work.sequence.request.metrics for work in plan if work.is_admission):
                metrics.scheduled_time = metrics.scheduled_time or time.perf_counter()
            self._in_flight.append(launched := self.runner.launch(plan))
            for work, drafts in zip((work for work in plan if work.samples), launched.draft.bounds, strict=True):
                self.scheduler.shorten(work, drafts)
        if not self._in_flight or (plan and len(self._in_flight) < self.depth and self._can_run_ahead()):
            return moved
        # A reply may have finished, or been aborted or preempted, while this step was in flight.
        outcomes = self.runner.collect(self._in_flight.popleft(), self.scheduler.is_current)
        if self.ranks is not None:  # on GPUs, a step that a death has cut into still ends, with sums that are not whole
            self.ranks.check()
        for work, outcome in outcomes:
            reply = work.sequence
            if reply.output.index == 0:
                reply.request.num_cached_tokens = reply.cached_tokens or 0
            reply.append_outputs(outcome, work.is_prefill)
            self.scheduler.complete(work, outcome.accepted)
            if reply.output.finish_reason is not None:
                for callback in self.on_finish:
                    callback(reply)
                self.scheduler.remove(reply)
            moved.append(reply)
        return moved

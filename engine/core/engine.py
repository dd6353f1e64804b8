"""The engine's loop: schedule a step, launch it, and give finished steps' tokens to their sequences."""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import NamedTuple

import torch

from surefoot.cgroups import num_usable_cores
from surefoot.engine.core import output_processor
from surefoot.engine.core.mask_pacer import MaskPacer
from surefoot.engine.core.pending_request import ATTACH_SECONDS_PER_STEP, PendingRequest
from surefoot.engine.core.scheduler import Scheduler
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.core.stream_pacer import StreamPacer
from surefoot.engine.distributed.ranks import Ranks
from surefoot.engine.inputs.processor import InputProcessor
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.worker.model_runner import Entry, LaunchedStep, ModelRunner
from surefoot.engine.worker.step_output import StepOutput
from surefoot.kernels.types import Fault
from surefoot.sampling.params import SamplingParams
from surefoot.spec_decode.plan import DraftPlan

_GRAMMAR_WAIT_SECONDS = 0.02


class EngineStats(NamedTuple):
    num_running: int  # sequences that have a slot
    num_waiting: int  # sequences that wait for a slot or for their grammar
    num_preemptions: int  # since the engine started
    kv_cache_usage: float  # the share of blocks in use


class Engine:
    """Runs requests a step at a time. It belongs to one thread, but `processor` and `stats` may be used from any."""

    def __init__(
        self,
        processor: InputProcessor,
        scheduler: Scheduler[SequenceState],
        runner: ModelRunner,
        max_steps_in_flight: int,
        ranks: Ranks | None = None,
    ) -> None:
        self.processor = processor
        self.scheduler = scheduler
        self.runner = runner
        self.ranks = ranks
        self.config = processor.config
        self.tokenizer = processor.tokenizer
        self.max_model_len = processor.max_model_len
        self.device = runner.device_state.device
        self.max_steps_in_flight = max_steps_in_flight
        """With more than 1, the host schedules a step while the device runs the one before: async scheduling."""
        self.on_finish: list[Callable[[SequenceState], None]] = []
        """Called with each sequence that a step ends, while it still has its blocks."""
        self._in_flight: deque[LaunchedStep] = deque()
        self._pending: list[PendingRequest] = []
        self._mask_pacer = MaskPacer(scheduler, self.config.max_mask_seconds)
        self._timeline = runner.device_state.timeline
        paces_streams = self.config.pace_streams and not self._timeline.overlaps_host
        self._stream_pacer = self._make_stream_pacer() if paces_streams else None
        self._is_closed = False

    @property
    def is_busy(self) -> bool:
        return bool(self._pending or self.scheduler.waiting or self.scheduler.running or self._mask_pacer.held)

    def add(self, prompt: EncodedPrompt, params: SamplingParams) -> list[SequenceState]:
        """Checks a request and queues its sequences. If it raises, the engine is unchanged.

        A constraint compiles in the background. If it is refused, its sequences fail in a later step.
        """
        return self.enqueue(self.processor.process(prompt, params))

    def enqueue(self, request: PendingRequest) -> list[SequenceState]:
        """Queues a request that `processor` has already checked, perhaps in another thread."""
        self._pending.append(request)
        return list(request.seqs)

    def abort(self, seqs: Iterable[SequenceState]) -> None:
        for seq in seqs:
            self.scheduler.remove(seq)
            if not seq.is_finished:
                seq.finish("abort")
        for request in self._pending:
            if request.seqs[0].request.finished:
                request.cancel()
        self._pending = [request for request in self._pending if not request.seqs[0].request.finished]

    def step(self) -> list[SequenceState]:
        """Launches one step, and returns the sequences that earlier steps, or this one, have advanced or ended."""
        updated = self.queue_ready_requests() + self._mask_pacer.pace()
        plan = self.runner.plan_drafts(self.scheduler.running)
        if plan.needs_host_tokens or self._most_seqs_need_host_sync():
            updated += self._collect()
        started = self._timeline.now()
        entries = self._schedule(plan)
        if not entries:
            if not self._in_flight:
                self._mask_pacer.wait_for_a_mask()
            return updated + self._collect(keep=len(self._in_flight) - 1)
        launched = self._launch_forward(entries, plan)
        if launched.masks_need_earlier_steps:  # the device runs the forward pass meanwhile
            updated += self._collect()
        self.runner.launch_sampler(launched, self.scheduler.is_current)
        self._in_flight.append(launched)
        updated += self._collect(keep=self.max_steps_in_flight - 1)
        if self._stream_pacer is not None:
            self._stream_pacer.record_step(entries, self._timeline.now() - started)
        return updated

    def queue_ready_requests(self) -> list[SequenceState]:
        """Hands the requests whose grammars are ready to the scheduler. Returns the sequences that were refused."""
        if not self._pending:
            return []
        self._wait_for_a_grammar_if_idle()
        refused = []
        still_pending: list[PendingRequest] = []
        # The request that used up the time goes last, so that it cannot keep the others waiting.
        overran: list[PendingRequest] = []
        deadline = time.monotonic() + ATTACH_SECONDS_PER_STEP
        for request in self._pending:
            had_time = time.monotonic() < deadline
            seqs = request.attach_matchers(self.config.max_mask_seconds, deadline) if request.is_ready else None
            if seqs is None:
                (overran if had_time and time.monotonic() >= deadline else still_pending).append(request)
                continue
            for seq in seqs:
                if seq.is_finished:
                    refused.append(seq)
                else:
                    self.scheduler.add(seq)
        self._pending = still_pending + overran
        return refused

    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        return EngineStats(
            num_running=len(scheduler.running) + len(self._mask_pacer.held),
            num_waiting=len(scheduler.waiting) + sum(len(request.seqs) for request in self._pending),
            num_preemptions=scheduler.num_preemptions,
            kv_cache_usage=max(1 - scheduler.pool.num_free / scheduler.pool.size, scheduler.hybrid_cache.usage),
        )

    def close(self) -> None:
        """Stops the other ranks, and frees the weights and the KV cache."""
        if self._is_closed:
            return
        self._is_closed = True
        for request in self._pending:
            request.cancel()
        if self.ranks is not None:
            self.ranks.close()
        self._in_flight.clear()
        del self.runner
        if self.device.type == "cuda":
            gc.collect()  # graphs and the objects whose stages they replay refer to each other
            torch.cuda.empty_cache()

    def _make_stream_pacer(self) -> StreamPacer:
        """Makes the pacer. If the forward pass uses every core, compiles also give way to its streams."""
        speculative = self.config.speculative_config
        limits_drafts = speculative is not None and speculative.num_speculative_tokens is None
        pacer = StreamPacer(self.scheduler, self.runner.model.width, limits_drafts)
        if torch.get_num_threads() >= num_usable_cores():
            self.processor.compiler.must_spare_cores = pacer.has_streams
        return pacer

    def _schedule(self, plan: DraftPlan) -> list[Entry]:
        pacer = self._stream_pacer
        if pacer is None:
            return self.scheduler.schedule(plan.max_draft_len)
        allowance = pacer.next_allowance()

        def max_draft_len(seq: SequenceState) -> int:
            return min(plan.max_draft_len(seq), allowance.draft_len)

        return self.scheduler.schedule(max_draft_len, allowance.prefill_cost, pacer.row_cost)

    def _wait_for_a_grammar_if_idle(self) -> None:
        """Keeps the loop from spinning while compiling is all that there is to do."""
        if self.scheduler.waiting or self.scheduler.running or self._mask_pacer.held:
            return
        jobs = [job for request in self._pending if (job := request.awaited)]
        if len(jobs) == len(self._pending):
            futures.wait(jobs, _GRAMMAR_WAIT_SECONDS, futures.FIRST_COMPLETED)

    def _most_seqs_need_host_sync(self) -> bool:
        """Whether most sequences would sit out a step that is scheduled while another is in flight."""
        if not self._in_flight:
            return False
        running = self.scheduler.running
        return sum(seq.needs_host_sync and not seq.is_prefilling for seq in running) > len(running) / 2

    def _launch_forward(self, entries: list[Entry], plan: DraftPlan) -> LaunchedStep:
        for entry in entries:
            metrics = entry.seq.request.metrics
            if metrics.scheduled_time is None:
                metrics.scheduled_time = time.perf_counter()
        launched = self.runner.launch_forward(entries, plan)
        for entry, draft_len in zip(entries, launched.proposal.lens, strict=True):
            self.scheduler.shorten_draft(entry, draft_len)
        return launched

    def _collect(self, keep: int = 0) -> list[SequenceState]:
        """Waits for the oldest steps in flight, until `keep` are left, and gives their tokens to their sequences."""
        updated = []
        while len(self._in_flight) > max(0, keep):
            outputs = self.runner.collect(self._in_flight.popleft(), self.scheduler.is_current)
            if self.ranks is not None:
                self.ranks.check()  # on GPUs a step still ends after a rank has died, but its sums are wrong
            updated += self._process_outputs(outputs)
        return updated

    def _process_outputs(self, outputs: list[tuple[Entry, StepOutput]]) -> list[SequenceState]:
        for entry, output in outputs:
            seq = entry.seq
            was_late = output.fault == Fault.EMPTY and seq.matcher is not None and seq.matcher.take_was_late()
            if was_late:  # the tokens before that mask stand
                output.fault = Fault.NONE
            output_processor.append_outputs(seq, output, entry.is_prefill)
            self.scheduler.complete(entry, output.num_accepted)
            if seq.is_finished:
                self.runner.on_finish(seq)
                for callback in self.on_finish:
                    callback(seq)
                self.scheduler.remove(seq)
            elif was_late:
                self._mask_pacer.hold(seq)
        return [entry.seq for entry, _ in outputs]

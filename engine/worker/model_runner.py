"""Runs one step on the device: draft, one target pass, the logits pipeline, verify, commit.

Nothing here waits for the device, except for the drafts of constrained sequences. Results come back later.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from surefoot.engine.core.scheduler import ScheduledSequence
from surefoot.engine.core.sequence import SequenceState, StepOutput
from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.hidden_states import HiddenStateSink
from surefoot.engine.worker.logprobs import PromptLogprobs
from surefoot.engine.worker.sampler import Sampled, Sampler
from surefoot.errors import GenerationError
from surefoot.kernels.runtime.launcher import BatchShape, Deferred
from surefoot.kernels.runtime.memory import Stopwatch, made_current, short_of_memory, upload
from surefoot.spec_decode.device_state import DeviceState
from surefoot.spec_decode.proposer import BatchEntry, Draft, Load, Proposer, Result, Round
from surefoot.structured.masks import StepMasks

Plan = Sequence[ScheduledSequence[SequenceState]]


@dataclass(frozen=True)
class LaunchedStep:
    """A step whose results may still be on their way."""

    plan: Plan
    draft: Draft
    sampled: Sampled | None
    prompt_logprobs: dict[int, PromptLogprobs]  # by slot
    load: Load
    stopwatch: Stopwatch | None  # on all but the drafting; None if the time would tell nothing of later steps


def _seat(work: ScheduledSequence[SequenceState]) -> BatchEntry:
    return BatchEntry(work.sequence, work.slot, work.start_bound + work.size, work.is_up_to_date)


class ModelRunner:
    def __init__(
        self, model: LanguageModel, device_state: DeviceState, proposer: Proposer | None, sink: HiddenStateSink | None
    ) -> None:
        self.model = model
        self.device_state = device_state
        self.proposer = proposer
        self.sink = sink
        self._state = device_state.state
        self._sampler = Sampler(model, device_state)

    @torch.inference_mode()
    def launch(self, plan: Plan) -> LaunchedStep:
        mend = "lower max_num_batched_tokens, or leave more room beside the KV cache with gpu_memory_utilization"
        with made_current(self._state.device), short_of_memory(GenerationError, "in a step", mend):
            try:
                return self._launch(plan)
            finally:
                self.device_state.launcher.discard()

    def _launch(self, plan: Plan) -> LaunchedStep:
        self._update_tables(plan)
        replies = [work.sequence for work in plan if work.samples]
        with StepMasks([reply.matcher for reply in replies], self._state.vocab_size) as masks:
            round_ = self._round(plan, masks)
            draft = self._draft(plan, round_)
            stopwatch, warmup_events = Stopwatch(self._state.device), self.device_state.warmup_events
            bounds = iter(draft.bounds)
            sizes = [work.size + (next(bounds) if work.samples else 0) for work in plan]
            has_prefill = any(work.is_prefill for work in plan)
            hidden = self._forward(plan, sizes, round_.length_bound, has_prefill)
            picked, prompt_logprobs = self._pick(plan, sizes, hidden.value) if has_prefill else (None, {})
            sampled = self._sampler.launch(replies, round_, draft, hidden, picked) if replies else None
        load = Load(sum(sizes), len(replies), sum(draft.bounds))
        is_usual = self.device_state.warmup_events == warmup_events
        return LaunchedStep(plan, draft, sampled, prompt_logprobs, load, stopwatch.stop() if is_usual else None)

    def collect(
        self, launched: LaunchedStep, is_wanted: Callable[[ScheduledSequence[SequenceState]], bool]
    ) -> list[tuple[ScheduledSequence[SequenceState], StepOutput]]:
        """Waits for a step, lets the proposer learn from it, and returns the outcomes that are still wanted."""
        pairs = [(work, StepOutput()) for work in launched.plan]
        sampling = [(work, outcome) for work, outcome in pairs if work.samples]
        if launched.sampled is not None:
            launched.sampled.fill([outcome for _, outcome in sampling], launched.draft)
        for work, outcome in pairs:
            if work.slot in launched.prompt_logprobs:
                outcome.prompt_logprobs = launched.prompt_logprobs[work.slot].rows()
        if self.proposer is not None and launched.stopwatch is not None:
            self.proposer.clock(launched.load, launched.stopwatch.seconds)
        if launched.draft.review is not None:
            launched.draft.review([Result(o.tokens, o.accepted) if is_wanted(work) else None for work, o in sampling])
        return [(work, outcome) for work, outcome in pairs if is_wanted(work)]

    def _update_tables(self, plan: Plan) -> None:
        for work in plan:
            if work.is_admission:
                self._state.admit(work.slot, work.sequence.tokens, work.sequence.sampling)
            first, blocks = work.new_blocks
            if blocks:
                self.device_state.block_table[work.slot, first : first + len(blocks)] = upload(
                    blocks, self._state.device
                )

    def _round(self, plan: Plan, masks: StepMasks) -> Round:
        sampling = [work for work in plan if work.samples]
        return Round(
            seats=[_seat(work) for work in sampling],
            limits=[work.drafts for work in sampling],
            masks=masks,
            length_bound=max(work.start_bound + work.size + work.drafts for work in plan),
            load=Load(sum(work.size for work in plan), len(sampling)),
        )

    def _draft(self, plan: Plan, round_: Round) -> Draft:
        prefills = [_seat(work) for work in plan if work.is_prefill and work.sequence.max_drafts]
        if self.proposer is not None and prefills:
            self.proposer.prefill(prefills, round_.length_bound)
        if self.proposer is None or not any(round_.limits):
            return Draft([0] * len(round_.seats))
        return self.proposer.propose(round_)

    def _forward(self, plan: Plan, sizes: Sequence[int], length_bound: int, eager: bool) -> Deferred[Tensor]:
        launcher = self.device_state.launcher
        dummies = 0 if eager else launcher.padding(len(plan), len(plan))
        slots = [work.slot for work in plan] + [self._state.pad_slot] * dummies
        backs, sizes = [work.back for work in plan] + [1] * dummies, [*sizes, *[1] * dummies]
        frame = launcher.frame(sizes, length_bound, eager)
        return launcher.run(self._read, frame, slots, backs, [0, *accumulate(sizes)], eager=eager)

    def _read(self, frame: BatchShape, slots: Tensor, backs: Tensor, query_start: Tensor) -> Tensor:
        """A stage."""
        tokens, batch = self.device_state.input_builder(frame, slots, self._state.lengths[slots] - backs, query_start)
        return self.model.forward(tokens, batch, self.sink)

    def _pick(self, plan: Plan, sizes: Sequence[int], hidden: Tensor) -> tuple[list[int], dict[int, PromptLogprobs]]:
        """The rows that tokens are sampled from: a sequence's last confirmed token and its drafts."""
        rows: list[int] = []
        prompt_logprobs = {}
        for work, size, end in zip(plan, sizes, accumulate(sizes), strict=True):
            if work.samples:
                rows.extend(range(end - size + work.size - 1, end))
            if work.is_prefill and work.sequence.unscored_from is not None:
                prompt_logprobs[work.slot] = PromptLogprobs(
                    self.device_state.kernels, self.model, self._state, work, hidden[end - size : end]
                )
        return rows, prompt_logprobs

"""Runs one step on the device: draft, one pass of the target, the logits pipeline, verify, commit.

`launch` does not wait for the device, except to read the draft tokens that a grammar must follow. `collect` waits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.engine.core.scheduler import ScheduledSequence
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.models.base import LanguageModel
from surefoot.engine.worker.logprobs import PromptLogprobs
from surefoot.engine.worker.sampler import Sampler, SamplerOutput
from surefoot.engine.worker.step_output import StepOutput
from surefoot.errors import GenerationError
from surefoot.kernels.runtime.device import Stopwatch, use_device
from surefoot.kernels.runtime.inputs import BatchShape, PaddedBatch
from surefoot.kernels.runtime.launcher import Deferred
from surefoot.kernels.runtime.memory import out_of_memory_as
from surefoot.kernels.runtime.transfer import upload
from surefoot.sampling.batch import StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.sampling.logprobs import RankedLogprobs
from surefoot.sampling.pipeline import LogitRows, PipelineFlags
from surefoot.spec_decode.draft_buffer import DraftBuffer
from surefoot.spec_decode.proposer import Proposal, Proposer
from surefoot.spec_decode.types import DraftResult, PassSize
from surefoot.structured.masks import StepMasks

Entry = ScheduledSequence[SequenceState]

_OUT_OF_MEMORY_ADVICE = (
    "lower max_num_batched_tokens, or leave more room beside the KV cache with gpu_memory_utilization"
)


@dataclass(frozen=True)
class LaunchedStep:
    """A step whose results may still be on their way from the device."""

    entries: Sequence[Entry]
    proposal: Proposal
    sampled: SamplerOutput | None  # None if every sequence is in the middle of its prefill
    prompt_logprobs: dict[int, PromptLogprobs]  # by seq_idx
    size: PassSize
    stopwatch: Stopwatch | None  # on all but the drafting; None if the step included a warm-up event


class ModelRunner:
    """Owns the target and all else on the device, and turns the scheduler's entries into `StepOutput`s."""

    def __init__(
        self, model: LanguageModel, device_state: DeviceState, drafts: DraftBuffer, proposer: Proposer | None
    ) -> None:
        self.model = model
        self.device_state = device_state
        self.drafts = drafts
        self.proposer = proposer
        self.hidden_state_sink = None if proposer is None else proposer.drafter.hidden_state_sink
        self._sampler = Sampler(model, device_state, drafts)

    @property
    def block_bytes(self) -> int:
        """The memory that one block takes, in the target's cache and the drafter's together."""
        return self.model.block_bytes + (0 if self.proposer is None else self.proposer.drafter.block_bytes)

    def allocate_cache(self, num_blocks: int) -> None:
        """Allocates the KV caches, with one more block for padding to write to."""
        self.model.allocate_cache(num_blocks + 1)
        if self.proposer is not None:
            self.proposer.drafter.allocate_cache(num_blocks + 1)
        self.device_state.block_table[self.device_state.slot_state.pad_slot] = num_blocks

    @torch.inference_mode()
    def profile_run(self, num_rows: int, num_sampled_rows: int) -> None:
        """Makes the tensors of the largest step, so that their peak memory can be measured."""
        state = self.device_state
        self.allocate_cache(0)
        if self.proposer is not None:
            self.proposer.drafter.profile_run()
        tokens, batch = state.dummy_batch(num_rows, state.context_length)
        hidden = self.model.forward(tokens, batch, self.hidden_state_sink)
        logits = self.model.logits(hidden[:num_sampled_rows])
        zeros = tokens[:num_sampled_rows]
        rows = LogitRows(batch.slots[:num_sampled_rows], offsets=zeros)
        scores = state.logits_pipeline(logits.clone(), rows, PipelineFlags(truncate=True))
        RankedLogprobs(state.kernels, torch.cat([logits, scores])[:num_sampled_rows], zeros, 1)  # as logprobs would

    @torch.inference_mode()
    def launch(self, entries: Sequence[Entry]) -> LaunchedStep:
        """Queues a step's work on the device."""
        state = self.device_state
        matchers = [entry.seq.matcher if entry.samples else None for entry in entries]
        with (
            use_device(state.device),
            out_of_memory_as(GenerationError, "in a step", _OUT_OF_MEMORY_ADVICE),
            StepMasks(matchers, state.slot_state.vocab_size) as masks,
        ):
            try:
                return self._launch(entries, StepBatch(state, entries, masks))
            except BaseException:  # the next step must not find what this one left
                state.launcher.discard()
                state.logits_pipeline.take_processor_errors()
                raise

    def collect(self, step: LaunchedStep, is_current: Callable[[Entry], bool]) -> list[tuple[Entry, StepOutput]]:
        """Waits for a step and lets the proposer learn from it. Returns the outputs of the entries still current."""
        sampled = {} if step.sampled is None else step.sampled.read(step.proposal)
        outputs = {
            seq_idx: sampled.get(seq_idx) or StepOutput()
            for seq_idx, entry in enumerate(step.entries)
            if is_current(entry)
        }
        for seq_idx, logprobs in step.prompt_logprobs.items():
            if seq_idx in outputs:
                outputs[seq_idx].prompt_logprobs = logprobs.rows()
        if self.proposer is not None:
            if step.stopwatch is not None:
                self.proposer.record_step_time(step.size, step.stopwatch.seconds)
            results = {seq_idx: DraftResult(output.tokens, output.num_accepted) for seq_idx, output in outputs.items()}
            self.proposer.record_results(step.proposal, results)
        return [(step.entries[seq_idx], output) for seq_idx, output in outputs.items()]

    def on_finish(self, seq: SequenceState) -> None:
        if self.proposer is not None:
            self.proposer.on_finish(seq)

    def _launch(self, entries: Sequence[Entry], batch: StepBatch) -> LaunchedStep:
        self._update_tables(entries)
        proposal = self._propose(entries, batch)

        stopwatch = Stopwatch(self.device_state.device)
        warmup_events = self.device_state.warmup_events
        query_lens = [entry.num_tokens + draft_len for entry, draft_len in zip(entries, proposal.lens, strict=True)]
        padded = batch.pad(range(len(entries)), query_lens, eager=batch.has_prefill)
        hidden = self._forward(entries, padded)
        prompt_logprobs = self._score_prompts(entries, padded, hidden)
        sampled = self._sampler.launch(batch, padded, proposal.lens, hidden) if batch.sampled_indices else None

        size = PassSize(sum(query_lens), len(batch.sampled_indices), sum(proposal.lens))
        is_typical = self.device_state.warmup_events == warmup_events
        return LaunchedStep(entries, proposal, sampled, prompt_logprobs, size, stopwatch.stop() if is_typical else None)

    def _update_tables(self, entries: Sequence[Entry]) -> None:
        """Copies newly admitted sequences and newly allocated blocks to the device."""
        state = self.device_state
        for entry in entries:
            seq = entry.seq
            if entry.is_admission:
                state.slot_state.admit(entry.slot, seq.tokens, seq.sampling, seq.constraint.penalty_exempt_tokens)
            if entry.new_block_ids:
                columns = slice(entry.first_new_block, entry.first_new_block + len(entry.new_block_ids))
                state.block_table[entry.slot, columns] = upload(entry.new_block_ids, state.device)

    def _propose(self, entries: Sequence[Entry], batch: StepBatch) -> Proposal:
        if self.proposer is None:
            return Proposal.empty(len(entries))
        prefills = [seq_idx for seq_idx, entry in enumerate(entries) if entry.is_prefill and entry.seq.max_draft_len]
        if prefills:
            self.proposer.prefill(batch, prefills)
        if not any(entry.max_draft_len for entry in entries):
            return Proposal.empty(len(entries))
        self.drafts.reset()
        return self.proposer.propose(batch, self.drafts)

    def _forward(self, entries: Sequence[Entry], padded: PaddedBatch) -> Deferred[Tensor]:
        """Launches the target over each sequence's confirmed tokens and draft. Returns [rows, width]."""
        distances_from_end = padded.pad([entry.distance_from_end for entry in entries], 1)
        return self.device_state.launcher.run_forward(self._forward_stage, padded, distances_from_end)

    def _forward_stage(
        self, shape: BatchShape, slots: Tensor, query_start: Tensor, distances_from_end: Tensor
    ) -> Tensor:
        starts = self.device_state.slot_state.lengths[slots] - distances_from_end
        tokens, batch = self.device_state.input_builder(shape, slots, query_start, starts)
        return self.model.forward(tokens, batch, self.hidden_state_sink)

    def _score_prompts(
        self, entries: Sequence[Entry], padded: PaddedBatch, hidden: Deferred[Tensor]
    ) -> dict[int, PromptLogprobs]:
        scored = {}
        for seq_idx, (entry, first_row) in enumerate(zip(entries, padded.query_start, strict=False)):
            if entry.is_prefill and entry.seq.prompt_logprobs_start is not None:
                chunk = hidden.value[first_row : first_row + entry.num_tokens]
                scored[seq_idx] = PromptLogprobs(self.model, self.device_state, entry, chunk)
        return scored

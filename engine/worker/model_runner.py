"""Runs one step on the device: draft, one pass of the target, the logits pipeline, verify, commit.

A step is launched in two halves, so that the engine can read the step before it in between, while the device runs the
forward pass. Launching waits only for draft tokens that the host must see. `collect` waits for the step's results.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from surefoot.engine.core.scheduler import ScheduledSequence
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.models.base import LanguageModel
from surefoot.engine.worker.hybrid_table import HybridTable
from surefoot.engine.worker.logprobs import PromptLogprobs
from surefoot.engine.worker.sampler import Sampler, SamplerOutput
from surefoot.engine.worker.step_output import StepOutput
from surefoot.errors import GenerationError
from surefoot.kernels.paging import CacheCost, CacheSize
from surefoot.kernels.runtime.buckets import ShapeBuckets
from surefoot.kernels.runtime.device import use_device
from surefoot.kernels.runtime.inputs import PAD_INDEX, BatchShape, PaddedBatch
from surefoot.kernels.runtime.memory import lazy_zeros, out_of_memory_as
from surefoot.kernels.runtime.timeline import Span
from surefoot.kernels.runtime.transfer import write_entries
from surefoot.sampling.batch import StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.sampling.logprobs import RankedLogprobs
from surefoot.sampling.pipeline import LogitRows, PipelineFlags
from surefoot.spec_decode.draft_buffer import DraftBuffer
from surefoot.spec_decode.plan import NO_PLAN, DraftPlan
from surefoot.spec_decode.proposer import Proposal, Proposer
from surefoot.spec_decode.types import DraftResult, PassSize, StepTimes

Entry = ScheduledSequence[SequenceState]

_OUT_OF_MEMORY_ADVICE = (
    "lower max_num_batched_tokens, or leave more room beside the KV cache with gpu_memory_utilization"
)


@dataclass
class LaunchedStep:
    """A step whose results may still be on their way from the device."""

    entries: Sequence[Entry]
    batch: StepBatch
    proposal: Proposal
    target_pass: PaddedBatch
    prompt_logprobs: dict[int, PromptLogprobs]  # by seq_idx
    target_spans: list[Span]  # the forward pass, and then the sampler
    num_jit_compiles: int  # before it was launched

    # Set by `launch_sampler`:
    sampled: SamplerOutput | None = None  # stays None if every sequence is in the middle of its prefill
    host_seconds: float = 0.0  # since the step before it was launched

    @property
    def masks_need_earlier_steps(self) -> bool:
        """Whether a grammar has yet to be given the tokens of a step in flight."""
        entries = self.entries
        return any(not (entries[i].host_has_all_tokens or entries[i].is_prefill) for i in self.batch.masks.seqs)


class ModelRunner:
    """Owns the target and all else on the device, and turns the scheduler's entries into `StepOutput`s."""

    def __init__(
        self,
        model: LanguageModel,
        device_state: DeviceState,
        drafts: DraftBuffer,
        proposer: Proposer | None,
        max_num_rows: int,
    ) -> None:
        self.model = model
        self.device_state = device_state
        self.drafts = drafts
        self.proposer = proposer
        self.hidden_state_sink = None if proposer is None else proposer.drafter.hidden_state_sink
        self._timeline = device_state.timeline
        self._hybrid_table: HybridTable | None = None
        # The forward pass's output has one address, so that any graph of the sampler can follow any of the pass.
        self._hidden = lazy_zeros((max_num_rows, model.width), torch.float32, device_state.device)
        self._sampler = Sampler(model, device_state, drafts, self._hidden)
        self._last_launch_time = self._timeline.host_clock()

    @property
    def cache_cost(self) -> CacheCost:
        """That of the target and the drafter together."""
        return self.model.cache_cost + (CacheCost() if self.proposer is None else self.proposer.drafter.cache_cost)

    def allocate_cache(self, size: CacheSize) -> None:
        """Allocates the caches, with one more block of each kind for padding to write to."""
        state = self.device_state
        padded = replace(size, num_blocks=size.num_blocks + 1, num_window_blocks=size.num_window_blocks + 1)
        self.model.allocate_cache(padded)
        if self.proposer is not None:
            self.proposer.drafter.allocate_cache(padded)
        state.block_table[state.slot_state.pad_slot] = size.num_blocks
        cost = self.model.cache_cost
        if cost.window_block_bytes or cost.state_bytes:
            self._hybrid_table = HybridTable(self.model, state, size)

    @torch.inference_mode()
    def profile_run(self, num_rows: int, num_sampled_rows: int) -> None:
        """Makes the tensors of the largest step, so that their peak memory can be measured."""
        state = self.device_state
        self.allocate_cache(CacheSize(0))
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
    def warm_up(self, buckets: ShapeBuckets) -> None:
        """Compiles every kernel, and captures every graph, by launching each stage at each shape on padding alone.

        The largest come first, so that the others fit in the memory that those have taken.
        """
        state = self.device_state
        batch = StepBatch(state, [])
        with state.launcher.capturing():
            for query_lens in buckets.examples(state.context_length):
                self._forward([], batch.pad([PAD_INDEX] * len(query_lens), query_lens))
                if max(query_lens) <= 1 + state.max_draft_len:
                    self._sampler.warm_up(batch, query_lens)
            if self.proposer is not None:
                context_length = self.proposer.drafter.context_length or state.context_length
                self.proposer.warm_up(batch, self.drafts, buckets.examples(context_length))
        # Logprobs and the closing monitor have kernels that no graph has.
        logits = self.model.logits(self._hidden[:1])
        seeds = state.slot_state.seeds[:1]
        state.kernels.log_softmax(logits)
        state.kernels.draw(logits, seeds, torch.zeros_like(seeds), state.slot_state.greedy[:1])
        self._timeline.lap()
        if state.device.type == "cuda":
            torch.cuda.empty_cache()  # of the stream that captured, which serving does not use

    def plan_drafts(self, running: Sequence[SequenceState]) -> DraftPlan:
        if self.proposer is None:
            return NO_PLAN
        return self.proposer.plan([seq for seq in running if not (seq.is_prefilling or seq.sits_out)])

    def launch_forward(self, entries: Sequence[Entry], plan: DraftPlan) -> LaunchedStep:
        """Launches the drafts and the target's forward pass. `launch_sampler` must follow."""
        batch = StepBatch(self.device_state, entries)
        num_jit_compiles = self.device_state.kernels.num_jit_compiles
        with self._launching(batch):
            self._update_tables(entries)
            proposal = Proposal.empty(len(entries))
            if self.proposer is not None:
                proposal = self.proposer.propose(batch, self.drafts, plan)
            self._timeline.lap()
            query_lens = [entry.num_tokens + length for entry, length in zip(entries, proposal.lens, strict=True)]
            padded = batch.pad(range(len(entries)), query_lens)
            self._forward(entries, padded)
            prompt_logprobs = self._score_prompts(entries, padded)
        return LaunchedStep(entries, batch, proposal, padded, prompt_logprobs, self._timeline.lap(), num_jit_compiles)

    def launch_sampler(self, step: LaunchedStep, is_current: Callable[[Entry], bool]) -> None:
        """Fills the verifier's masks, and launches the rest of the step."""
        batch = step.batch
        for seq_idx in [seq_idx for seq_idx in batch.masks.seqs if not is_current(step.entries[seq_idx])]:
            batch.masks.drop(seq_idx)
        with self._launching(batch):
            if batch.sampled_indices:
                step.sampled = self._sampler.launch(batch, step.target_pass, step.proposal.lens)
        batch.masks.rollback()
        step.target_spans += self._timeline.lap()
        now = self._timeline.host_clock()
        step.host_seconds = now - self._last_launch_time
        self._last_launch_time = now

    def collect(self, step: LaunchedStep, is_current: Callable[[Entry], bool]) -> list[tuple[Entry, StepOutput]]:
        """Waits for a step and lets the proposer learn from it. Returns the outputs of the entries still current."""
        sampled = {} if step.sampled is None else step.sampled.read(self._timeline, step.proposal)
        outputs = {
            seq_idx: sampled.get(seq_idx) or StepOutput()
            for seq_idx, entry in enumerate(step.entries)
            if is_current(entry)
        }
        for seq_idx, logprobs in step.prompt_logprobs.items():
            if seq_idx in outputs:
                outputs[seq_idx].prompt_logprobs = logprobs.rows()
        if self.proposer is not None:
            if step.proposal.wants_times and step.num_jit_compiles == self.device_state.kernels.num_jit_compiles:
                self.proposer.record_times(step.proposal, self._step_times(step, outputs.values()))
            if step.proposal.session is not None:
                results = {i: DraftResult(output.tokens, output.num_accepted) for i, output in outputs.items()}
                self.proposer.record_results(step.proposal, results)
        return [(step.entries[seq_idx], output) for seq_idx, output in outputs.items()]

    def on_finish(self, seq: SequenceState) -> None:
        if self.proposer is not None:
            self.proposer.on_finish(seq)

    @contextlib.contextmanager
    def _launching(self, batch: StepBatch) -> Iterator[None]:
        state = self.device_state
        try:
            with (
                torch.inference_mode(),
                use_device(state.device),
                out_of_memory_as(GenerationError, "in a step", _OUT_OF_MEMORY_ADVICE),
            ):
                yield
        except BaseException:  # the next step must not find what this one left
            batch.masks.rollback()
            state.logits_pipeline.take_processor_errors()
            self._timeline.lap()
            raise

    def _step_times(self, step: LaunchedStep, outputs: Iterable[StepOutput]) -> StepTimes:
        num_draft_tokens = sum(step.proposal.lens)
        num_rows = num_draft_tokens + sum(entry.num_tokens for entry in step.entries)
        return StepTimes(
            size=PassSize(num_rows, len(step.batch.sampled_indices), num_draft_tokens),
            target_seconds=self._timeline.wait_for(step.target_spans),
            host_seconds=step.host_seconds,
            mask_seconds=0.0 if step.sampled is None else step.sampled.mask_seconds,
            num_masks=0 if step.sampled is None else step.sampled.num_masks,
            num_tokens=sum(len(output.tokens) for output in outputs),
        )

    def _update_tables(self, entries: Sequence[Entry]) -> None:
        """Copies newly admitted sequences and newly allocated blocks to the device."""
        state = self.device_state
        new_blocks: list[int] = []  # the slot, the column and the id of each
        for entry in entries:
            seq = entry.seq
            if entry.is_admission:
                state.slot_state.admit(entry.slot, seq.tokens, seq.sampling, seq.constraint.penalty_exempt_tokens)
            for column, block_id in enumerate(entry.new_block_ids, entry.first_new_block):
                new_blocks += (entry.slot, column, block_id)
        write_entries(state.block_table, new_blocks)
        if self._hybrid_table is not None:
            self._hybrid_table.update(entries)

    def _forward(self, entries: Sequence[Entry], padded: PaddedBatch) -> None:
        """Launches the target over each sequence's confirmed tokens and draft."""
        distances_from_end = padded.pad([entry.distance_from_end for entry in entries], 1)
        wanted_rows = _sampled_rows(entries, padded) if padded.eager else None
        self.device_state.launcher.run_forward(self._forward_stage, padded, distances_from_end, wanted_rows)

    def _forward_stage(
        self,
        shape: BatchShape,
        slots: Tensor,
        query_start: Tensor,
        distances_from_end: Tensor,
        wanted_rows: Tensor | None,
    ) -> None:
        lengths = self.device_state.slot_state.lengths[slots]
        tokens, batch = self.device_state.input_builder(shape, slots, query_start, lengths - distances_from_end)
        if self._hybrid_table is not None:
            batch = self._hybrid_table.added_to(batch, lengths)
        if wanted_rows is not None:
            batch = replace(batch, wanted_rows=wanted_rows)
        self._hidden[: shape.num_rows] = self.model.forward(tokens, batch, self.hidden_state_sink)

    def _score_prompts(self, entries: Sequence[Entry], padded: PaddedBatch) -> dict[int, PromptLogprobs]:
        scored = {}
        for seq_idx, (entry, first_row) in enumerate(zip(entries, padded.query_start, strict=False)):
            if entry.is_prefill and entry.seq.prompt_logprobs_start is not None:
                chunk = self._hidden[first_row : first_row + entry.num_tokens]
                scored[seq_idx] = PromptLogprobs(self.model, self.device_state, entry, chunk)
        return scored


def _sampled_rows(entries: Sequence[Entry], padded: PaddedBatch) -> list[int] | None:
    """The rows of each sequence's last confirmed token and draft. None if every row's output may be read."""
    if all(entry.num_tokens == 1 for entry in entries):
        return None
    if any(entry.is_prefill and entry.seq.prompt_logprobs_start is not None for entry in entries):
        return None
    bounds = zip(entries, pairwise(padded.query_start), strict=True)
    return [row for entry, (start, end) in bounds for row in range(start + entry.num_tokens - 1, end)]

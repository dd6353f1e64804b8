"""The end of a step, as one stage: the lm_head, the logits pipeline, verify and commit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.engine.models.base import LanguageModel
from surefoot.engine.worker.closing_monitor import ClosingMonitor
from surefoot.engine.worker.evidence import SampleEvidence
from surefoot.engine.worker.logprobs import SampleLogprobs
from surefoot.engine.worker.step_output import StepOutput
from surefoot.kernels.runtime.inputs import PAD_INDEX, PaddedBatch
from surefoot.kernels.runtime.timeline import Timeline
from surefoot.kernels.runtime.transfer import Download, int_tensor
from surefoot.kernels.types import Fault, Masks, Roles, Rule, VerifyBatch
from surefoot.sampling import noise
from surefoot.sampling.batch import StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.sampling.pipeline import LogitRows, PipelineFlags, ProcessorErrors
from surefoot.spec_decode.draft_buffer import DraftBuffer
from surefoot.spec_decode.proposer import Proposal
from surefoot.spec_decode.verifier import verify


class _HostObservers(NamedTuple):
    """They read the raw logits and keep tensors for the host, so a step that needs any of them runs eagerly."""

    logprobs: SampleLogprobs
    evidence: SampleEvidence
    closing: ClosingMonitor


class _StaticArgs(NamedTuple):
    flags: PipelineFlags
    rules_in_use: frozenset[Rule]
    observers: _HostObservers | None


class _VerifyInputs(NamedTuple):
    """The host's part of a `VerifyBatch`, for B sequences, padding included, with drafts of up to K tokens."""

    slots: Tensor  # [B]
    hidden_rows: Tensor  # [rows] where each row of logits comes from in the forward pass
    max_draft_lens: Tensor  # [B]
    score_rows: Tensor  # [B, K + 1] the row of logits that follows j draft tokens
    prob_rows: Tensor  # [B, K] each draft token's row of the draft probabilities
    rules: Tensor  # [B]
    rejection_seqs: Tensor | None  # the sequences under each of these rules, if the kernels cannot mix rules
    block_seqs: Tensor | None
    roles: Roles | None  # which of the new tokens penalties count


@dataclass(frozen=True)
class SamplerOutput:
    """A launched sampler stage's results, on their way to the host."""

    batch: StepBatch
    results: Download  # [B, 3 + K + 1]: draft length, accepted tokens, fault, then the new tokens
    observers: _HostObservers
    processor_errors: ProcessorErrors
    mask_seconds: float  # of the host's time
    num_masks: int

    def read(self, timeline: Timeline, proposal: Proposal) -> dict[int, StepOutput]:
        """Waits for the device, and returns each sampled sequence's output by seq_idx."""
        outputs = {}
        for seq_idx, row in zip(self.batch.sampled_indices, timeline.read(self.results).tolist(), strict=False):
            draft_len, num_accepted, fault, *tokens = row
            tokens = tokens[: num_accepted if fault else num_accepted + 1]
            sources = proposal.sources[seq_idx]
            outputs[seq_idx] = StepOutput(
                tokens=tokens,
                num_accepted=num_accepted,
                draft_sources=sources if draft_len == proposal.lens[seq_idx] else sources[:draft_len],
                fault=Fault(fault),
                processor_error=self._processor_error(seq_idx, num_accepted) if fault else None,
                logprobs=self.observers.logprobs.rows(seq_idx, len(tokens)),
                evidence=self.observers.evidence.rows(seq_idx, len(tokens)),
            )
        for seq_idx, offset in self.observers.closing.changed_rows():
            outputs[seq_idx].changed_by_closing.add(offset)
        return outputs

    def _processor_error(self, seq_idx: int, offset: int) -> Exception | None:
        entry = self.batch.entries[seq_idx]  # a sequence with processors waits for the host, so its bound is exact
        return self.processor_errors.get((entry.slot, entry.end_bound + offset))


class Sampler:
    """Turns the target's hidden states into new tokens, and commits those to the device's tables."""

    def __init__(self, model: LanguageModel, device_state: DeviceState, drafts: DraftBuffer, hidden: Tensor) -> None:
        """`hidden` is [rows, width], where each forward pass leaves its output."""
        self._model = model
        self._device_state = device_state
        self._drafts = drafts
        self._hidden = hidden

    def launch(self, batch: StepBatch, target_pass: PaddedBatch, draft_lens: Sequence[int]) -> SamplerOutput:
        """Fills the masks, and launches the stage on the output of `target_pass`. `draft_lens` is by seq_idx."""
        timeline = self._device_state.timeline
        # With an empty draft all rules draw the same token, and the coupled rule does so most cheaply.
        rules = [batch.entries[i].seq.sampling.rule if draft_lens[i] else Rule.COUPLED for i in batch.sampled_indices]
        query_lens = [1 + draft_lens[seq_idx] for seq_idx in batch.sampled_indices]
        padded = batch.pad(batch.sampled_indices, query_lens, eager=not self._fits_graphs(batch, rules))
        rows = padded.rows()

        started = timeline.host_clock()
        masks = batch.masks.batch_masks(rows)
        mask_seconds = timeline.host_clock() - started
        num_masks = sum(1 + draft_lens[seq_idx] for seq_idx in batch.masks.seqs)

        query_ends = target_pass.query_start[1:]
        hidden_rows: list[int] = []  # each sequence's last confirmed token, and its draft
        for seq_idx, query_len in zip(batch.sampled_indices, query_lens, strict=True):
            hidden_rows += range(query_ends[seq_idx] - query_len, query_ends[seq_idx])
        results, observers = self._launch_stage(batch, padded, rows, hidden_rows, rules, masks)
        errors = self._device_state.logits_pipeline.take_processor_errors()
        return SamplerOutput(batch, timeline.download(results), observers, errors, mask_seconds, num_masks)

    def warm_up(self, batch: StepBatch, query_lens: Sequence[int]) -> None:
        """Launches the stage on padding alone, so that it is compiled and captured for this shape."""
        padded = batch.pad([PAD_INDEX] * len(query_lens), query_lens)
        self._launch_stage(batch, padded, padded.rows(), hidden_rows=[], rules=[], masks=None)

    def _fits_graphs(self, batch: StepBatch, rules: Sequence[Rule]) -> bool:
        # Without a fused kernel, each rule runs on a list of its own sequences, whose length would be in the shape.
        mixes_rules = self._device_state.kernels.verify is not None
        return batch.fits_graphs and (mixes_rules or set(rules) == {Rule.COUPLED})

    def _launch_stage(
        self,
        batch: StepBatch,
        padded: PaddedBatch,
        rows: Sequence[tuple[int, int]],
        hidden_rows: list[int],
        rules: Sequence[Rule],
        masks: Masks | None,
    ) -> tuple[Tensor, _HostObservers]:
        state = self._device_state
        width = max(padded.shape.query_bounds) - 1  # K
        logit_rows, flags = batch.logit_rows(rows, width, padded.eager, masks)
        roles = None
        if logit_rows.roles is not None:  # each sequence's path is that of its first row
            first_rows = int_tensor(padded.query_start[:-1]).clamp_(max=len(rows) - 1)
            roles = Roles(logit_rows.roles.words, logit_rows.roles.paths[first_rows])
        inputs = self._verify_inputs(padded, hidden_rows, padded.pad(rules, Rule.COUPLED), roles)

        observers = _HostObservers(
            SampleLogprobs(batch, padded), SampleEvidence(batch, padded), ClosingMonitor(state, batch, rows, width)
        )
        is_observed = any(observer.is_needed for observer in observers)
        rules_in_use = frozenset([*rules] or [Rule.COUPLED]) if state.kernels.verify is None else frozenset(Rule)
        static_args = _StaticArgs(flags, rules_in_use, observers if is_observed else None)
        eager = padded.eager or is_observed
        return state.launcher.run(self._sample_stage, static_args, logit_rows, inputs, eager=eager), observers

    def _verify_inputs(
        self, padded: PaddedBatch, hidden_rows: list[int], rules: list[Rule], roles: Roles | None
    ) -> _VerifyInputs:
        num_rows = padded.shape.num_rows
        width = max(padded.shape.query_bounds) - 1
        # A sequence of padding may have no row. It then points at one that is not its own.
        draft_lens = np.maximum(np.array(padded.query_lens) - 1, 0)
        first_rows = np.minimum(padded.query_start[:-1], num_rows - 1)
        score_rows = first_rows[:, None] + np.minimum(np.arange(width + 1), draft_lens[:, None])
        return _VerifyInputs(
            slots=int_tensor(padded.slots),
            hidden_rows=int_tensor(hidden_rows + [0] * (num_rows - len(hidden_rows))),
            max_draft_lens=torch.from_numpy(draft_lens),
            score_rows=torch.from_numpy(score_rows),
            prob_rows=self._drafts.prob_rows(padded.slots, width),
            rules=int_tensor(rules),
            rejection_seqs=self._seqs_under(Rule.REJECTION, rules),
            block_seqs=self._seqs_under(Rule.BLOCK, rules),
            roles=roles,
        )

    def _seqs_under(self, rule: Rule, rules: Sequence[Rule]) -> Tensor | None:
        """Lists the sequences that a rule verifies. None if `verify` needs no such list."""
        if self._device_state.kernels.verify is not None or rule not in rules:
            return None
        return int_tensor([index for index, other in enumerate(rules) if other == rule])

    def _sample_stage(self, args: _StaticArgs, rows: LogitRows, inputs: _VerifyInputs) -> Tensor:
        kernels = self._device_state.kernels
        observers = args.observers
        hidden = self._hidden.index_select(0, inputs.hidden_rows)
        # The lm_head may skip masked tokens, unless an observer needs the raw logits.
        logits = self._model.logits(hidden, rows.masks if observers is None else None)
        if observers is not None:
            observers.logprobs.keep(logits, "raw_logprobs")
            observers.evidence.keep(kernels, logits, rows.masks)
            observers.closing.draw_without_closing(logits)
        scores = self._device_state.logits_pipeline(logits, rows, args.flags)

        verify_batch = self._verify_batch(scores, inputs, args.rules_in_use)
        by_rule = {Rule.REJECTION: inputs.rejection_seqs, Rule.BLOCK: inputs.block_seqs}
        num_accepted, next_tokens, faults = verify(kernels, verify_batch, by_rule)
        tokens = pad(verify_batch.x, (0, 1)).scatter(1, num_accepted[:, None], next_tokens[:, None])  # [B, K + 1]
        self._commit(tokens, num_accepted, inputs, args.flags)

        if observers is not None:
            observers.logprobs.keep(scores, "processed_logprobs")
            observers.logprobs.rank(kernels, tokens)
            observers.evidence.gather(tokens)
        return torch.cat([torch.stack([verify_batch.lengths, num_accepted, faults.long()], dim=1), tokens], dim=1)

    def _verify_batch(self, scores: Tensor, inputs: _VerifyInputs, rules_in_use: frozenset[Rule]) -> VerifyBatch:
        state = self._device_state.slot_state
        slots = inputs.slots
        width = inputs.prob_rows.shape[1]
        draft_tokens, draft_lens = self._drafts.take(slots, inputs.max_draft_lens, width)
        lengths = state.lengths[slots][:, None]
        offsets = torch.arange(width + 1, device=state.device)
        return VerifyBatch(
            scores=scores,
            rows=inputs.score_rows,
            x=draft_tokens,
            lengths=draft_lens,
            draft_probs=self._drafts.probs,
            draft_prob_rows=inputs.prob_rows,
            rules=inputs.rules,
            rules_in_use=rules_in_use,
            seeds=state.seeds[slots],
            greedy=state.greedy[slots],
            counters=noise.by_position(lengths + offsets),
            test_counters=noise.by_round(noise.Stream.TEST, lengths, offsets[:-1]),
        )

    def _commit(self, tokens: Tensor, num_accepted: Tensor, inputs: _VerifyInputs, flags: PipelineFlags) -> None:
        """Appends the accepted tokens and the target's own to each slot, and counts them for penalties."""
        state = self._device_state.slot_state
        counts = None
        if flags.penalties:
            roles = inputs.roles
            is_counted = torch.ones_like(tokens, dtype=torch.bool) if roles is None else roles.counts(tokens)
            counts = (state.token_counts, is_counted)
        num_new = (num_accepted + 1) * (inputs.slots != state.pad_slot)  # padding keeps its length
        self._device_state.kernels.commit(state.tokens, state.lengths, inputs.slots, tokens, num_new, counts)

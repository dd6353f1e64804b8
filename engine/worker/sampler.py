"""The end of a step, as one stage: the lm_head, the logits pipeline, verify and commit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.engine.models.base import LanguageModel
from surefoot.engine.worker.closing_monitor import ClosingMonitor
from surefoot.engine.worker.logprobs import SampleLogprobs
from surefoot.engine.worker.step_output import StepOutput
from surefoot.kernels.runtime.inputs import PaddedBatch
from surefoot.kernels.runtime.launcher import Deferred
from surefoot.kernels.runtime.transfer import Download
from surefoot.kernels.types import Fault, Roles, Rule, VerifyBatch
from surefoot.sampling import noise
from surefoot.sampling.batch import StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.sampling.pipeline import LogitRows, PipelineFlags, ProcessorErrors
from surefoot.spec_decode.draft_buffer import DraftBuffer
from surefoot.spec_decode.proposer import Proposal
from surefoot.spec_decode.verifier import verify


class _HostObservers(NamedTuple):
    """Logprobs and the closing monitor. They keep tensors for the host, so a step that has either runs eagerly."""

    logprobs: SampleLogprobs
    closing: ClosingMonitor


class _StaticArgs(NamedTuple):
    flags: PipelineFlags
    rules_in_use: frozenset[Rule]
    observers: _HostObservers | None


class _VerifyInputs(NamedTuple):
    """The host's part of a `VerifyBatch`, for B sequences, padding included, with drafts of up to K tokens."""

    slots: Tensor  # [B]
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

    def read(self, proposal: Proposal) -> dict[int, StepOutput]:
        """Waits for the device, and returns each sampled sequence's output by seq_idx."""
        outputs = {}
        for seq_idx, row in zip(self.batch.sampled_indices, self.results.result().tolist(), strict=False):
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
            )
        for seq_idx, offset in self.observers.closing.changed_rows():
            outputs[seq_idx].changed_by_closing.add(offset)
        return outputs

    def _processor_error(self, seq_idx: int, offset: int) -> Exception | None:
        entry = self.batch.entries[seq_idx]  # a sequence with processors waits for the host, so its bound is exact
        return self.processor_errors.get((entry.slot, entry.end_bound + offset))


class Sampler:
    """Turns the target's hidden states into new tokens, and commits those to the device's tables."""

    def __init__(self, model: LanguageModel, device_state: DeviceState, drafts: DraftBuffer) -> None:
        self._model = model
        self._device_state = device_state
        self._drafts = drafts

    def launch(
        self, batch: StepBatch, target_pass: PaddedBatch, draft_lens: Sequence[int], hidden: Deferred[Tensor]
    ) -> SamplerOutput:
        """Launches the stage on the output of the pass that `target_pass` describes. `draft_lens` is by seq_idx."""
        padded, hidden_rows = _sampled_rows(batch, target_pass, draft_lens)
        width = max(padded.shape.query_bounds) - 1  # K
        rows = padded.rows()
        logit_rows, flags = batch.logit_rows(rows, width)
        rules = _rules(batch, padded, draft_lens)
        roles = (
            batch.masks.batch_roles([(seq_idx, 0) for seq_idx in padded.seq_indices], width)
            if flags.penalties
            else None
        )
        inputs = self._verify_inputs(padded, width, rules, roles)

        observers = _HostObservers(
            SampleLogprobs(batch, padded), ClosingMonitor(self._device_state, batch, rows, width)
        )
        is_observed = observers.logprobs.is_needed or observers.closing.is_needed
        static_args = _StaticArgs(flags, frozenset(rules), observers if is_observed else None)
        eager = padded.eager or flags.needs_eager or is_observed
        results = self._device_state.launcher.run(
            self._sample_stage, static_args, hidden, hidden_rows, logit_rows, inputs, eager=eager
        )
        download = Download(results.value)
        return SamplerOutput(batch, download, observers, self._device_state.logits_pipeline.take_processor_errors())

    def _verify_inputs(self, padded: PaddedBatch, width: int, rules: list[Rule], roles: Roles | None) -> _VerifyInputs:
        draft_lens = [query_len - 1 for query_len in padded.query_lens]
        score_rows = [
            [first_row + min(offset, draft_len) for offset in range(width + 1)]
            for first_row, draft_len in zip(padded.query_start, draft_lens, strict=False)
        ]
        return _VerifyInputs(
            slots=torch.tensor(padded.slots),
            max_draft_lens=torch.tensor(draft_lens),
            score_rows=torch.tensor(score_rows),
            prob_rows=self._drafts.prob_rows(padded.seq_indices, width),
            rules=torch.tensor(rules),
            rejection_seqs=self._seqs_under(Rule.REJECTION, rules),
            block_seqs=self._seqs_under(Rule.BLOCK, rules),
            roles=roles,
        )

    def _seqs_under(self, rule: Rule, rules: Sequence[Rule]) -> Tensor | None:
        """Lists the sequences that a rule verifies, padded by repeating them. None if `verify` needs no such list."""
        if self._device_state.kernels.verify is not None or rule not in rules:
            return None
        indices = [index for index, other in enumerate(rules) if other == rule]
        num_pad = self._device_state.launcher.num_pad(len(indices), len(rules))
        return torch.tensor(list(islice(cycle(indices), len(indices) + num_pad)))

    def _sample_stage(
        self, args: _StaticArgs, hidden: Tensor, hidden_rows: Tensor | None, rows: LogitRows, inputs: _VerifyInputs
    ) -> Tensor:
        kernels = self._device_state.kernels
        observers = args.observers
        if hidden_rows is not None:
            hidden = hidden[hidden_rows]
        # The lm_head may skip masked tokens, unless an observer needs the raw logits.
        logits = self._model.logits(hidden, rows.masks if observers is None else None)
        if observers is not None:
            observers.logprobs.keep(logits, "raw_logprobs")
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


def _sampled_rows(
    batch: StepBatch, target_pass: PaddedBatch, draft_lens: Sequence[int]
) -> tuple[PaddedBatch, list[int] | None]:
    """Describes the rows that need logits: each sampled sequence's last confirmed token, and its draft.

    Also returns where they lie among the forward pass's rows, or None if they are all of them, as with no prefill.
    """
    if not batch.has_prefill:
        return target_pass, None
    query_lens = [1 + draft_lens[seq_idx] for seq_idx in batch.sampled_indices]
    query_ends = target_pass.query_start[1:]
    hidden_rows: list[int] = []
    for seq_idx, query_len in zip(batch.sampled_indices, query_lens, strict=True):
        hidden_rows += range(query_ends[seq_idx] - query_len, query_ends[seq_idx])
    return batch.pad(batch.sampled_indices, query_lens, eager=True), hidden_rows


def _rules(batch: StepBatch, padded: PaddedBatch, draft_lens: Sequence[int]) -> list[Rule]:
    """Each sequence's verification rule."""
    # With an empty draft all rules draw the same token, and the coupled rule does so most cheaply.
    rules = [batch.entries[i].seq.sampling.rule if draft_lens[i] else Rule.COUPLED for i in batch.sampled_indices]
    return padded.pad(rules, rules[0])  # another rule for the padding would need another graph

"""Runs one step on the device: draft, one target pass, the logits pipeline, verify, commit.

Nothing here waits for the device, except for the drafts of constrained sequences. Results come back later.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.engine.models.decoder import Decoder
from surefoot.engine.models.features import Listener
from surefoot.engine.reply import Outcome, Reply
from surefoot.engine.scheduler import Work
from surefoot.engine.scoring import PromptLogprobs, ReplyLogprobs
from surefoot.engine.steering import Steering
from surefoot.kernels.interface import Fault, PagedBatch, ragged_rows
from surefoot.kernels.memory import Download, Stopwatch, upload
from surefoot.sampling.pipeline import LogitsPipeline
from surefoot.sampling.state import Rows
from surefoot.spec_decode.proposer import Draft, Load, Proposer, Result, Round, Seat
from surefoot.spec_decode.verifier import verify
from surefoot.structured.masks import StepMasks

Plan = Sequence[Work[Reply]]


@dataclass(frozen=True)
class Sampled:
    results: Download  # [sequences, 3 + drafts + 1]: drafted, accepted, fault, then the tokens
    logprobs: ReplyLogprobs
    steering: Steering

    def fill(self, outcomes: Sequence[Outcome], draft: Draft) -> None:
        for owner, (drafted, accepted, fault, *tokens) in enumerate(self.results.result().tolist()):
            outcome, sources = outcomes[owner], draft.sources[owner] if draft.sources else ["model"] * drafted
            outcome.sources = sources if drafted == draft.bounds[owner] else sources[:drafted]
            outcome.accepted, outcome.fault = accepted, Fault(fault)
            outcome.tokens = tokens[: accepted if fault else accepted + 1]
            outcome.logprobs = self.logprobs.of(owner, len(outcome.tokens))
        for owner, offset in self.steering.overruled():
            outcomes[owner].overruled.add(offset)


@dataclass(frozen=True)
class Launched:
    """A step whose results may still be on their way."""

    plan: Plan
    draft: Draft
    sampled: Sampled | None
    prompt_logprobs: dict[int, PromptLogprobs]  # by slot
    load: Load
    stopwatch: Stopwatch  # on all but the drafting


def _seat(work: Work[Reply]) -> Seat:
    return Seat(work.sequence, work.slot, work.start_bound + work.size, work.is_up_to_date)


class Runner:
    def __init__(
        self,
        model: Decoder,
        pipeline: LogitsPipeline,
        block_table: Tensor,
        proposer: Proposer | None,
        listener: Listener | None,
    ) -> None:
        self.model = model
        self.pipeline = pipeline
        self.proposer = proposer
        self.listener = listener
        self._block_table = block_table
        self._kernels = pipeline.kernels
        self._state = pipeline.state

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Launched:
        self._update_tables(plan)
        replies = [work.sequence for work in plan if work.samples]
        with StepMasks([reply.matcher for reply in replies], self._state.vocab_size, self._state.device) as masks:
            round_ = self._round(plan, masks)
            draft = self._draft(plan, round_)
            stopwatch = Stopwatch(self._state.device)
            hidden, prompt_logprobs = self._forward(plan, draft, round_.length_bound)
            sampled = self._sample(replies, round_, draft, self.model.logits(hidden)) if replies else None
        load = Load(round_.load.rows + sum(draft.bounds), len(replies), sum(draft.bounds))
        return Launched(plan, draft, sampled, prompt_logprobs, load, stopwatch.stop())

    def collect(
        self, launched: Launched, is_wanted: Callable[[Work[Reply]], bool]
    ) -> list[tuple[Work[Reply], Outcome]]:
        """Waits for a step, lets the proposer learn from it, and returns the outcomes that are still wanted."""
        pairs = [(work, Outcome()) for work in launched.plan]
        sampling = [(work, outcome) for work, outcome in pairs if work.samples]
        if launched.sampled is not None:
            launched.sampled.fill([outcome for _, outcome in sampling], launched.draft)
        for work, outcome in pairs:
            if work.slot in launched.prompt_logprobs:
                outcome.prompt_logprobs = launched.prompt_logprobs[work.slot].rows()
        if self.proposer is not None:
            self.proposer.clock(launched.load, launched.stopwatch.seconds)
        if launched.draft.review is not None:
            launched.draft.review([Result(o.tokens, o.accepted) if is_wanted(work) else None for work, o in sampling])
        return [(work, outcome) for work, outcome in pairs if is_wanted(work)]

    def _update_tables(self, plan: Plan) -> None:
        for work in plan:
            if work.is_admission:
                self._state.admit(work.slot, work.sequence.tokens, work.sequence.recipe)
            first, blocks = work.new_blocks
            if blocks:
                self._block_table[work.slot, first : first + len(blocks)] = upload(blocks, self._state.device)

    def _round(self, plan: Plan, masks: StepMasks) -> Round:
        sampling = [work for work in plan if work.samples]
        return Round(
            slots=upload([work.slot for work in sampling], self._state.device),
            seats=[_seat(work) for work in sampling],
            limits=[work.drafts for work in sampling],
            masks=masks,
            length_bound=max(work.start_bound + work.size + work.drafts for work in plan),
            load=Load(sum(work.size for work in plan), len(sampling)),
        )

    def _draft(self, plan: Plan, round_: Round) -> Draft:
        prefills = [_seat(work) for work in plan if work.is_prefill and work.sequence.max_drafts]
        if self.proposer is not None and prefills:
            self.proposer.keep_pace(prefills, round_.length_bound)
        if self.proposer is None or not any(round_.limits):
            return Draft.empty(round_.slots)
        draft = self.proposer.propose(round_)
        if any(draft.bounds):
            self._state.stage(round_.slots, draft.tokens)
        return draft

    def _forward(self, plan: Plan, draft: Draft, length_bound: int) -> tuple[Tensor, dict[int, PromptLogprobs]]:
        """Returns the hidden states that tokens are sampled from: a sequence's last confirmed token and its drafts."""
        state, device = self._state, self._state.device
        bounds = iter(draft.bounds)
        sizes = [work.size + (next(bounds) if work.samples else 0) for work in plan]
        slots = upload([work.slot for work in plan], device)
        starts = state.lengths[slots] - upload([work.back for work in plan], device)
        batch = PagedBatch.of(self._block_table, slots, starts, sizes, length_bound)
        hidden = self.model.forward(state.tokens[batch.slots, batch.positions], batch, self.listener)

        rows: list[int] = []
        prompt_logprobs = {}
        for work, size, end in zip(plan, sizes, accumulate(sizes), strict=True):
            if work.samples:
                rows.extend(range(end - size + work.size - 1, end))
            if work.is_prefill and work.sequence.unscored_from is not None:
                prompt_logprobs[work.slot] = PromptLogprobs(
                    self._kernels, self.model, state, work, hidden[end - size : end]
                )
        return hidden[upload(rows, device)], prompt_logprobs

    def _sample(self, replies: Sequence[Reply], round_: Round, draft: Draft, logits: Tensor) -> Sampled:
        state, slots, recipes = self._state, round_.slots, [reply.recipe for reply in replies]
        places = [(owner, offset) for owner, bound in enumerate(draft.bounds) for offset in range(bound + 1)]
        owners, offsets = ragged_rows([bound + 1 for bound in draft.bounds], state.device)
        rows = Rows(slots[owners], offsets, [recipes[owner] for owner, _ in places], max(draft.bounds))

        logprobs = ReplyLogprobs(replies, draft.bounds)
        logprobs.keep(logits, "raw_logprobs")
        masks = round_.masks.at(places)
        steering = Steering(self.pipeline, logits, rows, places, round_.masks)
        scores = self.pipeline(logits, rows, masks, round_.masks.roles(places, rows.depth))
        logprobs.keep(scores, "processed_logprobs")

        accepted, token, fault = verify(self._kernels, state, slots, draft, scores, [reply.rule for reply in replies])
        tokens = pad(draft.tokens, (0, 1)).scatter(1, accepted[:, None], token[:, None])
        state.commit(
            slots, tokens, accepted + 1, recipes, round_.masks.roles(list(enumerate(draft.bounds)), rows.depth)
        )
        logprobs.rank(self._kernels, tokens)
        results = torch.cat([torch.stack([draft.lengths, accepted, fault.long()], dim=1), tokens], dim=1)
        return Sampled(Download(results), logprobs, steering)

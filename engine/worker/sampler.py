"""The end of a step, as one stage: the output layer, the logits pipeline, verify and commit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.engine.core.sequence import SequenceState, StepOutput
from surefoot.engine.models.base import LanguageModel
from surefoot.engine.worker.budget_monitor import BudgetMonitor
from surefoot.engine.worker.logprobs import ReplyLogprobs
from surefoot.kernels.runtime.launcher import Deferred
from surefoot.kernels.runtime.memory import Download
from surefoot.kernels.types import Fault, Roles, Rule, VerifyBatch
from surefoot.sampling import noise
from surefoot.sampling.pipeline import LogitRows, PipelineFlags
from surefoot.spec_decode.config import MAX_DRAFTS
from surefoot.spec_decode.device_state import DeviceState
from surefoot.spec_decode.proposer import PAD_INDEX, Draft, Round
from surefoot.spec_decode.verifier import verify


class _Onlookers(NamedTuple):
    """They keep things on the host, so a step that has any is not replayed."""

    logprobs: ReplyLogprobs
    steering: BudgetMonitor


@dataclass(frozen=True)
class Sampled:
    results: Download  # [sequences, 3 + drafts + 1]: drafted, accepted, fault, then the tokens
    onlookers: _Onlookers

    def fill(self, outcomes: Sequence[StepOutput], draft: Draft) -> None:
        for owner, (drafted, accepted, fault, *tokens) in enumerate(self.results.result().tolist()[: len(outcomes)]):
            outcome, sources = outcomes[owner], draft.sources[owner] if draft.sources else ["model"] * drafted
            outcome.sources = sources if drafted == draft.bounds[owner] else sources[:drafted]
            outcome.accepted, outcome.fault = accepted, Fault(fault)
            outcome.tokens = tokens[: accepted if fault else accepted + 1]
            outcome.logprobs = self.onlookers.logprobs.of(owner, len(outcome.tokens))
        for owner, offset in self.onlookers.steering.overruled():
            outcomes[owner].overruled.add(offset)


class _Form(NamedTuple):
    needs: PipelineFlags
    rules_in_use: frozenset[Rule]
    onlookers: _Onlookers | None


class _Docket(NamedTuple):
    """The sequences of a step, then any dummies. `VerifyBatch` gives the shapes."""

    slots: Tensor
    bounds: Tensor
    rows: Tensor
    draft_prob_rows: Tensor
    rules: Tensor
    by_rejection: Tensor | None
    by_block: Tensor | None
    roles: Roles | None


class Sampler:
    def __init__(self, model: LanguageModel, device_state: DeviceState) -> None:
        self._model, self._device_state = model, device_state

    def launch(
        self,
        replies: Sequence[SequenceState],
        round_: Round,
        draft: Draft,
        hidden: Deferred[Tensor],
        picked: list[int] | None,
    ) -> Sampled:
        """`picked` lists the rows of `hidden` that belong to the round, if a prefill has others there."""
        device_state, launcher = self._device_state, self._device_state.launcher
        owners = list(range(len(replies))) if picked else device_state.padded(round_, range(len(replies)))
        bounds = [*draft.bounds, *[0] * (len(owners) - len(replies))]
        frame = launcher.frame([bound + 1 for bound in bounds], round_.length_bound, eager=bool(picked))
        width = max(frame.bounds) - 1
        places = [(owner, offset) for owner, bound in zip(owners, bounds, strict=True) for offset in range(bound + 1)]
        places += [(PAD_INDEX, 0)] * (frame.rows - len(places))
        rows, needs = device_state.rows(round_, places, width)

        # With nothing drafted all rules draw the same token, and the coupled one does so most cheaply.
        rules = [Rule[replies[i].rule.upper()] if bound else Rule.COUPLED for i, bound in enumerate(draft.bounds)]
        rules += rules[:1] * (len(owners) - len(replies))  # another rule for the dummies would need another graph
        firsts = accumulate((bound + 1 for bound in bounds), initial=0)
        docket = _Docket(
            torch.tensor(device_state.slots(round_, owners)),
            torch.tensor(bounds),
            torch.tensor([[at + min(j, n) for j in range(width + 1)] for at, n in zip(firsts, bounds, strict=False)]),
            torch.tensor(
                [[draft.draft_prob_rows.get((i, j), 0) for j in range(width)] for i in owners], dtype=torch.int64
            ),
            torch.tensor(rules),
            self._users(rules, Rule.REJECTION),
            self._users(rules, Rule.BLOCK),
            round_.masks.roles([(owner, 0) for owner in owners], width) if needs.penalties else None,
        )
        onlookers = _Onlookers(ReplyLogprobs(replies, draft.bounds), BudgetMonitor(device_state, round_, places, width))
        is_watched = onlookers.logprobs.is_wanted or onlookers.steering.is_wanted
        form = _Form(needs, frozenset(rules), onlookers if is_watched else None)
        eager = bool(picked or needs.samplings or is_watched)
        results = launcher.run(self._sample, form, hidden, picked, rows, docket, eager=eager)
        return Sampled(Download(results.value), onlookers)

    def _users(self, rules: Sequence[Rule], rule: Rule) -> Tensor | None:
        if self._device_state.kernels.verify is not None or rule not in rules:
            return None
        users = [owner for owner, own in enumerate(rules) if own == rule]
        return torch.tensor(
            list(islice(cycle(users), len(users) + self._device_state.launcher.padding(len(users), len(rules))))
        )

    def _sample(self, form: _Form, hidden: Tensor, picked: Tensor | None, rows: LogitRows, docket: _Docket) -> Tensor:
        device_state, state, slots, onlookers = (
            self._device_state,
            self._device_state.state,
            docket.slots,
            form.onlookers,
        )
        logits = self._model.logits(hidden if picked is None else hidden[picked], None if onlookers else rows.masks)
        if onlookers is not None:
            onlookers.logprobs.keep(logits, "raw_logprobs")
            onlookers.steering.draw_freely(logits)
        scores = device_state.pipeline(logits, rows, form.needs)

        case = self._case(scores, docket, form.rules_in_use)
        lists = {Rule.REJECTION: docket.by_rejection, Rule.BLOCK: docket.by_block}
        accepted, token, fault = verify(
            device_state.kernels, case, {rule: x for rule, x in lists.items() if x is not None}
        )
        tokens, tally = pad(case.x, (0, 1)).scatter(1, accepted[:, None], token[:, None]), None
        if form.needs.penalties:
            counted = torch.ones_like(tokens, dtype=torch.bool) if docket.roles is None else docket.roles.counts(tokens)
            tally = state.counts, counted
        device_state.kernels.commit(
            state.tokens, state.lengths, slots, tokens, (accepted + 1) * (slots != state.pad_slot), tally
        )
        if onlookers is not None:
            onlookers.logprobs.keep(scores, "processed_logprobs")
            onlookers.logprobs.rank(device_state.kernels, tokens)
        return torch.cat([torch.stack([case.lengths, accepted, fault.long()], dim=1), tokens], dim=1)

    def _case(self, scores: Tensor, docket: _Docket, rules_in_use: frozenset[Rule]) -> VerifyBatch:
        device_state, state, slots, width = (
            self._device_state,
            self._device_state.state,
            docket.slots,
            docket.draft_prob_rows.shape[1],
        )
        lengths = docket.bounds
        if width:
            lengths = lengths.minimum(device_state.cuts[slots])
            device_state.cuts.index_fill_(0, slots, MAX_DRAFTS)
        ends, offsets = state.lengths[slots][:, None], torch.arange(width + 1, device=state.device)
        return VerifyBatch(
            scores=scores,
            rows=docket.rows,
            x=state.staged(slots, width),
            lengths=lengths,
            draft_probs=device_state.draft_probs,
            draft_prob_rows=docket.draft_prob_rows,
            rules=docket.rules,
            rules_in_use=rules_in_use,
            seeds=state.seeds[slots],
            greedy=state.greedy[slots],
            counters=noise.by_position(ends + offsets),
            test_counters=noise.by_round(noise.Stream.TEST, ends, offsets[:-1]),
        )

"""The end of a step, as one stage: the output layer, the logits pipeline, verify and commit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.engine.core.sequence import Outcome, Reply
from surefoot.engine.models.base import LanguageModel
from surefoot.engine.worker.budget_monitor import Steering
from surefoot.engine.worker.logprobs import ReplyLogprobs
from surefoot.kernels.runtime.launcher import Later
from surefoot.kernels.runtime.memory import Download
from surefoot.kernels.types import Case, Fault, Roles, Rule
from surefoot.sampling import noise
from surefoot.sampling.pipeline import Needs, Rows
from surefoot.spec_decode.config import MAX_DRAFTS
from surefoot.spec_decode.device_state import Rig
from surefoot.spec_decode.proposer import NOBODY, Draft, Round
from surefoot.spec_decode.verifier import verify


class _Onlookers(NamedTuple):
    """They keep things on the host, so a step that has any is not replayed."""

    logprobs: ReplyLogprobs
    steering: Steering


@dataclass(frozen=True)
class Sampled:
    results: Download  # [sequences, 3 + drafts + 1]: drafted, accepted, fault, then the tokens
    onlookers: _Onlookers

    def fill(self, outcomes: Sequence[Outcome], draft: Draft) -> None:
        for owner, (drafted, accepted, fault, *tokens) in enumerate(self.results.result().tolist()[: len(outcomes)]):
            outcome, sources = outcomes[owner], draft.sources[owner] if draft.sources else ["model"] * drafted
            outcome.sources = sources if drafted == draft.bounds[owner] else sources[:drafted]
            outcome.accepted, outcome.fault = accepted, Fault(fault)
            outcome.tokens = tokens[: accepted if fault else accepted + 1]
            outcome.logprobs = self.onlookers.logprobs.of(owner, len(outcome.tokens))
        for owner, offset in self.onlookers.steering.overruled():
            outcomes[owner].overruled.add(offset)


class _Form(NamedTuple):
    needs: Needs
    rules_in_use: frozenset[Rule]
    onlookers: _Onlookers | None


class _Docket(NamedTuple):
    """The sequences of a step, then any dummies. `Case` gives the shapes."""

    slots: Tensor
    bounds: Tensor
    rows: Tensor
    law_rows: Tensor
    rules: Tensor
    by_rejection: Tensor | None
    by_block: Tensor | None
    roles: Roles | None


class Sampler:
    def __init__(self, model: LanguageModel, rig: Rig) -> None:
        self._model, self._rig = model, rig

    def launch(
        self, replies: Sequence[Reply], round_: Round, draft: Draft, hidden: Later[Tensor], picked: list[int] | None
    ) -> Sampled:
        """`picked` lists the rows of `hidden` that belong to the round, if a prefill has others there."""
        rig, launcher = self._rig, self._rig.launcher
        owners = list(range(len(replies))) if picked else rig.padded(round_, range(len(replies)))
        bounds = [*draft.bounds, *[0] * (len(owners) - len(replies))]
        frame = launcher.frame([bound + 1 for bound in bounds], round_.length_bound, eager=bool(picked))
        width = max(frame.bounds) - 1
        places = [(owner, offset) for owner, bound in zip(owners, bounds, strict=True) for offset in range(bound + 1)]
        places += [(NOBODY, 0)] * (frame.rows - len(places))
        rows, needs = rig.rows(round_, places, width)

        # With nothing drafted all rules draw the same token, and the coupled one does so most cheaply.
        rules = [Rule[replies[i].rule.upper()] if bound else Rule.COUPLED for i, bound in enumerate(draft.bounds)]
        rules += rules[:1] * (len(owners) - len(replies))  # another rule for the dummies would need another graph
        firsts = accumulate((bound + 1 for bound in bounds), initial=0)
        docket = _Docket(
            torch.tensor(rig.slots(round_, owners)),
            torch.tensor(bounds),
            torch.tensor([[at + min(j, n) for j in range(width + 1)] for at, n in zip(firsts, bounds, strict=False)]),
            torch.tensor([[draft.law_rows.get((i, j), 0) for j in range(width)] for i in owners], dtype=torch.int64),
            torch.tensor(rules),
            self._users(rules, Rule.REJECTION),
            self._users(rules, Rule.BLOCK),
            round_.masks.roles([(owner, 0) for owner in owners], width) if needs.penalties else None,
        )
        onlookers = _Onlookers(ReplyLogprobs(replies, draft.bounds), Steering(rig, round_, places, width))
        is_watched = onlookers.logprobs.is_wanted or onlookers.steering.is_wanted
        form = _Form(needs, frozenset(rules), onlookers if is_watched else None)
        eager = bool(picked or needs.recipes or is_watched)
        results = launcher.run(self._sample, form, hidden, picked, rows, docket, eager=eager)
        return Sampled(Download(results.value), onlookers)

    def _users(self, rules: Sequence[Rule], rule: Rule) -> Tensor | None:
        if self._rig.kernels.verify is not None or rule not in rules:
            return None
        users = [owner for owner, own in enumerate(rules) if own == rule]
        return torch.tensor(list(islice(cycle(users), len(users) + self._rig.launcher.padding(len(users), len(rules)))))

    def _sample(self, form: _Form, hidden: Tensor, picked: Tensor | None, rows: Rows, docket: _Docket) -> Tensor:
        rig, state, slots, onlookers = self._rig, self._rig.state, docket.slots, form.onlookers
        logits = self._model.logits(hidden if picked is None else hidden[picked], None if onlookers else rows.masks)
        if onlookers is not None:
            onlookers.logprobs.keep(logits, "raw_logprobs")
            onlookers.steering.draw_freely(logits)
        scores = rig.pipeline(logits, rows, form.needs)

        case = self._case(scores, docket, form.rules_in_use)
        lists = {Rule.REJECTION: docket.by_rejection, Rule.BLOCK: docket.by_block}
        accepted, token, fault = verify(rig.kernels, case, {rule: x for rule, x in lists.items() if x is not None})
        tokens, tally = pad(case.x, (0, 1)).scatter(1, accepted[:, None], token[:, None]), None
        if form.needs.penalties:
            counted = torch.ones_like(tokens, dtype=torch.bool) if docket.roles is None else docket.roles.counts(tokens)
            tally = state.counts, counted
        rig.kernels.commit(state.tokens, state.lengths, slots, tokens, (accepted + 1) * (slots != state.spare), tally)
        if onlookers is not None:
            onlookers.logprobs.keep(scores, "processed_logprobs")
            onlookers.logprobs.rank(rig.kernels, tokens)
        return torch.cat([torch.stack([case.lengths, accepted, fault.long()], dim=1), tokens], dim=1)

    def _case(self, scores: Tensor, docket: _Docket, rules_in_use: frozenset[Rule]) -> Case:
        rig, state, slots, width = self._rig, self._rig.state, docket.slots, docket.law_rows.shape[1]
        lengths = docket.bounds
        if width:
            lengths = lengths.minimum(rig.cuts[slots])
            rig.cuts.index_fill_(0, slots, MAX_DRAFTS)
        ends, offsets = state.lengths[slots][:, None], torch.arange(width + 1, device=state.device)
        return Case(
            scores=scores,
            rows=docket.rows,
            x=state.staged(slots, width),
            lengths=lengths,
            laws=rig.laws,
            law_rows=docket.law_rows,
            rules=docket.rules,
            rules_in_use=rules_in_use,
            seeds=state.seeds[slots],
            greedy=state.greedy[slots],
            counters=noise.by_position(ends + offsets),
            test_counters=noise.by_round(noise.Stream.TEST, ends, offsets[:-1]),
        )

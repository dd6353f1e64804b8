"""Decides how much of each draft to keep, and draws the token that follows it. Every rule here leaves the text
distributed exactly as the target's. A draft of length 0 makes each of them plain sampling.

As in the papers, p is the target's distribution, q the drafter's and x the draft.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.kernels.base import Kernels
from surefoot.kernels.types import Rule, VerifyBatch, VerifyResult

_SEQUENCES_AT_ONCE = 8  # comparing p and q takes several [sequences, drafts, vocab] tensors


@dataclass(frozen=True)
class RuleBatch:
    """The sequences of a `VerifyBatch` that one rule judges."""

    kernels: Kernels
    scores: Tensor  # [rows, vocab], out of the logits pipeline
    rows: Tensor  # [B, K + 1] the row of scores that follows j drafts; past a draft's end, its last row again
    x: Tensor  # [B, K]
    lengths: Tensor  # [B]
    q: Tensor | None  # [B, K, vocab], for the rules that need it
    seeds: Tensor  # [B]
    greedy: Tensor  # [B]
    counters: Tensor  # [B, K + 1]
    test_counters: Tensor  # [B, K]

    @property
    def offsets(self) -> Tensor:
        return torch.arange(self.rows.shape[1], device=self.rows.device)

    def uniforms(self) -> Tensor:
        """[B, K], new in every round."""
        return self.kernels.uniform(self.seeds[:, None].expand_as(self.x).contiguous(), self.test_counters)

    def draw(self, scores: Tensor, owners: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Draws with the noise of each row's position."""
        return self.kernels.draw(scores, self.seeds[owners], self.counters[owners, offsets], self.greedy[owners])


def _leading(passed: Tensor) -> Tensor:
    """[B, K] -> [B]: how many in a row are true from the start."""
    return passed.cumprod(1).sum(1)


def _at(values: Tensor, index: Tensor) -> Tensor:
    """values[b, index[b]] for each b."""
    return values[torch.arange(len(index), device=index.device), index]


def coupled(trial: RuleBatch) -> VerifyResult:
    """Keeps a draft while it is the very token that the target draws, so the text does not depend on the drafter.
    A drafter that shares the target's Gumbel noise often agrees with it (Daliri et al., arXiv 2408.07978)."""
    # Rows are drawn where they lie, each with its sequence and offset, to spare a copy of the scores.
    owners, offsets = (trial.rows.new_zeros(len(trial.scores)) for _ in range(2))
    owners[trial.rows] = torch.arange(len(trial.rows), device=owners.device)[:, None]
    offsets[trial.rows] = trial.rows - trial.rows[:, :1]
    tokens, faults = (drawn[trial.rows] for drawn in trial.draw(trial.scores, owners, offsets))
    agrees = (tokens[:, :-1] == trial.x) & (faults[:, :-1] == 0) & (trial.offsets[:-1] < trial.lengths[:, None])
    accepted = _leading(agrees)
    return VerifyResult(accepted, _at(tokens, accepted), _at(faults, accepted))


class _Probs:
    """p and q, laid side by side for the rules that compare them."""

    def __init__(self, trial: RuleBatch) -> None:
        assert trial.q is not None
        self.trial, self.q = trial, trial.q
        x = trial.x[:, :, None]
        self.p = trial.scores[trial.rows[:, :-1]].softmax(2)  # [B, K, vocab]
        self.p_x, self.q_x = self.p.gather(2, x)[:, :, 0], self.q.gather(2, x)[:, :, 0]  # [B, K]
        # A draft also ends where the target has no distribution. That depends on the prefix alone.
        self.drafted = (trial.offsets[:-1] < trial.lengths[:, None]) & ~self.p_x.isnan()
        self.lengths = _leading(self.drafted)

    def conclude(self, accepted: Tensor, weight: Tensor) -> VerifyResult:
        """The next token: from p after a whole draft, and otherwise from the residual max(weight p - q, 0)."""
        trial, at = self.trial, accepted.clamp(max=self.p.shape[1] - 1)
        residual = (weight[:, None] * _at(self.p, at) - _at(self.q, at)).clamp(min=0)
        # Where p and q differ only by rounding, a rejection can leave no residual.
        rejected = (accepted < self.lengths) & (residual.amax(1) > 0)
        scores = torch.where(rejected[:, None], residual.log(), trial.scores[_at(trial.rows, accepted)])
        # A position's noise is safe here: only this draw reads it, and the position is then final.
        return VerifyResult(accepted, *trial.draw(scores, torch.arange(len(at), device=at.device), accepted))


def rejection(trial: RuleBatch) -> VerifyResult:
    """Accepts each token with probability min(1, p / q), until one fails (Leviathan et al., arXiv 2211.17192)."""
    odds = _Probs(trial)
    accepted = _leading((trial.uniforms() * odds.q_x < odds.p_x) & odds.drafted)
    return odds.conclude(accepted, weight=torch.ones_like(odds.p_x[:, 0]))


def block(trial: RuleBatch) -> VerifyResult:
    """Judges every prefix of the draft and keeps the longest that passes, so a later token that the target likes
    can save an earlier one. On average it keeps at least as much as `rejection` (Sun et al., arXiv 2403.10444)."""
    odds = _Probs(trial)
    chain = [torch.ones_like(odds.p_x[:, 0])]
    for ratio in (odds.p_x / odds.q_x).unbind(1):
        chain.append((chain[-1] * ratio).clamp(max=1))
    weights = torch.stack(chain, dim=1)  # [B, K + 1] the chance that the first j tokens are kept

    sizes, w = trial.offsets[1:], weights[:, 1:]
    spare = pad((w[:, :-1, None] * odds.p[:, 1:] - odds.q[:, 1:]).clamp(min=0).sum(2), (0, 1))
    chance = torch.where(sizes == odds.lengths[:, None], w, spare / (spare + (1 - w)))
    accepted = (sizes * ((trial.uniforms() < chance) & (sizes <= odds.lengths[:, None]))).amax(1)
    return odds.conclude(accepted, weight=_at(weights, accepted))


RULES: dict[Rule, Callable[[RuleBatch], VerifyResult]] = {
    Rule.COUPLED: coupled,
    Rule.REJECTION: rejection,
    Rule.BLOCK: block,
}


def _trial(kernels: Kernels, case: VerifyBatch, chosen: Tensor | slice, rule: Rule) -> RuleBatch:
    x, q = case.x[chosen], None
    if rule != Rule.COUPLED:
        is_certain = case.draft_prob_rows[chosen, :, None] == 0
        q = case.draft_probs[case.draft_prob_rows[chosen]].masked_fill_(is_certain, 0)
        q.scatter_add_(2, x[:, :, None], is_certain.float())
    noise = (part[chosen] for part in (case.seeds, case.greedy, case.counters, case.test_counters))
    return RuleBatch(kernels, case.scores, case.rows[chosen], x, case.lengths[chosen], q, *noise)


def verify(kernels: Kernels, case: VerifyBatch, users: Mapping[Rule, Tensor]) -> VerifyResult:
    """`users` lists the sequences of each rule in use but the coupled one. A list may repeat its entries."""
    if kernels.verify is not None:
        return kernels.verify(case)
    if case.x.shape == (len(case.scores), 0):  # every rule comes to this, and a small model's step feels each op
        drawn = kernels.draw(case.scores, case.seeds, case.counters.flatten(), case.greedy)
        return VerifyResult(case.lengths, *drawn)
    if len(case.rules_in_use) == 1 and len(case.x) <= _SEQUENCES_AT_ONCE:
        [rule] = case.rules_in_use
        return RULES[rule](_trial(kernels, case, slice(None), rule))
    verdict = coupled(_trial(kernels, case, slice(None), Rule.COUPLED))
    for rule, sequences in users.items():
        for chosen in sequences.split(_SEQUENCES_AT_ONCE):
            for whole, part in zip(verdict, RULES[rule](_trial(kernels, case, chosen, rule)), strict=True):
                whole[chosen] = part
    return verdict

"""The verifier: decides how much of each draft to accept, and draws the token that follows it.

Every rule here leaves the text distributed exactly as the target's. With an empty draft, each is plain sampling.
As in the papers, p is the target's distribution, q the drafter's and x the draft. B is the number of sequences, and K
the longest draft.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.kernels.base import Kernels
from surefoot.kernels.types import Rule, VerifyBatch, VerifyResult

_MAX_SEQS_AT_ONCE = 8  # comparing p and q takes several [sequences, drafts, vocab] tensors


@dataclass(frozen=True)
class RuleBatch:
    """The sequences of a `VerifyBatch` that one rule verifies."""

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
        """Returns [B, K] uniform numbers for the ratio tests, new in every step."""
        return self.kernels.uniform(self.seeds[:, None].expand_as(self.x).contiguous(), self.test_counters)

    def draw(self, scores: Tensor, seq_indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Draws a token from each row of scores, with the noise of its position. Also returns the faults."""
        return self.kernels.draw(
            scores, self.seeds[seq_indices], self.counters[seq_indices, offsets], self.greedy[seq_indices]
        )


def _count_leading(passed: Tensor) -> Tensor:
    """[B, K] -> [B]: how many values are true before the first false."""
    return passed.cumprod(1).sum(1)


def _at(values: Tensor, index: Tensor) -> Tensor:
    """values[b, index[b]] for each b."""
    return values[torch.arange(len(index), device=index.device), index]


def coupled(batch: RuleBatch) -> VerifyResult:
    """Keeps a draft while it is the very token that the target draws, so the text does not depend on the drafter.
    A drafter that shares the target's Gumbel noise often agrees with it (Daliri et al., arXiv 2408.07978)."""
    # Rows are drawn where they lie, each with its sequence and offset, to avoid a copy of the scores.
    # A sequence of padding points at a row of another, which belongs to the first sequence that has it.
    owners = torch.arange(len(batch.rows), device=batch.rows.device)[:, None].expand_as(batch.rows)
    seq_indices = batch.rows.new_zeros(len(batch.scores))
    seq_indices.scatter_reduce_(0, batch.rows.flatten(), owners.flatten(), "amin", include_self=False)
    offsets = torch.arange(len(seq_indices), device=seq_indices.device) - batch.rows[seq_indices, 0]
    offsets.clamp_(0, batch.x.shape[1])
    tokens, faults = (drawn[batch.rows] for drawn in batch.draw(batch.scores, seq_indices, offsets))
    agrees = (tokens[:, :-1] == batch.x) & (faults[:, :-1] == 0) & (batch.offsets[:-1] < batch.lengths[:, None])
    accepted = _count_leading(agrees)
    return VerifyResult(accepted, _at(tokens, accepted), _at(faults, accepted))


class _Probs:
    """p and q, laid side by side for the rules that compare them."""

    def __init__(self, batch: RuleBatch) -> None:
        assert batch.q is not None
        self.batch = batch
        self.q = batch.q
        x = batch.x[:, :, None]
        self.p = batch.scores[batch.rows[:, :-1]].softmax(2)  # [B, K, vocab]
        self.p_x = self.p.gather(2, x)[:, :, 0]  # [B, K]
        self.q_x = self.q.gather(2, x)[:, :, 0]
        # A draft also ends where the target has no distribution. That depends on the prefix alone.
        self.drafted = (batch.offsets[:-1] < batch.lengths[:, None]) & ~self.p_x.isnan()
        self.lengths = _count_leading(self.drafted)

    def draw_next(self, accepted: Tensor, weight: Tensor) -> VerifyResult:
        """Draws the next token: from p after a whole draft, and otherwise from the residual max(weight p - q, 0)."""
        batch = self.batch
        at = accepted.clamp(max=self.p.shape[1] - 1)
        residual = (weight[:, None] * _at(self.p, at) - _at(self.q, at)).clamp(min=0)
        # Where p and q differ only by rounding, a rejection can leave no residual.
        rejected = (accepted < self.lengths) & (residual.amax(1) > 0)
        scores = torch.where(rejected[:, None], residual.log(), batch.scores[_at(batch.rows, accepted)])
        # A position's noise is safe here: only this draw reads it, and the position is then final.
        return VerifyResult(accepted, *batch.draw(scores, torch.arange(len(at), device=at.device), accepted))


def rejection(batch: RuleBatch) -> VerifyResult:
    """Accepts each token with probability min(1, p / q), until one fails (Leviathan et al., arXiv 2211.17192)."""
    probs = _Probs(batch)
    accepted = _count_leading((batch.uniforms() * probs.q_x < probs.p_x) & probs.drafted)
    return probs.draw_next(accepted, weight=torch.ones_like(probs.p_x[:, 0]))


def block(batch: RuleBatch) -> VerifyResult:
    """Tests every prefix of the draft and keeps the longest that passes, so a later token that the target likes
    can save an earlier one. On average it keeps at least as much as `rejection` (Sun et al., arXiv 2403.10444)."""
    probs = _Probs(batch)
    chain = [torch.ones_like(probs.p_x[:, 0])]
    for ratio in (probs.p_x / probs.q_x).unbind(1):
        chain.append((chain[-1] * ratio).clamp(max=1))
    weights = torch.stack(chain, dim=1)  # [B, K + 1] the chance that the first j tokens are kept

    sizes = batch.offsets[1:]
    w = weights[:, 1:]
    residual_mass = pad((w[:, :-1, None] * probs.p[:, 1:] - probs.q[:, 1:]).clamp(min=0).sum(2), (0, 1))
    chance = torch.where(sizes == probs.lengths[:, None], w, residual_mass / (residual_mass + (1 - w)))
    accepted = (sizes * ((batch.uniforms() < chance) & (sizes <= probs.lengths[:, None]))).amax(1)
    return probs.draw_next(accepted, weight=_at(weights, accepted))


RULES: dict[Rule, Callable[[RuleBatch], VerifyResult]] = {
    Rule.COUPLED: coupled,
    Rule.REJECTION: rejection,
    Rule.BLOCK: block,
}


def _rule_batch(kernels: Kernels, batch: VerifyBatch, chosen: Tensor | slice, rule: Rule) -> RuleBatch:
    """Selects some sequences of the batch, with their q if the rule needs it."""
    x = batch.x[chosen]
    q = None
    if rule != Rule.COUPLED:
        prob_rows = batch.draft_prob_rows[chosen]
        is_certain = prob_rows[:, :, None] == 0  # a copied token, whose q is one-hot
        q = batch.draft_probs[prob_rows].masked_fill_(is_certain, 0)
        q.scatter_add_(2, x[:, :, None], is_certain.float())
    return RuleBatch(
        kernels=kernels,
        scores=batch.scores,
        rows=batch.rows[chosen],
        x=x,
        lengths=batch.lengths[chosen],
        q=q,
        seeds=batch.seeds[chosen],
        greedy=batch.greedy[chosen],
        counters=batch.counters[chosen],
        test_counters=batch.test_counters[chosen],
    )


def verify(kernels: Kernels, batch: VerifyBatch, seqs_by_rule: Mapping[Rule, Tensor | None]) -> VerifyResult:
    """Verifies each draft under its own rule.

    `seqs_by_rule` lists the sequences of each rule in use other than the coupled one.
    """
    if kernels.verify is not None:  # a fused kernel for all rules
        return kernels.verify(batch)
    has_no_drafts = batch.x.shape == (len(batch.scores), 0)
    if has_no_drafts:  # a shortcut, as every op shows in a small model's step time
        tokens, faults = kernels.draw(batch.scores, batch.seeds, batch.counters.flatten(), batch.greedy)
        return VerifyResult(batch.lengths, tokens, faults)
    if len(batch.rules_in_use) == 1 and len(batch.x) <= _MAX_SEQS_AT_ONCE:
        [rule] = batch.rules_in_use
        return RULES[rule](_rule_batch(kernels, batch, slice(None), rule))

    # Verify all under the coupled rule, then overwrite the results of the sequences that have another.
    result = coupled(_rule_batch(kernels, batch, slice(None), Rule.COUPLED))
    for rule, seqs in seqs_by_rule.items():
        if seqs is None:
            continue
        for chosen in seqs.split(_MAX_SEQS_AT_ONCE):
            for whole, part in zip(result, RULES[rule](_rule_batch(kernels, batch, chosen, rule)), strict=True):
                whole[chosen] = part
    return result

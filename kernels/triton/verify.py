"""The verification rules of spec_decode/verifier.py, for a batch that may mix them.

As there, p is the target's distribution, q the drafter's and x a draft token. Neither p nor a one-hot q is ever
written to memory. The batch has B sequences with drafts of up to K = `width` tokens. The kernels run in this order:

    draft_stats_kernel    p(x) and q(x) of each draft token                 rejection and block rules
    residual_mass_kernel  the residual's mass after each prefix of a draft  block rule
    ratio_test_kernel     the accepted length, and the residual after it    rejection and block rules
    draw_next_kernel      a token at each offset where a rule needs one     every rule
    finalize_kernel       the coupled rule's length, and the next token     every rule

`draft_idx` is a flat index into [B, K] tensors, and `draw_idx` into [B, K + 1] tensors. Row 0 of `draft_probs` is never
read: a draft token with that row was certain, so its q is one-hot.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import INF, program_id64, softmax_stats
from surefoot.kernels.triton.draw import draw_row, noise_key, uniform
from surefoot.kernels.triton.launch import launch, row_options
from surefoot.kernels.types import Rule, VerifyBatch, VerifyResult

_COUPLED = tl.constexpr(int(Rule.COUPLED))
_BLOCK = tl.constexpr(int(Rule.BLOCK))

# The columns of `stats`. The first two are the maximum and the denominator of the softmax that gives p.
_MAX_SCORE, _SUM_EXP, _P_X, _Q_X, _RESIDUAL_MASS = (tl.constexpr(column) for column in range(5))
_NUM_STATS = tl.constexpr(5)


@triton.jit
def _residual(
    row_scores: tl.tensor,
    token_stats: tl.tensor,
    draft_probs: tl.tensor,
    q_row: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    ids: tl.tensor,
    vocab: tl.tensor,
) -> tl.tensor:
    """max(weight * p - q, 0) for the tokens `ids`, at the position of draft token `x`."""
    unnormalized = tl.exp(tl.load(row_scores + ids, ids < vocab, -INF) - tl.load(token_stats + _MAX_SCORE))
    p = unnormalized / tl.load(token_stats + _SUM_EXP)
    q = tl.load(draft_probs + q_row * vocab + ids, ids < tl.where(q_row > 0, vocab, 0), 0.0)
    return tl.maximum(weight * p - tl.where((q_row == 0) & (ids == x), 1.0, q), 0.0)


@triton.jit
def _next_weight(weight: tl.tensor, token_stats: tl.tensor) -> tl.tensor:
    """The block rule's weight of a prefix that is one token longer: min(weight * p(x) / q(x), 1)."""
    return tl.minimum(weight * (tl.load(token_stats + _P_X) / tl.load(token_stats + _Q_X)), 1.0, tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["width"])
def draft_stats_kernel(
    stats: tl.tensor,  # [B, K, _NUM_STATS] out
    scores: tl.tensor,  # [rows, vocab]
    score_rows: tl.tensor,  # [B, K + 1] the row of `scores` that follows j draft tokens
    draft_tokens: tl.tensor,  # [B, K]
    draft_lens: tl.tensor,  # [B]
    draft_probs: tl.tensor,  # [distributions, vocab]
    draft_prob_rows: tl.tensor,  # [B, K]
    rules: tl.tensor,  # [B]
    width: tl.tensor,
    vocab: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Writes the softmax's terms, p(x) and q(x) for one draft token that will get a ratio test."""
    seq_idx = program_id64(0)
    offset = program_id64(1)
    if (tl.load(rules + seq_idx) != _COUPLED) & (offset < tl.load(draft_lens + seq_idx)):
        draft_idx = seq_idx * width + offset
        row_scores = scores + tl.load(score_rows + draft_idx + seq_idx) * vocab  # draw_idx = draft_idx + seq_idx
        x = tl.load(draft_tokens + draft_idx)
        max_score, sum_exp = softmax_stats(row_scores, vocab, LANES)
        q_row = tl.load(draft_prob_rows + draft_idx)
        token_stats = stats + draft_idx * _NUM_STATS
        tl.store(token_stats + _MAX_SCORE, max_score)
        tl.store(token_stats + _SUM_EXP, sum_exp)
        tl.store(token_stats + _P_X, tl.exp(tl.load(row_scores + x) - max_score) / sum_exp)
        tl.store(token_stats + _Q_X, tl.load(draft_probs + q_row * vocab + x, q_row > 0, 1.0))


@triton.jit(do_not_specialize=["width"])
def residual_mass_kernel(
    stats: tl.tensor,  # the arguments are those of draft_stats_kernel
    scores: tl.tensor,
    score_rows: tl.tensor,
    draft_tokens: tl.tensor,
    draft_lens: tl.tensor,
    draft_probs: tl.tensor,
    draft_prob_rows: tl.tensor,
    rules: tl.tensor,
    width: tl.tensor,
    vocab: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """For the block rule, writes the mass of the residual that follows the first `offset` tokens of one draft."""
    seq_idx = program_id64(0)
    offset = tl.program_id(1) + 1
    if (tl.load(rules + seq_idx) == _BLOCK) & (offset < tl.load(draft_lens + seq_idx)):
        draft_idx = seq_idx * width + offset
        weight = tl.full([], 1, tl.float32)
        for earlier in range(offset):
            weight = _next_weight(weight, stats + (seq_idx * width + earlier) * _NUM_STATS)
        row_scores = scores + tl.load(score_rows + draft_idx + seq_idx) * vocab
        q_row = tl.load(draft_prob_rows + draft_idx)
        x = tl.load(draft_tokens + draft_idx)
        sums = tl.zeros([LANES], tl.float32)
        for first in range(0, vocab, LANES):
            ids = first + tl.arange(0, LANES)
            sums += _residual(row_scores, stats + draft_idx * _NUM_STATS, draft_probs, q_row, x, weight, ids, vocab)
        tl.store(stats + draft_idx * _NUM_STATS + _RESIDUAL_MASS, tl.sum(sums))


@triton.jit(do_not_specialize=["width"])
def ratio_test_kernel(
    stats: tl.tensor,  # up to `vocab`, the arguments are those of draft_stats_kernel
    scores: tl.tensor,
    score_rows: tl.tensor,
    draft_tokens: tl.tensor,
    draft_lens: tl.tensor,
    draft_probs: tl.tensor,
    draft_prob_rows: tl.tensor,
    rules: tl.tensor,
    width: tl.tensor,
    vocab: tl.tensor,
    accepted: tl.tensor,  # [B] out: how many draft tokens are accepted
    has_residual: tl.tensor,  # [B] out: whether the next token is drawn from the residual, and not from p
    log_residuals: tl.tensor,  # [B, vocab] out, after a rejection
    seeds: tl.tensor,  # [B]
    test_counters: tl.tensor,  # [B, K]
    LANES: tl.constexpr,
) -> None:
    """Verifies one draft by the rejection rule or the block rule."""
    seq_idx = program_id64(0)
    rule = tl.load(rules + seq_idx)
    first_draft_idx = seq_idx * width
    if rule == _COUPLED:
        return
    # A draft also ends where the target has no distribution, which makes p(x) NaN.
    length = tl.full([], 0, tl.int32)
    for offset in range(tl.load(draft_lens + seq_idx).to(tl.int32)):
        p_x = tl.load(stats + (first_draft_idx + offset) * _NUM_STATS + _P_X)
        length += ((length == offset) & (p_x == p_x)).to(tl.int32)

    num_accepted = tl.full([], 0, tl.int32)
    accepted_weight = tl.full([], 1, tl.float32)  # the weight of the accepted prefix; always 1 for the rejection rule
    weight = tl.full([], 1, tl.float32)
    for offset in range(length):
        token_stats = stats + (first_draft_idx + offset) * _NUM_STATS
        u = uniform(noise_key(tl.load(seeds + seq_idx), tl.load(test_counters + first_draft_idx + offset)))
        if rule == _BLOCK:
            weight = _next_weight(weight, token_stats)
            next_mass = tl.load(token_stats + _NUM_STATS + _RESIDUAL_MASS, offset + 1 < length, 0.0)
            passes = u < tl.where(offset + 1 == length, weight, next_mass / (next_mass + (1 - weight)))
        else:
            passes = (num_accepted == offset) & (u * tl.load(token_stats + _Q_X) < tl.load(token_stats + _P_X))
        num_accepted = tl.where(passes, offset + 1, num_accepted)
        accepted_weight = tl.where(passes, weight, accepted_weight)

    # Where p and q differ only by rounding, a rejection can leave a residual that is zero throughout.
    residual_maxima = tl.zeros([LANES], tl.float32)
    if num_accepted < length:
        draft_idx = first_draft_idx + num_accepted
        row_scores = scores + tl.load(score_rows + draft_idx + seq_idx) * vocab
        q_row = tl.load(draft_prob_rows + draft_idx)
        x = tl.load(draft_tokens + draft_idx)
        for first in range(0, vocab, LANES):
            ids = first + tl.arange(0, LANES)
            rejected_stats = stats + draft_idx * _NUM_STATS
            residual = _residual(row_scores, rejected_stats, draft_probs, q_row, x, accepted_weight, ids, vocab)
            tl.store(log_residuals + seq_idx * vocab + ids, tl.log(residual), ids < vocab)
            residual_maxima = tl.maximum(residual_maxima, residual)
    tl.store(accepted + seq_idx, num_accepted)
    tl.store(has_residual + seq_idx, (tl.max(residual_maxima) > 0).to(tl.int64))


@triton.jit(do_not_specialize=["width"])
def draw_next_kernel(
    drawn_tokens: tl.tensor,  # [B, K + 1] out
    drawn_faults: tl.tensor,  # [B, K + 1] out
    scores: tl.tensor,  # [rows, vocab]
    score_rows: tl.tensor,  # [B, K + 1]
    draft_lens: tl.tensor,  # [B]
    rules: tl.tensor,  # [B]
    width: tl.tensor,
    vocab: tl.tensor,
    accepted: tl.tensor,  # [B]; this and the next two come from ratio_test_kernel, and the coupled rule reads none
    has_residual: tl.tensor,  # [B]
    log_residuals: tl.tensor,  # [B, vocab]
    seeds: tl.tensor,  # [B]
    counters: tl.tensor,  # [B, K + 1]
    greedy: tl.tensor,  # [B]
    LANES: tl.constexpr,
) -> None:
    """Draws the token that follows the first `offset` tokens of one draft, if the sequence's rule needs that token.

    The coupled rule draws at every offset. The other rules draw only after the accepted tokens.
    """
    seq_idx = program_id64(0)
    offset = program_id64(1)
    draw_idx = seq_idx * (width + 1) + offset
    is_coupled = tl.load(rules + seq_idx) == _COUPLED
    follows_accepted = offset == tl.load(accepted + seq_idx, ~is_coupled, -1)
    if follows_accepted | (is_coupled & (offset <= tl.load(draft_lens + seq_idx))):
        row_scores = scores + tl.load(score_rows + draw_idx) * vocab
        if tl.load(has_residual + seq_idx, follows_accepted, 0) != 0:
            row_scores = log_residuals + seq_idx * vocab
        key = noise_key(tl.load(seeds + seq_idx), tl.load(counters + draw_idx))
        token, fault = draw_row(row_scores, vocab, key, tl.load(greedy + seq_idx), LANES)
        tl.store(drawn_tokens + draw_idx, token)
        tl.store(drawn_faults + draw_idx, fault)


@triton.jit(do_not_specialize=["width"])
def finalize_kernel(
    accepted: tl.tensor,  # [B] out for the coupled rule, and in for the others
    next_tokens: tl.tensor,  # [B] out
    faults: tl.tensor,  # [B] out
    drawn_tokens: tl.tensor,  # [B, K + 1]
    drawn_faults: tl.tensor,  # [B, K + 1]
    draft_tokens: tl.tensor,  # [B, K]
    draft_lens: tl.tensor,  # [B]
    rules: tl.tensor,  # [B]
    width: tl.tensor,
) -> None:
    """Applies the coupled rule if the sequence uses it, and picks the token that follows the accepted ones."""
    seq_idx = program_id64(0)
    first_draw_idx = seq_idx * (width + 1)
    is_coupled = tl.load(rules + seq_idx) == _COUPLED
    num_accepted = tl.load(accepted + seq_idx, ~is_coupled, 0)
    if is_coupled:
        for offset in range(tl.load(draft_lens + seq_idx).to(tl.int32)):
            agrees = tl.load(drawn_tokens + first_draw_idx + offset) == tl.load(draft_tokens + seq_idx * width + offset)
            passes = (num_accepted == offset) & agrees & (tl.load(drawn_faults + first_draw_idx + offset) == 0)
            num_accepted += passes.to(tl.int64)
        tl.store(accepted + seq_idx, num_accepted)
    tl.store(next_tokens + seq_idx, tl.load(drawn_tokens + first_draw_idx + num_accepted))
    tl.store(faults + seq_idx, tl.load(drawn_faults + first_draw_idx + num_accepted))


def _run_ratio_tests(batch: VerifyBatch, accepted: Tensor, has_residual: Tensor) -> Tensor:
    """Fills `accepted` and `has_residual` for the rejection and block rules, and returns [B, vocab] log residuals."""
    num_seqs, width = batch.x.shape
    vocab = batch.scores.shape[1]
    options = row_options(vocab)
    stats = batch.scores.new_empty((num_seqs, width, _NUM_STATS.value))
    log_residuals = batch.scores.new_empty((num_seqs, vocab))
    drafts = (batch.x, batch.lengths, batch.draft_probs, batch.draft_prob_rows)
    common = (stats, batch.scores, batch.rows, *drafts, batch.rules, width, vocab)
    launch(draft_stats_kernel, (num_seqs, width), *common, **options)
    if Rule.BLOCK in batch.rules_in_use:
        launch(residual_mass_kernel, (num_seqs, width - 1), *common, **options)
    outputs = (accepted, has_residual, log_residuals)
    launch(ratio_test_kernel, (num_seqs,), *common, *outputs, batch.seeds, batch.test_counters, **options)
    return log_residuals


def verify(batch: VerifyBatch) -> VerifyResult:
    num_seqs, width = batch.x.shape
    vocab = batch.scores.shape[1]
    accepted = torch.empty_like(batch.lengths)
    next_tokens = torch.empty_like(batch.lengths)
    has_residual = torch.empty_like(batch.lengths)
    log_residuals = batch.scores  # a placeholder, which the coupled rule never reads
    if batch.rules_in_use - {Rule.COUPLED}:
        log_residuals = _run_ratio_tests(batch, accepted, has_residual)

    drawn_tokens = torch.empty_like(batch.rows)
    drawn_faults = torch.empty_like(batch.rows, dtype=torch.uint8)
    launch(
        draw_next_kernel,
        (num_seqs, width + 1),
        *(drawn_tokens, drawn_faults, batch.scores, batch.rows, batch.lengths, batch.rules, width, vocab),
        *(accepted, has_residual, log_residuals, batch.seeds, batch.counters, batch.greedy),
        **row_options(vocab),
    )
    result = VerifyResult(accepted, next_tokens, drawn_faults.new_empty(num_seqs))
    inputs = (drawn_tokens, drawn_faults, batch.x, batch.lengths, batch.rules, width)
    launch(finalize_kernel, (num_seqs,), *result, *inputs, num_warps=1)
    return result

"""The first half of the rejection and block rules: how many tokens of each draft they accept.

verify.py has the notation. A program takes one split of the vocabulary, and walks along one draft.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import INF, program_id64
from surefoot.kernels.triton.draw import noise_key, uniform
from surefoot.kernels.triton.launch import launch, specializing
from surefoot.kernels.triton.softmax import STATS_COLUMNS, merge_stats, write_split_stats
from surefoot.kernels.triton.vocab_splits import VocabSplits, split_ids
from surefoot.kernels.types import Rule, VerifyBatch

_COUPLED = tl.constexpr(int(Rule.COUPLED))
_BLOCK = tl.constexpr(int(Rule.BLOCK))

# The columns of a draft token's terms: the maximum and the denominator of the softmax that gives p, then p(x) and q(x),
# and the weight of the prefix before the token, which is always 1 under the rejection rule.
_MAX_SCORE, _SUM_EXP, _P_X, _Q_X, _WEIGHT = (tl.constexpr(column) for column in range(5))
TERM_COLUMNS = tl.constexpr(5)


class RatioTests(NamedTuple):
    """The outcome for the sequences that had ratio tests. The entries of the others are not written."""

    accepted: Tensor  # [B] how many draft tokens are accepted
    has_residual: Tensor  # [B] whether the next token is drawn from the residual, and not from p
    terms: Tensor  # [B, K, TERM_COLUMNS]


@triton.jit
def num_tested(rules: tl.tensor, draft_lens: tl.tensor, seq_idx: tl.tensor) -> tl.tensor:
    """How many of a sequence's draft tokens get a ratio test. With none, the coupled rule applies."""
    return tl.where(tl.load(rules + seq_idx) == _COUPLED, 0, tl.load(draft_lens + seq_idx)).to(tl.int32)


@triton.jit
def _residual(
    scores: tl.tensor,  # [LANES] those of the tokens `ids`
    ids: tl.tensor,
    max_score: tl.tensor,
    sum_exp: tl.tensor,
    weight: tl.tensor,
    draft_probs: tl.tensor,
    q_row: tl.tensor,
    x: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """max(weight * p - q, 0) for the tokens `ids`, at the position of draft token `x`."""
    p = tl.exp(scores - max_score) / sum_exp
    q = tl.load(draft_probs + q_row * VOCAB + ids, (ids < VOCAB) & (q_row > 0), 0.0)
    return tl.maximum(weight * p - tl.where((q_row == 0) & (ids == x.to(tl.int32)), 1.0, q), 0.0)


@triton.jit
def log_residual(
    scores: tl.tensor,
    ids: tl.tensor,
    token_terms: tl.tensor,
    draft_probs: tl.tensor,
    q_row: tl.tensor,
    x: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """The scores that the next token is drawn from, after `x` is rejected."""
    max_score = tl.load(token_terms + _MAX_SCORE)
    sum_exp = tl.load(token_terms + _SUM_EXP)
    weight = tl.load(token_terms + _WEIGHT)
    return tl.log(_residual(scores, ids, max_score, sum_exp, weight, draft_probs, q_row, x, VOCAB))


@triton.jit
def _next_weight(weight: tl.tensor, p_x: tl.tensor, q_x: tl.tensor) -> tl.tensor:
    """The block rule's weight of a prefix that is one token longer: min(weight * p(x) / q(x), 1)."""
    return tl.minimum(weight * (p_x / q_x), 1.0, tl.PropagateNan.ALL)


@triton.jit
def _total(masses: tl.tensor, is_wanted: tl.tensor, SPLITS: tl.constexpr, SPLITS_TILE: tl.constexpr) -> tl.tensor:
    """The sum of a residual's [SPLITS] masses, or 0 without reading them if it is not wanted."""
    split = tl.arange(0, SPLITS_TILE)
    return tl.sum(tl.load(masses + split, (split < SPLITS) & is_wanted, 0.0))


@specializing("scores")
def draft_stats_kernel(
    stats: tl.tensor,  # [B, K, SPLITS, STATS_COLUMNS] out
    scores: tl.tensor,  # [rows, VOCAB]
    score_rows: tl.tensor,  # [B, K + 1] the row of `scores` that follows j draft tokens
    draft_lens: tl.tensor,  # [B]
    rules: tl.tensor,  # [B]
    width: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    """Writes one split's part of the softmax that gives p, for each draft token."""
    seq_idx = program_id64(0)
    for offset in range(num_tested(rules, draft_lens, seq_idx)):
        draft_idx = seq_idx * width + offset
        row_scores = scores + tl.load(score_rows + draft_idx + seq_idx) * VOCAB  # draw_idx = draft_idx + seq_idx
        write_split_stats(stats + draft_idx * SPLITS * STATS_COLUMNS, row_scores, VOCAB, LANES)


@specializing("scores", "draft_probs")
def residual_mass_kernel(
    stats: tl.tensor,  # up to `width`, the arguments are those of draft_stats_kernel
    scores: tl.tensor,
    score_rows: tl.tensor,
    draft_lens: tl.tensor,
    rules: tl.tensor,
    width: tl.tensor,
    draft_tokens: tl.tensor,  # [B, K]
    draft_probs: tl.tensor,  # [distributions, VOCAB]
    draft_prob_rows: tl.tensor,  # [B, K]
    masses: tl.tensor,  # [B, K, SPLITS] out
    terms: tl.tensor,  # [B, K, TERM_COLUMNS] out
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    """Writes one split's mass of the residual at each draft token. The first split also writes the token's terms."""
    seq_idx = program_id64(0)
    ids = split_ids(LANES)
    is_block = tl.load(rules + seq_idx) == _BLOCK
    weight = tl.full([], 1, tl.float32)
    for offset in range(num_tested(rules, draft_lens, seq_idx)):
        draft_idx = seq_idx * width + offset
        row_scores = scores + tl.load(score_rows + draft_idx + seq_idx) * VOCAB
        x = tl.load(draft_tokens + draft_idx)
        q_row = tl.load(draft_prob_rows + draft_idx)
        max_score, sum_exp = merge_stats(stats + draft_idx * SPLITS * STATS_COLUMNS, SPLITS, SPLITS_TILE)
        p_x = tl.exp(tl.load(row_scores + x) - max_score) / sum_exp
        q_x = tl.load(draft_probs + q_row * VOCAB + x, q_row > 0, 1.0)
        split_scores = tl.load(row_scores + ids, ids < VOCAB, -INF)
        residual = _residual(split_scores, ids, max_score, sum_exp, weight, draft_probs, q_row, x, VOCAB)
        tl.store(masses + draft_idx * SPLITS + tl.program_id(1), tl.sum(residual))
        if tl.program_id(1) == 0:
            token_terms = terms + draft_idx * TERM_COLUMNS
            tl.store(token_terms + _MAX_SCORE, max_score)
            tl.store(token_terms + _SUM_EXP, sum_exp)
            tl.store(token_terms + _P_X, p_x)
            tl.store(token_terms + _Q_X, q_x)
            tl.store(token_terms + _WEIGHT, weight)
        weight = tl.where(is_block, _next_weight(weight, p_x, q_x), weight)


@specializing()
def ratio_test_kernel(
    accepted: tl.tensor,  # this and the next two are the fields of RatioTests; the first two are outputs
    has_residual: tl.tensor,
    terms: tl.tensor,
    masses: tl.tensor,  # [B, K, SPLITS]
    draft_lens: tl.tensor,  # [B]
    rules: tl.tensor,  # [B]
    width: tl.tensor,
    seeds: tl.tensor,  # [B]
    test_counters: tl.tensor,  # [B, K]
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    """Tests one draft by the rejection rule or the block rule."""
    seq_idx = program_id64(0)
    first_draft_idx = seq_idx * width
    draft_len = num_tested(rules, draft_lens, seq_idx)
    if draft_len == 0:
        return
    # A draft also ends where the target has no distribution, which makes p(x) NaN.
    length = tl.full([], 0, tl.int32)
    for offset in range(draft_len):
        p_x = tl.load(terms + (first_draft_idx + offset) * TERM_COLUMNS + _P_X)
        length += ((length == offset) & (p_x == p_x)).to(tl.int32)

    is_block = tl.load(rules + seq_idx) == _BLOCK
    num_accepted = tl.full([], 0, tl.int32)
    for offset in range(length):
        draft_idx = first_draft_idx + offset
        token_terms = terms + draft_idx * TERM_COLUMNS
        p_x = tl.load(token_terms + _P_X)
        q_x = tl.load(token_terms + _Q_X)
        u = uniform(noise_key(tl.load(seeds + seq_idx), tl.load(test_counters + draft_idx)))
        if is_block:
            weight = _next_weight(tl.load(token_terms + _WEIGHT), p_x, q_x)
            next_mass = _total(masses + (draft_idx + 1) * SPLITS, offset + 1 < length, SPLITS, SPLITS_TILE)
            passes = u < tl.where(offset + 1 == length, weight, next_mass / (next_mass + (1 - weight)))
        else:
            passes = (num_accepted == offset) & (u * q_x < p_x)
        num_accepted = tl.where(passes, offset + 1, num_accepted)

    # Where p and q differ only by rounding, a rejection can leave a residual that is zero throughout.
    mass = _total(masses + (first_draft_idx + num_accepted) * SPLITS, num_accepted < length, SPLITS, SPLITS_TILE)
    tl.store(accepted + seq_idx, num_accepted)
    tl.store(has_residual + seq_idx, (mass > 0).to(tl.int32))


def run_ratio_tests(batch: VerifyBatch) -> RatioTests:
    """Launches whatever `rules_in_use` says, so that any batch with drafts meets every build."""
    num_seqs, width = batch.x.shape
    splits = VocabSplits(batch.scores.shape[1])
    tests = RatioTests(
        accepted=torch.empty_like(batch.lengths),
        has_residual=torch.empty_like(batch.lengths, dtype=torch.int32),
        terms=batch.scores.new_empty((num_seqs, width, TERM_COLUMNS.value)),
    )
    if width == 0:
        return tests
    stats = batch.scores.new_empty((num_seqs, width, splits.count, STATS_COLUMNS.value))
    masses = batch.scores.new_empty((num_seqs, width, splits.count))
    grid = (num_seqs, splits.count)
    sizes = (batch.lengths, batch.rules, width)
    common = (stats, batch.scores, batch.rows, *sizes)
    drafts = (batch.x, batch.draft_probs, batch.draft_prob_rows)
    noise = (batch.seeds, batch.test_counters)
    launch(draft_stats_kernel, grid, *common, **splits.options())
    launch(residual_mass_kernel, grid, *common, *drafts, masses, tests.terms, **splits.options())
    launch(ratio_test_kernel, (num_seqs,), *tests, masses, *sizes, *noise, **splits.options(num_warps=1))
    return tests

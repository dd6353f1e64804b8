"""The verification rules of spec_decode/verifier.py, for a batch that may mix them.

As there, p is the target's distribution, q the drafter's and x a draft token. Neither p, a one-hot q nor a residual is
ever written to memory. The batch has B sequences with drafts of up to K = `width` tokens. The kernels run in this
order, and the first three are in ratio_tests.py:

    draft_stats_kernel    the softmax at each draft token                   rejection and block rules
    residual_mass_kernel  p(x), q(x) and the residual's mass at each        rejection and block rules
    ratio_test_kernel     the accepted length                               rejection and block rules
    draw_next_kernel      each split's draw, wherever a rule needs a token  every rule
    finalize_kernel       the coupled rule's length, and the next token     every rule

No grid grows with K, so short drafts cost the same under any width. `draft_idx` is a flat index into [B, K] tensors,
and `draw_idx` into [B, K + 1] tensors. Row 0 of `draft_probs` is never read: a draft token with that row was certain,
so its q is one-hot.
"""

import torch
import triton.language as tl

from surefoot.kernels.triton.arithmetic import INF, program_id64
from surefoot.kernels.triton.draw import WINNER_COLUMNS, noise_key, pick_winner, write_winner
from surefoot.kernels.triton.launch import launch, specializing
from surefoot.kernels.triton.ratio_tests import TERM_COLUMNS, log_residual, num_tested, run_ratio_tests
from surefoot.kernels.triton.vocab_splits import VocabSplits, split_ids
from surefoot.kernels.types import VerifyBatch, VerifyResult


@specializing("scores", "draft_probs")
def draw_next_kernel(
    winners: tl.tensor,  # [B, K + 1, SPLITS, WINNER_COLUMNS] out
    accepted: tl.tensor,  # this and the next two are the fields of RatioTests
    has_residual: tl.tensor,
    terms: tl.tensor,
    draft_tokens: tl.tensor,  # [B, K]
    draft_lens: tl.tensor,  # [B]
    rules: tl.tensor,  # [B]
    width: tl.tensor,
    scores: tl.tensor,  # [rows, VOCAB]
    score_rows: tl.tensor,  # [B, K + 1] the row of `scores` that follows j draft tokens
    draft_probs: tl.tensor,  # [distributions, VOCAB]
    draft_prob_rows: tl.tensor,  # [B, K]
    seeds: tl.tensor,  # [B]
    counters: tl.tensor,  # [B, K + 1]
    greedy: tl.tensor,  # [B]
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    """Draws from one split: at every offset of a draft under the coupled rule, and else after the accepted tokens."""
    seq_idx = program_id64(0)
    ids = split_ids(LANES)
    was_tested = num_tested(rules, draft_lens, seq_idx) > 0
    first_offset = tl.load(accepted + seq_idx, was_tested, 0).to(tl.int32)
    last_offset = tl.where(was_tested, first_offset, tl.load(draft_lens + seq_idx).to(tl.int32))
    is_residual = tl.load(has_residual + seq_idx, was_tested, 0) != 0
    for offset in range(first_offset, last_offset + 1):
        draft_idx = seq_idx * width + offset
        draw_idx = draft_idx + seq_idx
        split_scores = tl.load(scores + tl.load(score_rows + draw_idx) * VOCAB + ids, ids < VOCAB, -INF)
        if is_residual:
            q_row = tl.load(draft_prob_rows + draft_idx)
            x = tl.load(draft_tokens + draft_idx)
            token_terms = terms + draft_idx * TERM_COLUMNS
            split_scores = log_residual(split_scores, ids, token_terms, draft_probs, q_row, x, VOCAB)
        key = noise_key(tl.load(seeds + seq_idx), tl.load(counters + draw_idx))
        write_winner(winners + draw_idx * SPLITS * WINNER_COLUMNS, split_scores, ids, key, tl.load(greedy + seq_idx))


@specializing()
def finalize_kernel(
    out_accepted: tl.tensor,  # this and the next two are the fields of VerifyResult
    out_tokens: tl.tensor,
    out_faults: tl.tensor,
    winners: tl.tensor,  # the rest are as in draw_next_kernel
    accepted: tl.tensor,
    draft_tokens: tl.tensor,
    draft_lens: tl.tensor,
    rules: tl.tensor,
    width: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    """Applies the coupled rule if the sequence uses it, and picks the token that follows the accepted ones."""
    seq_idx = program_id64(0)
    winners += seq_idx * (width + 1) * SPLITS * WINNER_COLUMNS
    was_tested = num_tested(rules, draft_lens, seq_idx) > 0
    offset = tl.load(accepted + seq_idx, was_tested, 0)
    last_offset = tl.where(was_tested, offset, tl.load(draft_lens + seq_idx))
    token, fault = pick_winner(winners + offset * SPLITS * WINNER_COLUMNS, LANES, SPLITS, SPLITS_TILE)
    # Past the draft's end the load gives -1, which no token equals.
    while (fault == 0) & (token == tl.load(draft_tokens + seq_idx * width + offset, offset < last_offset, -1)):
        offset += 1
        token, fault = pick_winner(winners + offset * SPLITS * WINNER_COLUMNS, LANES, SPLITS, SPLITS_TILE)
    tl.store(out_accepted + seq_idx, offset)
    tl.store(out_tokens + seq_idx, token)
    tl.store(out_faults + seq_idx, fault)


def verify(batch: VerifyBatch) -> VerifyResult:
    num_seqs, width = batch.x.shape
    splits = VocabSplits(batch.scores.shape[1])
    tests = run_ratio_tests(batch)
    winners = batch.scores.new_empty((num_seqs, width + 1, splits.count, WINNER_COLUMNS.value))
    drafts = (batch.x, batch.lengths, batch.rules, width)
    launch(
        draw_next_kernel,
        (num_seqs, splits.count),
        *(winners, *tests, *drafts),
        *(batch.scores, batch.rows, batch.draft_probs, batch.draft_prob_rows),
        *(batch.seeds, batch.counters, batch.greedy),
        **splits.options(),
    )
    result = VerifyResult(
        accepted=torch.empty_like(batch.lengths),
        token=torch.empty_like(batch.lengths),
        fault=torch.empty_like(batch.lengths, dtype=torch.uint8),
    )
    launch(finalize_kernel, (num_seqs,), *result, winners, tests.accepted, *drafts, **splits.options(num_warps=1))
    return result

"""Log-softmax, and the maximum and denominator of a softmax whose row is split between programs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import INF, program_id64
from surefoot.kernels.triton.launch import launch, specializing
from surefoot.kernels.triton.vocab_splits import VocabSplits, split_ids

# The columns of a split's stats: its highest score, and its sum of exp(score - highest).
_MAX_SCORE, _SUM_EXP = (tl.constexpr(column) for column in range(2))
STATS_COLUMNS = tl.constexpr(2)


@triton.jit
def write_split_stats(stats: tl.tensor, row_scores: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> None:
    """Fills this program's part of a row's [SPLITS, STATS_COLUMNS] stats. NaN counts as +inf."""
    ids = split_ids(LANES)
    x = tl.load(row_scores + ids, ids < VOCAB, -INF)
    max_score = tl.max(tl.where(x == x, x, INF))
    split_stats = stats + tl.program_id(1) * STATS_COLUMNS
    tl.store(split_stats + _MAX_SCORE, max_score)
    tl.store(split_stats + _SUM_EXP, tl.sum(tl.exp(x - tl.where(max_score == -INF, 0.0, max_score))))


@triton.jit
def merge_stats(stats: tl.tensor, SPLITS: tl.constexpr, SPLITS_TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A row's maximum, and its sum of exp(score - maximum). The sum is NaN if the row has no softmax."""
    split = tl.arange(0, SPLITS_TILE)
    maxima = tl.load(stats + split * STATS_COLUMNS + _MAX_SCORE, split < SPLITS, -INF)
    sums = tl.load(stats + split * STATS_COLUMNS + _SUM_EXP, split < SPLITS, 0.0)
    max_score = tl.max(maxima)
    return max_score, tl.sum(sums * tl.exp(maxima - max_score))


@specializing("scores")
def softmax_stats_kernel(
    stats: tl.tensor,  # [rows, SPLITS, STATS_COLUMNS] out
    scores: tl.tensor,  # [rows, VOCAB]
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    row = program_id64(0)
    write_split_stats(stats + row * SPLITS * STATS_COLUMNS, scores + row * VOCAB, VOCAB, LANES)


@specializing("out", "scores")
def log_softmax_kernel(
    out: tl.tensor,  # [rows, VOCAB]
    stats: tl.tensor,
    scores: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    row = program_id64(0)
    ids = split_ids(LANES)
    x = tl.load(scores + row * VOCAB + ids, ids < VOCAB, 0.0)
    max_score, sum_exp = merge_stats(stats + row * SPLITS * STATS_COLUMNS, SPLITS, SPLITS_TILE)
    tl.store(out + row * VOCAB + ids, x - max_score - tl.log(sum_exp), ids < VOCAB)


def log_softmax(scores: Tensor) -> Tensor:
    rows, vocab = scores.shape
    splits = VocabSplits(vocab)
    stats = scores.new_empty((rows, splits.count, STATS_COLUMNS.value))
    out = torch.empty_like(scores)
    launch(softmax_stats_kernel, (rows, splits.count), stats, scores, **splits.options())
    launch(log_softmax_kernel, (rows, splits.count), out, stats, scores, **splits.options())
    return out

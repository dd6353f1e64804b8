"""Applies the bitmask, the logit bias and the penalties in one pass over the logits, and computes log-softmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import INF, program_id64, softmax_stats
from surefoot.kernels.triton.launch import ceil_div, launch, row_options
from surefoot.kernels.types import Bias, Masks, Penalties


@triton.jit
def _mask_has(words: tl.tensor, mask_index: tl.tensor, ids: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    """Whether each of the tokens `ids` has its bit set in the bitmask words[mask_index]."""
    word = tl.load(words + mask_index * ((vocab + 31) // 32) + (ids >> 5), ids < vocab, 0)
    return (word >> (ids & 31) & 1) == 1


@triton.jit(do_not_specialize=["draft_width"])
def adjust_kernel(
    logits: tl.tensor,  # [rows, vocab], changed in place
    vocab: tl.tensor,
    slots: tl.tensor,  # [rows]
    mask_words: tl.tensor,  # [masks, ceil(vocab / 32)]
    mask_rows: tl.tensor,  # [rows] the index of each row's mask
    bias: tl.tensor,  # [slots, vocab]
    has_bias: tl.tensor,  # [slots]
    strengths: tl.tensor,  # [slots, 3] the repetition, frequency and presence penalties
    counts: tl.tensor,  # [slots, vocab] twice a token's occurrences in the output, plus one if the prompt has it
    draft_tokens: tl.tensor,  # [rows, draft_width]
    is_counted: tl.tensor,  # [rows, draft_width] whether a draft token counts as part of the row's output
    draft_width: tl.tensor,
    penalty_mask_words: tl.tensor,  # [masks, ceil(vocab / 32)] the tokens that penalties apply to
    penalty_mask_rows: tl.tensor,  # [rows]
    LANES: tl.constexpr,
) -> None:
    """Adjusts one tile of one row. A step whose tensors are None is compiled away."""
    row = program_id64(0)
    ids = tl.program_id(1) * LANES + tl.arange(0, LANES)
    x = tl.load(logits + row * vocab + ids, ids < vocab, 0.0)
    if mask_words is not None:
        x = tl.where(_mask_has(mask_words, tl.load(mask_rows + row), ids, vocab), x, -INF)
    if bias is not None:
        slot = tl.load(slots + row)
        if tl.load(has_bias + slot) != 0:
            x += tl.load(bias + slot * vocab + ids, ids < vocab, 0.0)
    if strengths is not None:
        slot = tl.load(slots + row)
        repetition = tl.load(strengths + 3 * slot)
        frequency = tl.load(strengths + 3 * slot + 1)
        presence = tl.load(strengths + 3 * slot + 2)
        if (repetition != 1) | (frequency != 0) | (presence != 0):
            count = tl.load(counts + slot * vocab + ids, ids < vocab, 0)
            for offset in range(draft_width):
                token = tl.load(draft_tokens + row * draft_width + offset)
                token_counts = tl.load(is_counted + row * draft_width + offset)
                count += tl.where((ids == token.to(tl.int32)) & (token_counts != 0), 2, 0)
            if penalty_mask_words is not None:
                is_penalized = _mask_has(penalty_mask_words, tl.load(penalty_mask_rows + row), ids, vocab)
                count = tl.where(is_penalized, count, 0)
            scaled = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
            x = tl.where(count > 0, scaled - frequency * (count >> 1) - tl.where(count > 1, presence, 0.0), x)
    tl.store(logits + row * vocab + ids, x, ids < vocab)


@triton.jit
def log_softmax_kernel(
    out: tl.tensor,  # [rows, vocab]
    scores: tl.tensor,  # [rows, vocab]
    vocab: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    row_start = program_id64(0) * vocab
    max_score, sum_exp = softmax_stats(scores + row_start, vocab, LANES)
    for first in range(0, vocab, LANES):
        ids = first + tl.arange(0, LANES)
        x = tl.load(scores + row_start + ids, ids < vocab, 0.0)
        tl.store(out + row_start + ids, x - max_score - tl.log(sum_exp), ids < vocab)


def _penalty_arguments(penalties: Penalties | None) -> tuple[Tensor | int | None, ...]:
    """The arguments of `adjust_kernel` from `strengths` on."""
    if penalties is None:
        return None, None, None, None, 0, None, None
    strengths, counts, draft_tokens, is_counted, masks = penalties
    mask_words, mask_rows = masks or (None, None)
    return strengths, counts, draft_tokens, is_counted, draft_tokens.shape[1], mask_words, mask_rows


def adjust(logits: Tensor, slots: Tensor, masks: Masks | None, bias: Bias | None, penalties: Penalties | None) -> None:
    rows, vocab = logits.shape
    options = row_options(vocab)
    grid = (rows, ceil_div(vocab, options["LANES"]))
    mask_words, mask_rows = masks or (None, None)
    bias_table, has_bias = bias or (None, None)
    arguments = (logits, vocab, slots, mask_words, mask_rows, bias_table, has_bias, *_penalty_arguments(penalties))
    launch(adjust_kernel, grid, *arguments, **options)


def log_softmax(scores: Tensor) -> Tensor:
    rows, vocab = scores.shape
    out = torch.empty_like(scores)
    launch(log_softmax_kernel, (rows,), out, scores, vocab, **row_options(vocab))
    return out

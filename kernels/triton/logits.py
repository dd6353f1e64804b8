"""The mask, the bias and the penalties in one pass over the logits, and log-softmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import INF, normaliser, program
from surefoot.kernels.triton.launch import launch, row_options, tiles
from surefoot.kernels.types import Bias, Masks, Penalties


@triton.jit
def _is_set(words: tl.tensor, which: tl.tensor, ids: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    word = tl.load(words + which * ((vocab + 31) // 32) + (ids >> 5), ids < vocab, 0)
    return (word >> (ids & 31) & 1) == 1


@triton.jit(do_not_specialize=["depth"])
def adjust_kernel(
    logits: tl.tensor,
    vocab: tl.tensor,
    slots: tl.tensor,
    mask_words: tl.tensor,
    mask_rows: tl.tensor,
    bias: tl.tensor,
    is_biased: tl.tensor,
    strengths: tl.tensor,
    counts: tl.tensor,
    drafts: tl.tensor,
    counted: tl.tensor,
    depth: tl.tensor,
    subject_words: tl.tensor,
    subject_rows: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """A part whose tensors are None is compiled away."""
    row, ids = program(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    x = tl.load(logits + row * vocab + ids, ids < vocab, 0.0)
    if mask_words is not None:
        x = tl.where(_is_set(mask_words, tl.load(mask_rows + row), ids, vocab), x, -INF)
    if bias is not None:
        slot = tl.load(slots + row)
        if tl.load(is_biased + slot) != 0:
            x += tl.load(bias + slot * vocab + ids, ids < vocab, 0.0)
    if strengths is not None:
        slot = tl.load(slots + row)
        repetition = tl.load(strengths + 3 * slot)
        frequency, presence = tl.load(strengths + 3 * slot + 1), tl.load(strengths + 3 * slot + 2)
        if (repetition != 1) | (frequency != 0) | (presence != 0):
            count = tl.load(counts + slot * vocab + ids, ids < vocab, 0)
            for offset in range(depth):
                draft, is_counted = tl.load(drafts + row * depth + offset), tl.load(counted + row * depth + offset)
                count += tl.where((ids == draft.to(tl.int32)) & (is_counted != 0), 2, 0)
            if subject_words is not None:
                count = tl.where(_is_set(subject_words, tl.load(subject_rows + row), ids, vocab), count, 0)
            scaled = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
            x = tl.where(count > 0, scaled - frequency * (count >> 1) - tl.where(count > 1, presence, 0.0), x)
    tl.store(logits + row * vocab + ids, x, ids < vocab)


@triton.jit
def log_softmax_kernel(out: tl.tensor, scores: tl.tensor, vocab: tl.tensor, LANES: tl.constexpr) -> None:
    row = program(0) * vocab
    top, total = normaliser(scores + row, vocab, LANES)
    for first in range(0, vocab, LANES):
        ids = first + tl.arange(0, LANES)
        tl.store(out + row + ids, tl.load(scores + row + ids, ids < vocab, 0.0) - top - tl.log(total), ids < vocab)


def adjust(logits: Tensor, slots: Tensor, masks: Masks | None, bias: Bias | None, penalties: Penalties | None) -> None:
    (rows, vocab), options = logits.shape, row_options(logits.shape[1])
    penalizing: tuple[Tensor | int | None, ...] = None, None, None, None, 0, None, None
    if penalties is not None:
        strengths, counts, drafts, counted, subject = penalties
        penalizing = strengths, counts, drafts, counted, drafts.shape[1], *(subject or (None, None))
    launch(
        adjust_kernel,
        (rows, tiles(vocab, options["LANES"])),
        *(logits, vocab, slots, *(masks or (None, None)), *(bias or (None, None)), *penalizing),
        **options,
    )


def log_softmax(scores: Tensor) -> Tensor:
    out = torch.empty_like(scores)
    launch(log_softmax_kernel, (len(scores),), out, scores, scores.shape[1], **row_options(scores.shape[1]))
    return out

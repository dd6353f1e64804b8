"""Applies the bitmask, the logit bias and the penalties in one pass over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import INF, program_id64
from surefoot.kernels.triton.launch import launch, specializing
from surefoot.kernels.triton.vocab_splits import VocabSplits, split_ids
from surefoot.kernels.types import Bias, Masks, Penalties


@triton.jit
def _mask_has(mask: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Whether each of the tokens `ids` has its bit set in the bitmask."""
    word = tl.load(mask + (ids >> 5), ids < VOCAB, 0)
    return (word >> (ids & 31) & 1) == 1


@triton.jit
def _bans_any(mask: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Whether the bitmask leaves out any token of this program's split."""
    index = split_ids(LANES // 32)
    banned = ~tl.load(mask + index, index * 32 < VOCAB, -1)
    banned = tl.where(index == VOCAB // 32, banned & ((1 << VOCAB % 32) - 1), banned)  # the last word may have padding
    return tl.max((banned != 0).to(tl.int32)) != 0


@specializing("logits", "bias", "counts")
def adjust_kernel(
    logits: tl.tensor,  # [rows, VOCAB], changed in place
    slots: tl.tensor,  # [rows]
    with_masks: tl.tensor,  # each `with_` flag says whether the arguments up to the next one are given
    mask_words: tl.tensor,  # [masks, ceil(VOCAB / 32)]
    mask_rows: tl.tensor,  # [rows] the index of each row's mask
    with_bias: tl.tensor,
    bias: tl.tensor,  # [slots, VOCAB]
    has_bias: tl.tensor,  # [slots]
    with_penalties: tl.tensor,
    strengths: tl.tensor,  # [slots, 3] the repetition, frequency and presence penalties
    counts: tl.tensor,  # [slots, VOCAB] twice a token's occurrences in the output, plus one if the prompt has it
    draft_tokens: tl.tensor,  # [rows, draft_width]
    is_counted: tl.tensor,  # [rows, draft_width] whether a draft token counts as part of the row's output
    draft_width: tl.tensor,
    with_penalty_masks: tl.tensor,
    penalty_mask_words: tl.tensor,  # [masks, ceil(VOCAB / 32)] the tokens that penalties apply to
    penalty_mask_rows: tl.tensor,  # [rows]
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLITS_TILE: tl.constexpr,
) -> None:
    """Adjusts one split of one row. It does not read logits that nothing would change."""
    row = program_id64(0)
    slot = tl.load(slots + row)
    mask = mask_words + tl.load(mask_rows + row, with_masks != 0, 0) * ((VOCAB + 31) // 32)
    is_biased = tl.load(has_bias + slot, with_bias != 0, 0) != 0
    repetition = tl.load(strengths + 3 * slot, with_penalties != 0, 1.0)
    frequency = tl.load(strengths + 3 * slot + 1, with_penalties != 0, 0.0)
    presence = tl.load(strengths + 3 * slot + 2, with_penalties != 0, 0.0)
    is_penalized = (repetition != 1) | (frequency != 0) | (presence != 0)
    is_masked = with_masks != 0
    if is_masked:
        is_masked = _bans_any(mask, VOCAB, LANES)
    if not (is_masked | is_biased | is_penalized):
        return

    ids = split_ids(LANES)
    x = tl.load(logits + row * VOCAB + ids, ids < VOCAB, 0.0)
    if is_masked:
        x = tl.where(_mask_has(mask, ids, VOCAB), x, -INF)
    if is_biased:
        x += tl.load(bias + slot * VOCAB + ids, ids < VOCAB, 0.0)
    if is_penalized:
        count = tl.load(counts + slot * VOCAB + ids, ids < VOCAB, 0)
        for offset in range(draft_width):
            token = tl.load(draft_tokens + row * draft_width + offset)
            token_counts = tl.load(is_counted + row * draft_width + offset)
            count += tl.where((ids == token.to(tl.int32)) & (token_counts != 0), 2, 0)
        if with_penalty_masks != 0:
            penalty_mask = penalty_mask_words + tl.load(penalty_mask_rows + row) * ((VOCAB + 31) // 32)
            count = tl.where(_mask_has(penalty_mask, ids, VOCAB), count, 0)
        scaled = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
        x = tl.where(count > 0, scaled - frequency * (count >> 1) - tl.where(count > 1, presence, 0.0), x)
    tl.store(logits + row * VOCAB + ids, x, ids < VOCAB)


def adjust(logits: Tensor, slots: Tensor, masks: Masks | None, bias: Bias | None, penalties: Penalties | None) -> None:
    def absent(*dtypes: torch.dtype) -> list[Tensor]:
        """Empty tensors for a step that is left out. None in their place would make another build."""
        return [logits.new_empty(0, dtype=dtype) for dtype in dtypes]

    def mask_arguments(masks: Masks | None) -> tuple[int | Tensor, ...]:
        return (0, *absent(torch.int32, torch.int64)) if masks is None else (1, *masks)

    bias_arguments = (0, *absent(torch.float32, torch.bool)) if bias is None else (1, *bias)
    penalty_arguments: tuple[int | Tensor, ...]
    if penalties is None:
        penalty_arguments = (0, *absent(torch.float32, torch.int32, torch.int64, torch.bool), 0, *mask_arguments(None))
    else:
        strengths, counts, drafts, counted, subject = penalties
        penalty_arguments = (1, strengths, counts, drafts, counted, drafts.shape[1], *mask_arguments(subject))

    rows, vocab = logits.shape
    splits = VocabSplits(vocab)
    arguments = (logits, slots, *mask_arguments(masks), *bias_arguments, *penalty_arguments)
    launch(adjust_kernel, (rows, splits.count), *arguments, **splits.options())

"""The training loss of an EAGLE head."""

import torch
from torch import Tensor

from surefoot.spec_decode.training.batch import TrainingBatch
from surefoot.spec_decode.training.network import TrainableEagleHead

_STEP_DISCOUNT = 0.8  # a later draft token counts for less
_FORBIDDEN_LOGIT = -1e4  # not -inf, since a mask may forbid the whole draft vocabulary


def distillation_loss(eagle_head: TrainableEagleHead, batch: TrainingBatch) -> Tensor:
    """Cross-entropy against the target's distribution, as a weighted mean over the unrolled steps.

    Both distributions are under the grammar's mask, as they are when drafting. So the EAGLE head spends no capacity on
    what the grammar will tell it.
    """
    columns, target_probs = _target_distribution(eagle_head.draft_vocab, batch)
    forbidden = batch.forbidden(eagle_head.draft_vocab)
    step_weights = [_STEP_DISCOUNT**step for step in range(batch.label_rows.shape[1])]
    total = batch.top_logprobs.new_zeros(())
    for step, logits in enumerate(eagle_head.unroll(batch)):
        label_rows = batch.label_rows[:, step]
        logprobs = logits.masked_fill(forbidden[batch.bitmask_indices[label_rows]], _FORBIDDEN_LOGIT).log_softmax(1)
        losses = -(target_probs[label_rows] * logprobs.gather(1, columns[label_rows])).sum(1)  # [drafts]
        total = total + step_weights[step] * (losses * batch.in_reply[:, step]).mean()
    return total / sum(step_weights)


def _target_distribution(draft_vocab: Tensor, batch: TrainingBatch) -> tuple[Tensor, Tensor]:
    """Returns, as [labels, NUM_TOP_TOKENS], the columns of the target's top tokens in the draft vocabulary, and their
    probabilities renormalized within it.

    A position whose likeliest token cannot be drafted gets all zeros, and so adds no loss.
    """
    columns = torch.searchsorted(draft_vocab, batch.top_token_ids).clamp(max=len(draft_vocab) - 1)
    is_draftable = draft_vocab[columns] == batch.top_token_ids
    probs = batch.top_logprobs.exp() * is_draftable
    probs = probs / probs.sum(1, keepdim=True).clamp(min=1e-9)
    return columns, probs * is_draftable[:, :1]

"""What a head is trained to match: the target's distribution over the draft vocabulary."""

import torch
from torch import Tensor

from surefoot.spec_decode.training.batch import TrainingBatch

FORBIDDEN_LOGIT = -1e4
"""Not -inf, since a mask may forbid the whole draft vocabulary."""


def target_distribution(draft_vocab: Tensor, batch: TrainingBatch) -> tuple[Tensor, Tensor]:
    """Returns, as [labels, NUM_TOP_TOKENS], the columns of the target's top tokens in the draft vocabulary, and their
    probabilities renormalized within it.

    A position whose likeliest token cannot be drafted gets all zeros, and so adds no loss.
    """
    columns = torch.searchsorted(draft_vocab, batch.top_token_ids).clamp(max=len(draft_vocab) - 1)
    is_draftable = draft_vocab[columns] == batch.top_token_ids
    probs = batch.top_logprobs.exp() * is_draftable
    probs = probs / probs.sum(1, keepdim=True).clamp(min=1e-9)
    return columns, probs * is_draftable[:, :1]

"""Computes the acceptance that a head will have in the engine, from held-out replies."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from surefoot.spec_decode.training.batch import TrainingBatch
from surefoot.spec_decode.training.examples import Example
from surefoot.spec_decode.training.head import TrainableHead


class Evaluation(NamedTuple):
    """Totals over some replies, counted as in a result's `speculation`."""

    replies: int
    target_passes: int
    accepted: int

    @property
    def mean_acceptance_length(self) -> float:
        return 1 + self.accepted / self.target_passes if self.target_passes else 1.0


def evaluate(head: TrainableHead, examples: Iterable[Example], draft_length: int, max_tokens: int) -> Evaluation:
    """Simulates greedy speculative decoding of each example's reply, with the head as the only drafter."""
    replies = target_passes = accepted = 0
    for example in examples:
        accepted_lengths = _accepted_lengths(head, example, draft_length)
        num_generated = 1  # by the prefill
        while num_generated < example.reply_length:
            room = max_tokens - num_generated - 1  # the target adds a token of its own
            num_accepted = min(accepted_lengths[num_generated - 1], room)
            target_passes += 1
            accepted += num_accepted
            num_generated += num_accepted + 1
        replies += 1
    return Evaluation(replies, target_passes, accepted)


@torch.no_grad()
def _accepted_lengths(head: TrainableHead, example: Example, draft_length: int) -> list[int]:
    """Returns, for a draft that starts after each token of the reply, how many of its tokens would be accepted.

    A draft is accepted only while it equals the reply, so each step can be fed the reply's own token.
    """
    draft_vocab = head.draft_vocab
    batch = TrainingBatch([example], draft_length, draft_vocab.device)
    forbidden = batch.forbidden(draft_vocab)[batch.bitmask_indices]  # [labels, draft vocab]
    draft_tokens = [
        draft_vocab[logits.masked_fill(forbidden[label_rows], -math.inf).argmax(1)]
        for logits, label_rows in zip(head.unroll(batch), batch.label_rows.unbind(1), strict=True)
    ]
    is_right = (torch.stack(draft_tokens, dim=1) == batch.label_tokens) & batch.in_reply  # [drafts, steps]
    return is_right.cumprod(1).sum(1).tolist()

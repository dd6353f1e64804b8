"""The acceptance that a head will have in the engine, worked out from replies that it was not trained on."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from surefoot.spec_decode.training.batch import Batch
from surefoot.spec_decode.training.examples import Example
from surefoot.spec_decode.training.network import Head


class Evaluation(NamedTuple):
    replies: int
    target_passes: int
    accepted: int

    @property
    def mean_acceptance_length(self) -> float:
        return 1 + self.accepted / self.target_passes if self.target_passes else 1.0


@torch.no_grad()
def evaluate(head: Head, examples: Iterable[Example], drafts: int, max_tokens: int) -> Evaluation:
    """Greedy, with the head alone. A chain is right only while it follows the reply, so feeding it the reply's own
    tokens shows how far each would get."""
    replies = passes = accepted = 0
    for example in examples:
        batch = Batch([example], drafts, head.token_ids.device)
        forbidden = batch.forbidden(head.token_ids)[batch.mask_of]
        guesses = [
            head.token_ids[logits.masked_fill(forbidden[labels], -math.inf).argmax(1)]
            for logits, labels in zip(head.unrolled(batch), batch.labels.unbind(1), strict=True)
        ]
        reach = ((torch.stack(guesses, dim=1) == batch.answers) & batch.in_reply).cumprod(1).sum(1).tolist()
        written = 1  # by the prefill
        while written < example.reply_length:
            kept = min(reach[written - 1], max_tokens - written - 1)
            passes, accepted, written = passes + 1, accepted + kept, written + kept + 1
        replies += 1
    return Evaluation(replies, passes, accepted)

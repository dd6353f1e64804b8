"""Random inputs for the logits kernels and the verifier, which the checks and the timings share."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from surefoot.kernels.types import Rule, VerifyBatch
from surefoot.structured.tokens.bitmask import mask_words


def copy_to(tree: Any, device: torch.device) -> Any:
    """Copies a tensor, or every tensor in nested tuples and named tuples, to `device`."""
    if isinstance(tree, tuple):
        items = [copy_to(item, device) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    return tree.to(device, copy=True) if isinstance(tree, Tensor) else tree


def random_bitmasks(count: int, vocab: int) -> Tensor:
    """[count, ceil(vocab / 32)] int32. Each bitmask allows about half of the tokens."""
    return torch.randint(-(2**31), 2**31, (count, mask_words(vocab)), dtype=torch.int32)


def random_int64(*shape: int) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, shape)


def random_verify_batch(vocab: int, max_draft_lens: Sequence[int], rules: Sequence[Rule]) -> VerifyBatch:
    """A batch of drafts that the target often accepts.

    About a third of the draft tokens are certain, as a lookup drafter's are. Every fifth draft is one token short of
    its maximum length, and some of the sequences under the coupled rule are greedy.
    """
    num_seqs = len(max_draft_lens)
    width = max(max_draft_lens, default=0)
    max_lens = torch.tensor(max_draft_lens, dtype=torch.int64)
    first_rows = [0, *accumulate(length + 1 for length in max_draft_lens)]
    rows = torch.tensor(first_rows)[:-1, None] + torch.arange(width + 1).minimum(max_lens[:, None])  # [B, K + 1]
    draft_rows = rows[:, :-1]  # [B, K] the row of scores that verifies each draft token
    scores = torch.randn(first_rows[-1], vocab) * 4

    # The drafter is the target plus noise. Row 0 of draft_probs stands for a certain token, and must never be read.
    drafter_probs = (scores + torch.randn_like(scores)).softmax(1)
    draft_probs = torch.cat([torch.full((1, vocab), math.nan), drafter_probs])
    is_sampled = torch.rand(num_seqs, width) < 0.7
    sampled = torch.multinomial(drafter_probs, 1)[:, 0] if num_seqs else torch.empty(0, dtype=torch.int64)
    is_short = torch.arange(num_seqs) % 5 == 4
    greedy = [rule == Rule.COUPLED and seq_idx % 2 == 0 for seq_idx, rule in enumerate(rules)]
    return VerifyBatch(
        scores=scores,
        rows=rows,
        x=torch.where(is_sampled, sampled[draft_rows], scores.argmax(1)[draft_rows]),
        lengths=torch.where(is_short, max_lens - 1, max_lens).clamp(min=0),
        draft_probs=draft_probs,
        draft_prob_rows=torch.where(is_sampled, draft_rows + 1, 0),
        rules=torch.tensor(rules, dtype=torch.int64),
        rules_in_use=frozenset(rules),
        seeds=random_int64(num_seqs),
        greedy=torch.tensor(greedy, dtype=torch.bool),
        counters=torch.randint(2**40, (num_seqs, width + 1)),
        test_counters=torch.randint(2**40, (num_seqs, width)),
    )


def sequences_by_rule(batch: VerifyBatch) -> dict[Rule, Tensor]:
    """The indices of the sequences under each rule but the coupled one, as `verify` takes them."""
    return {rule: (batch.rules == rule).nonzero()[:, 0] for rule in batch.rules_in_use - {Rule.COUPLED}}

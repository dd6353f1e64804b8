"""A back end's ops on logits and tokens against the reference's, which run on the CPU."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close

from surefoot.engine.selfcheck.checks import Check, expect
from surefoot.engine.selfcheck.layer_checks import REFERENCE
from surefoot.kernels.base import Kernels
from surefoot.kernels.types import Bias, Masks, Penalties, Rule, VerifyBatch, VerifyResult
from surefoot.spec_decode.verifier import verify
from surefoot.structured.tokens.bitmask import mask_words


def copied(tree: Any, device: torch.device) -> Any:
    if isinstance(tree, tuple):
        parts = [copied(part, device) for part in tree]
        return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)
    return tree.to(device, copy=True) if isinstance(tree, Tensor) else tree


def _both(kernels: Kernels, op: str, *arguments: Any) -> list[tuple[Any, Any]]:
    """On our side and then the reference's, the op's result and what it left of its arguments."""
    sides = []
    for side in (kernels, REFERENCE):
        own = copied(arguments, side.device)
        sides.append(copied((getattr(side, op)(*own), own), REFERENCE.device))
    return sides


def _assert_same(ours: Any, theirs: Any) -> None:
    assert_close(ours, theirs, atol=0, rtol=0, equal_nan=True)


def random_words(count: int, vocab: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, (count, mask_words(vocab)), dtype=torch.int32)


def _adjust(kernels: Kernels, vocab: int, rows: int) -> None:
    slots, words = torch.arange(rows) % 3, random_words(3, vocab)
    masks, subject = Masks(words, (slots + 1) % 3), Masks(words, (slots + 2) % 3)
    bias = Bias(torch.randn(3, vocab), torch.tensor([True, False, True]))
    counts = torch.randint(0, 8, (3, vocab), dtype=torch.int32) * (torch.rand(3, vocab) < 0.3)
    strengths = torch.tensor([[1.3, 0.5, -0.7], [1, 0, 0], [0.8, -2, 0]])
    penalties = Penalties(strengths, counts, torch.randint(0, 3, (rows, 5)), torch.rand(rows, 5) < 0.6, subject)
    undrafted = Penalties(strengths, counts, penalties.drafts[:, :0], penalties.counted[:, :0], None)
    for parts in ((masks, bias, penalties), (masks, None, None), (None, None, undrafted))[: 1 if vocab > 9999 else 3]:
        (_, ours), (_, theirs) = _both(kernels, "adjust", torch.randn(rows, vocab), slots, *parts)
        _assert_same(ours[0], theirs[0])


_SHAPINGS = (  # temperature, min-p, top-k, top-p
    (0.7, 0, 50, 0.93),
    (2, 0, 0, 0.31),
    (0.7, 0.05, 3000, 1),
    (0, 0.5, 1, 0.5),
    (0.01, 0, 0, 1),
    (1, 1, 0, 0.9),
    (1, 0, 1, 1e-6),
    (1, 0.001, 0, 0.93),
    (2, 0, 3, 1),
)


def _truncate(kernels: Kernels, vocab: int, rows: int) -> None:
    shaping = torch.tensor([_SHAPINGS[row % len(_SHAPINGS)] for row in range(rows)]).view(rows, 4).float()
    logits = torch.randn(rows, vocab) * 3
    logits[1::4] = logits[1::4].round()  # ties
    logits[2::4] = logits[2::4].masked_fill(torch.rand(vocab) < 0.9, -math.inf)
    logits[7::12], logits[9::12, 0], logits[10::12] = 1, math.nan, -math.inf
    (_, (ours, _)), (_, (theirs, _)) = _both(kernels, "truncate", logits, shaping)
    is_spoilt = logits.isnan().any(1)
    expect(ours.isnan().any(1).equal(is_spoilt), "a row with NaN to keep one, so that its draw fails")
    _assert_same(ours[~is_spoilt], theirs[~is_spoilt])


def _log_softmax(kernels: Kernels, vocab: int, rows: int) -> None:
    scores = torch.randn(rows, vocab) * 5
    scores[:, 1] = -math.inf
    (ours, _), _ = _both(kernels, "log_softmax", scores)
    assert_close(ours, REFERENCE.log_softmax(scores.double()).float(), atol=1e-5, rtol=1e-6)


def _draw(kernels: Kernels, vocab: int, rows: int) -> None:
    scores = (torch.randn(rows, vocab) * torch.rand(rows, 1) * 4).masked_fill(torch.rand(rows, vocab) < 0.3, -math.inf)
    scores[4:5], scores[5:6, -1], scores[6:7, 0], scores[7:9] = -math.inf, math.nan, math.inf, 7
    seeds, counters = torch.randint(-(2**63), 2**63 - 1, (2, rows))
    (ours, _), (theirs, _) = _both(kernels, "draw", scores, seeds, counters, torch.arange(rows) % 3 == 2)
    _assert_same(ours, theirs)


def random_case(vocab: int, bounds: Sequence[int], rules: Sequence[Rule]) -> VerifyBatch:
    """Drafts that the target often accepts. A third are certain, and some are cut short of their bounds."""
    count, width, firsts = len(bounds), max(bounds, default=0), [0, *accumulate(bound + 1 for bound in bounds)]
    offsets, lengths = torch.arange(width + 1), torch.tensor(bounds, dtype=torch.int64)
    rows = torch.tensor(firsts)[:-1, None] + offsets.minimum(lengths[:, None])
    scores = torch.randn(firsts[-1], vocab) * 4
    draft_probs = torch.cat([torch.full((1, vocab), math.nan), (scores + torch.randn_like(scores)).softmax(1)])
    draft_prob_rows = (rows[:, :-1] + 1) * (torch.rand(count, width) < 0.7)
    drawn = torch.multinomial(draft_probs[1:], 1)[:, 0] if count else lengths
    return VerifyBatch(
        scores=scores,
        rows=rows,
        x=torch.where(draft_prob_rows > 0, drawn[rows[:, :-1]], scores.argmax(1)[rows[:, :-1]]),
        lengths=(lengths - (torch.arange(count) % 5 == 4).long()).clamp(min=0),
        draft_probs=draft_probs,
        draft_prob_rows=draft_prob_rows,
        rules=torch.tensor(rules, dtype=torch.int64),
        rules_in_use=frozenset(rules),
        seeds=torch.randint(-(2**63), 2**63 - 1, (count,)),
        greedy=torch.tensor(
            [rule == Rule.COUPLED and row % 2 == 0 for row, rule in enumerate(rules)], dtype=torch.bool
        ),
        counters=torch.randint(2**40, (count, width + 1)),
        test_counters=torch.randint(2**40, (count, width)),
    )


def users_of(case: VerifyBatch) -> dict[Rule, Tensor]:
    return {rule: (case.rules == rule).nonzero()[:, 0] for rule in case.rules_in_use - {Rule.COUPLED}}


def _verify(kernels: Kernels, vocab: int, count: int) -> None:
    bounds = [(2, 1, 3, 4, 0, 3, 4)[owner % 7] for owner in range(count)]
    case = random_case(vocab, bounds, [Rule(2 - i % 3) if bound else Rule.COUPLED for i, bound in enumerate(bounds)])
    case.scores[9::17], case.scores[14::23, 0] = -math.inf, math.nan
    own = copied(case, kernels.device)
    ours: VerifyResult = copied(verify(kernels, own, users_of(own)), REFERENCE.device)
    _assert_same(ours, verify(REFERENCE, case, users_of(case)))
    if count > 9:
        expect((ours.accepted < case.lengths).any() and (ours.accepted > 1).any(), "acceptances and rejections")


def _lay_out(kernels: Kernels) -> None:
    table = torch.randint(152_003, (9, 300))
    for sizes, rows, lookahead in (([1], 1, 0), ([5, 1, 130, 2, 1, 1, 9], 160, 1), ([1] * 8, 8, 0)):
        slots, starts = torch.randperm(8)[: len(sizes)], torch.randint(99, (len(sizes),))
        query_start = torch.tensor([0, *accumulate(sizes)])
        (ours, _), (theirs, _) = _both(kernels, "lay_out", table, slots, starts, query_start, rows, lookahead)
        _assert_same(ours, theirs)


def _commit(kernels: Kernels) -> None:
    table, lengths, counts = torch.randint(3, (5, 20)), torch.randint(1, 9, (5,)), torch.zeros(5, 3, dtype=torch.int32)
    for slots, kept in (([2, 0, 3, 4, 4], [4, 1, 3, 0, 0]), ([], [])):
        tokens = torch.randint(3, (len(slots), 4))
        for tally in (None, (counts, torch.rand(tokens.shape) < 0.7)):
            arguments = table, lengths, torch.tensor(slots).long(), tokens, torch.tensor(kept).long(), tally
            sides = [own for _, own in _both(kernels, "commit", *arguments)]
            _assert_same(*[(own[0] * (torch.arange(20) < own[1][:, None]), own[1], own[5]) for own in sides])


def _find_ngram(kernels: Kernels) -> None:
    table = torch.randint(0, 3, (8, 1500))
    for lengths, shortest, longest in (([1, 2, 3, 9, 33, 1500], 2, 9), ([1, 2, 40], 1, 1), ([], 1, 3)):
        slots, ends = torch.randperm(8)[: len(lengths)], torch.tensor(lengths).long()
        (ours, _), (theirs, _) = _both(kernels, "find_ngram", table, slots, ends, 1500, shortest, longest)
        _assert_same(ours, theirs)


def logits_checks(kernels: Kernels) -> Iterator[Check]:
    ops: dict[str, Callable[[Kernels, int, int], None]] = {
        "mask, bias and penalties": _adjust,
        "temperature, min-p, top-k and top-p": _truncate,
        "log-softmax": _log_softmax,
        "draw": _draw,
        "verify": _verify,
    }
    is_slow = kernels.name == "triton" and kernels.device.type == "cpu"
    for name, op in ops.items():
        for vocab, rows in ((5, 12), (301, 18), (152_003, 3)) if is_slow else ((5, 99), (301, 99), (152_003, 18)):
            yield Check(f"{name}, vocabulary of {vocab:,}", partial(op, kernels, vocab, rows))
        yield Check(f"{name}, no rows", partial(op, kernels, 301, 0))
    for name, table_op in {"lay out a pass": _lay_out, "commit": _commit, "n-gram lookup": _find_ngram}.items():
        yield Check(name, partial(table_op, kernels))

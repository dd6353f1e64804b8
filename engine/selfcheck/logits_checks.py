"""Compares a backend's ops on logits and on the token table with the reference backend's, which run on the CPU.

Results must be equal, bit for bit, with one exception. A GPU's exp, log and division are approximate, so there a
decision that is within `_SLACK` of a tie may fall either way.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.testing import assert_close

from surefoot.engine.selfcheck.checks import Check, expect
from surefoot.engine.selfcheck.layer_checks import REFERENCE
from surefoot.engine.selfcheck.random_inputs import (
    copy_to,
    random_bitmasks,
    random_int64,
    random_verify_batch,
    sequences_by_rule,
)
from surefoot.kernels import noise
from surefoot.kernels.base import Kernels
from surefoot.kernels.types import Bias, Masks, Penalties, Rule, VerifyBatch, VerifyResult
from surefoot.spec_decode.verifier import verify

_LARGE_VOCAB = 152_003  # as large as a real vocabulary, and odd, so that no vector width divides it
# Pairs of a vocabulary size and a number of rows. Triton's interpreter is slow, so it gets fewer rows.
_SIZES = ((5, 99), (301, 99), (_LARGE_VOCAB, 18))
_INTERPRETER_SIZES = ((5, 12), (301, 18), (_LARGE_VOCAB, 3))

_SLACK = 1e-4  # relative for a probability, and so absolute for a score; a GPU's errors are nearer 1e-6
_NUM_NUDGES = 4

_TRUNCATION_PARAMS = (  # temperature, min-p, top-k, top-p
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


class _Call(NamedTuple):
    """An op's result, and its arguments as it left them. Both are on the CPU."""

    result: Any
    arguments: tuple[Any, ...]


def _call(kernels: Kernels, op: str, *arguments: Any) -> _Call:
    """Calls the op on copies of the arguments."""
    copies = copy_to(arguments, kernels.device)
    result = getattr(kernels, op)(*copies)
    return _Call(copy_to(result, REFERENCE.device), copy_to(copies, REFERENCE.device))


def _call_both(kernels: Kernels, op: str, *arguments: Any) -> tuple[_Call, _Call]:
    """Calls the op on `kernels`, and then on the reference."""
    return _call(kernels, op, *arguments), _call(REFERENCE, op, *arguments)


def _assert_equal(actual: Any, expected: Any) -> None:
    assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


def _has_approximate_math(kernels: Kernels) -> bool:
    return kernels.device.type != "cpu"


def _check_adjust(kernels: Kernels, vocab: int, rows: int) -> None:
    slots = torch.arange(rows) % 3
    bitmasks = random_bitmasks(3, vocab)
    masks = Masks(bitmasks, (slots + 1) % 3)
    penalty_masks = Masks(bitmasks, (slots + 2) % 3)
    bias = Bias(torch.randn(3, vocab), torch.tensor([True, False, True]))
    counts = torch.randint(0, 8, (3, vocab), dtype=torch.int32) * (torch.rand(3, vocab) < 0.3)
    strengths = torch.tensor([[1.3, 0.5, -0.7], [1, 0, 0], [0.8, -2, 0]])
    draft_tokens = torch.randint(0, 3, (rows, 5))
    is_counted = torch.rand(rows, 5) < 0.6
    combinations: list[tuple[Masks | None, Bias | None, Penalties | None]] = [
        (masks, bias, Penalties(strengths, counts, draft_tokens, is_counted, penalty_masks))
    ]
    if vocab < _LARGE_VOCAB:
        without_draft = Penalties(strengths, counts, draft_tokens[:, :0], is_counted[:, :0], None)
        combinations += [(masks, None, None), (None, bias, None), (None, None, without_draft)]
    for combination in combinations:
        actual, expected = _call_both(kernels, "adjust", torch.randn(rows, vocab), slots, *combination)
        _assert_equal(actual.arguments[0], expected.arguments[0])


def _truncate_with_slack(logits: Tensor, truncation_params: Tensor, slack: float) -> Tensor:
    """The reference's scores, with min-p and top-p moved so as to keep more tokens, or fewer if `slack` is negative."""
    temperature, min_p, top_k, top_p = truncation_params.unbind(1)
    min_p = (min_p * (1 - slack)).clamp(max=1)
    top_p = torch.where(top_p < 1, top_p * (1 + slack), top_p)
    scores = logits.clone()
    REFERENCE.truncate(scores, torch.stack([temperature, min_p, top_k, top_p], 1))
    return scores


def _check_truncate(kernels: Kernels, vocab: int, rows: int) -> None:
    params = [_TRUNCATION_PARAMS[row % len(_TRUNCATION_PARAMS)] for row in range(rows)]
    logits = torch.randn(rows, vocab) * 3
    logits[1::4] = logits[1::4].round()  # ties
    logits[2::4] = logits[2::4].masked_fill(torch.rand(vocab) < 0.9, -math.inf)  # mostly masked
    logits[7::12] = 1  # flat
    logits[9::12, 0] = math.nan
    logits[10::12] = -math.inf
    truncation_params = torch.tensor(params).view(rows, 4).float()
    actual, expected = (call.arguments[0] for call in _call_both(kernels, "truncate", logits, truncation_params))
    if _has_approximate_math(kernels):
        # A token at the edge may be kept or not. Its score, if it is kept, is still exact.
        fewest, most = (_truncate_with_slack(logits, truncation_params, slack) for slack in (-_SLACK, _SLACK))
        expected = torch.where(actual == -math.inf, fewest, most)
    has_nan = logits.isnan().any(1)
    expect(actual.isnan().any(1).equal(has_nan), "a row with a NaN to keep one, so that its draw fails")
    _assert_equal(actual[~has_nan], expected[~has_nan])


def _check_log_softmax(kernels: Kernels, vocab: int, rows: int) -> None:
    scores = torch.randn(rows, vocab) * 5
    scores[:, 1] = -math.inf
    actual = _call(kernels, "log_softmax", scores).result
    assert_close(actual, REFERENCE.log_softmax(scores.double()).float(), atol=1e-5, rtol=1e-6)


def _check_draw(kernels: Kernels, vocab: int, rows: int) -> None:
    scores = torch.randn(rows, vocab) * torch.rand(rows, 1) * 4
    scores.masked_fill_(torch.rand(rows, vocab) < 0.3, -math.inf)
    # Three faults and two flat rows. Slices let the batch be too short to have them.
    scores[4:5] = -math.inf
    scores[5:6, -1] = math.nan
    scores[6:7, 0] = math.inf
    scores[7:9] = 7
    seeds, counters = random_int64(2, rows)
    greedy = torch.arange(rows) % 3 == 2
    actual, expected = _call_both(kernels, "draw", scores, seeds, counters, greedy)
    tokens, faults = expected.result
    if _has_approximate_math(kernels):
        noisy = scores + noise.gumbel(seeds, counters, vocab)
        drawn = actual.result[0]
        is_near_tie = noisy.gather(1, drawn[:, None])[:, 0] >= noisy.amax(1) - _SLACK
        tokens = torch.where(is_near_tie & ~greedy & (faults == 0), drawn, tokens)
    _assert_equal(actual.result, (tokens, faults))


def _settle_near_ties(batch: VerifyBatch, actual: VerifyResult, expected: VerifyResult) -> VerifyResult:
    """Takes a sequence's outcome from `actual` if the reference gives it too, once p and q are nudged by `_SLACK`."""
    for _ in range(_NUM_NUDGES):
        p_nudge, q_nudge = ((2 * torch.rand_like(rows) - 1) * _SLACK for rows in (batch.scores, batch.draft_probs))
        for sign in (1, -1):
            if all(map(torch.equal, actual, expected)):
                return expected
            scores = batch.scores + sign * p_nudge
            nudged = batch._replace(scores=scores, draft_probs=batch.draft_probs * (1 + sign * q_nudge))
            result = verify(REFERENCE, nudged, sequences_by_rule(batch))
            agrees = torch.stack(list(map(torch.eq, actual, result))).all(0) & ~batch.greedy
            expected = VerifyResult(*(torch.where(agrees, new, old) for new, old in zip(result, expected, strict=True)))
    return expected


def _check_verify(kernels: Kernels, vocab: int, num_seqs: int) -> None:
    length_cycle = (2, 1, 3, 4, 0, 3, 4)
    rule_cycle = (Rule.BLOCK, Rule.REJECTION, Rule.COUPLED)
    draft_lens = [length_cycle[seq_idx % len(length_cycle)] for seq_idx in range(num_seqs)]
    rules = [
        rule_cycle[seq_idx % len(rule_cycle)] if length else Rule.COUPLED for seq_idx, length in enumerate(draft_lens)
    ]
    batch = random_verify_batch(vocab, draft_lens, rules)
    # Rows where the target has no distribution.
    batch.scores[9::17] = -math.inf
    batch.scores[14::23, 0] = math.nan
    on_device = copy_to(batch, kernels.device)
    actual: VerifyResult = copy_to(verify(kernels, on_device, sequences_by_rule(on_device)), REFERENCE.device)
    expected = verify(REFERENCE, batch, sequences_by_rule(batch))
    if _has_approximate_math(kernels):
        expected = _settle_near_ties(batch, actual, expected)
    _assert_equal(actual, expected)
    if num_seqs > 9:  # enough for both outcomes to come up
        expect((actual.accepted < batch.lengths).any(), "some draft tokens to be rejected")
        expect((actual.accepted > 1).any(), "several tokens of some draft to be accepted")


def _check_prepare_inputs(kernels: Kernels) -> None:
    table = torch.randint(_LARGE_VOCAB, (9, 300))
    cases = [([1], 1, 0), ([5, 1, 130, 2, 1, 1, 9], 160, 1), ([1] * 8, 8, 0)]
    cases += [([3, 1, 0, 0, 0], 8, 1), ([2, 2, 0, 0], 4, 0), ([0, 0], 2, 0)]  # a graph's padding sequences have no rows
    for query_lens, rows, lookahead in cases:
        slots = torch.randperm(8)[: len(query_lens)]
        starts = torch.randint(99, (len(query_lens),))
        query_start = torch.tensor([0, *accumulate(query_lens)])
        actual, expected = _call_both(kernels, "prepare_inputs", table, slots, starts, query_start, rows, lookahead)
        _assert_equal(actual.result, expected.result)


def _committed_state(commit: _Call) -> tuple[Tensor, Tensor, Any]:
    """The table, the lengths and the tally after a commit. Entries past a slot's length may differ, so are zeroed."""
    table, lengths, *_, tally = commit.arguments
    is_committed = torch.arange(table.shape[1]) < lengths[:, None]
    return torch.where(is_committed, table, 0), lengths, tally


def _check_commit(kernels: Kernels) -> None:
    table = torch.randint(3, (5, 20))
    lengths = torch.randint(1, 9, (5,))
    counts = torch.zeros(5, 3, dtype=torch.int32)
    for slots, kept in (([2, 0, 3, 4, 4], [4, 1, 3, 0, 0]), ([], [])):
        tokens = torch.randint(3, (len(slots), 4))
        for tally in (None, (counts, torch.rand(tokens.shape) < 0.7)):
            arguments = (table, lengths, torch.tensor(slots).long(), tokens, torch.tensor(kept).long(), tally)
            actual, expected = _call_both(kernels, "commit", *arguments)
            _assert_equal(_committed_state(actual), _committed_state(expected))


def _check_find_ngram(kernels: Kernels) -> None:
    max_len = 1500
    table = torch.randint(0, 3, (8, max_len))
    for seq_lens, min_n, max_n in (([1, 2, 3, 9, 33, max_len], 2, 9), ([1, 2, 40], 1, 1), ([], 1, 3)):
        slots = torch.randperm(8)[: len(seq_lens)]
        lengths = torch.tensor(seq_lens).long()
        actual, expected = _call_both(kernels, "find_ngram", table, slots, lengths, max_len, min_n, max_n)
        _assert_equal(actual.result, expected.result)


def logits_checks(kernels: Kernels) -> Iterator[Check]:
    sized_checks: dict[str, Callable[[Kernels, int, int], None]] = {
        "mask, bias and penalties": _check_adjust,
        "temperature, min-p, top-k and top-p": _check_truncate,
        "log-softmax": _check_log_softmax,
        "token sampling": _check_draw,
        "draft verification": _check_verify,
    }
    for name, check in sized_checks.items():
        for vocab, rows in _INTERPRETER_SIZES if kernels.is_interpreted else _SIZES:
            yield Check(f"{name}, vocabulary of {vocab:,}", partial(check, kernels, vocab, rows))
        yield Check(f"{name}, empty batch", partial(check, kernels, 301, 0))
    yield Check("preparing a step's inputs", partial(_check_prepare_inputs, kernels))
    yield Check("committing accepted tokens", partial(_check_commit, kernels))
    yield Check("n-gram lookup", partial(_check_find_ngram, kernels))

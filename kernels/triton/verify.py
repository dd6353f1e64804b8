"""The rules of spec_decode/verifier.py, for a batch that mixes them, without ever holding p or a one-hot q.

A place is a sequence and an offset into its draft; tensors over places are [sequences, width].
"""

import torch
import triton
import triton.language as tl

from surefoot.kernels.triton.arithmetic import INF, normaliser, program
from surefoot.kernels.triton.draw import draw_row, noise_key, uniform
from surefoot.kernels.triton.launch import launch, row_options
from surefoot.kernels.types import Rule, VerifyBatch, VerifyResult

_COUPLED, _BLOCK = tl.constexpr(int(Rule.COUPLED)), tl.constexpr(int(Rule.BLOCK))
# What is noted for each place.
_TOP, _TOTAL, _P_X, _Q_X, _SPARE = (tl.constexpr(index) for index in range(5))
_NOTES = tl.constexpr(5)


@triton.jit
def _residual(
    scores: tl.tensor,
    notes: tl.tensor,
    draft_probs: tl.tensor,
    law_row: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    ids: tl.tensor,
    vocab: tl.tensor,
) -> tl.tensor:
    """max(weight p - q, 0) at one place."""
    p = tl.exp(tl.load(scores + ids, ids < vocab, -INF) - tl.load(notes + _TOP)) / tl.load(notes + _TOTAL)
    q = tl.load(draft_probs + law_row * vocab + ids, ids < tl.where(law_row > 0, vocab, 0), 0.0)
    return tl.maximum(weight * p - tl.where((law_row == 0) & (ids == x), 1.0, q), 0.0)


@triton.jit
def _next_weight(weight: tl.tensor, notes: tl.tensor) -> tl.tensor:
    return tl.minimum(weight * (tl.load(notes + _P_X) / tl.load(notes + _Q_X)), 1.0, tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["width"])
def odds_kernel(
    notes: tl.tensor,
    scores: tl.tensor,
    rows: tl.tensor,
    drafts: tl.tensor,
    lengths: tl.tensor,
    draft_probs: tl.tensor,
    draft_prob_rows: tl.tensor,
    rules: tl.tensor,
    width: tl.tensor,
    vocab: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Notes p and q of each draft that a ratio test will judge."""
    sequence, offset = program(0), program(1)
    if (tl.load(rules + sequence) != _COUPLED) & (offset < tl.load(lengths + sequence)):
        place = sequence * width + offset
        own, x = scores + tl.load(rows + place + sequence) * vocab, tl.load(drafts + place)
        top, total = normaliser(own, vocab, LANES)
        law_row = tl.load(draft_prob_rows + place)
        tl.store(notes + place * _NOTES + _TOP, top)
        tl.store(notes + place * _NOTES + _TOTAL, total)
        tl.store(notes + place * _NOTES + _P_X, tl.exp(tl.load(own + x) - top) / total)
        tl.store(notes + place * _NOTES + _Q_X, tl.load(draft_probs + law_row * vocab + x, law_row > 0, 1.0))


@triton.jit(do_not_specialize=["width"])
def spare_kernel(
    notes: tl.tensor,
    scores: tl.tensor,
    rows: tl.tensor,
    drafts: tl.tensor,
    lengths: tl.tensor,
    draft_probs: tl.tensor,
    draft_prob_rows: tl.tensor,
    rules: tl.tensor,
    width: tl.tensor,
    vocab: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Notes the residual's mass after each prefix, for the block rule."""
    sequence, offset = program(0), tl.program_id(1) + 1
    if (tl.load(rules + sequence) == _BLOCK) & (offset < tl.load(lengths + sequence)):
        place, weight = sequence * width + offset, tl.full([], 1, tl.float32)
        for earlier in range(offset):
            weight = _next_weight(weight, notes + (sequence * width + earlier) * _NOTES)
        own, law_row = scores + tl.load(rows + place + sequence) * vocab, tl.load(draft_prob_rows + place)
        x, sums = tl.load(drafts + place), tl.zeros([LANES], tl.float32)
        for first in range(0, vocab, LANES):
            sums += _residual(
                own, notes + place * _NOTES, draft_probs, law_row, x, weight, first + tl.arange(0, LANES), vocab
            )
        tl.store(notes + place * _NOTES + _SPARE, tl.sum(sums))


@triton.jit(do_not_specialize=["width"])
def ratio_kernel(
    notes: tl.tensor,
    scores: tl.tensor,
    rows: tl.tensor,
    drafts: tl.tensor,
    lengths: tl.tensor,
    draft_probs: tl.tensor,
    draft_prob_rows: tl.tensor,
    rules: tl.tensor,
    width: tl.tensor,
    vocab: tl.tensor,
    accepted: tl.tensor,
    has_residual: tl.tensor,
    residuals: tl.tensor,
    seeds: tl.tensor,
    test_counters: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Judges one draft by the rejection or the block rule, and after a rejection writes the residual's logarithm."""
    sequence = program(0)
    rule, first_place = tl.load(rules + sequence), sequence * width
    if rule == _COUPLED:
        return
    length = tl.full([], 0, tl.int32)  # a draft also ends where the target has no distribution
    for offset in range(tl.load(lengths + sequence).to(tl.int32)):
        p_x = tl.load(notes + (first_place + offset) * _NOTES + _P_X)
        length += ((length == offset) & (p_x == p_x)).to(tl.int32)

    kept, kept_weight, weight = tl.full([], 0, tl.int32), tl.full([], 1, tl.float32), tl.full([], 1, tl.float32)
    for offset in range(length):
        noted = notes + (first_place + offset) * _NOTES
        u = uniform(noise_key(tl.load(seeds + sequence), tl.load(test_counters + first_place + offset)))
        if rule == _BLOCK:
            weight = _next_weight(weight, noted)
            spare = tl.load(noted + _NOTES + _SPARE, offset + 1 < length, 0.0)
            passes = u < tl.where(offset + 1 == length, weight, spare / (spare + (1 - weight)))
        else:
            passes = (kept == offset) & (u * tl.load(noted + _Q_X) < tl.load(noted + _P_X))
        kept, kept_weight = tl.where(passes, offset + 1, kept), tl.where(passes, weight, kept_weight)

    most = tl.zeros([LANES], tl.float32)
    if kept < length:
        place = first_place + kept
        own, law_row = scores + tl.load(rows + place + sequence) * vocab, tl.load(draft_prob_rows + place)
        x = tl.load(drafts + place)
        for first in range(0, vocab, LANES):
            ids = first + tl.arange(0, LANES)
            residual = _residual(own, notes + place * _NOTES, draft_probs, law_row, x, kept_weight, ids, vocab)
            tl.store(residuals + sequence * vocab + ids, tl.log(residual), ids < vocab)
            most = tl.maximum(most, residual)
    tl.store(accepted + sequence, kept)
    tl.store(has_residual + sequence, (tl.max(most) > 0).to(tl.int64))


@triton.jit(do_not_specialize=["width"])
def draw_places_kernel(
    drawn: tl.tensor,
    faults: tl.tensor,
    scores: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    rules: tl.tensor,
    width: tl.tensor,
    vocab: tl.tensor,
    accepted: tl.tensor,
    has_residual: tl.tensor,
    residuals: tl.tensor,
    seeds: tl.tensor,
    counters: tl.tensor,
    greedy: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """The coupled rule draws at every offset, and the others only after the drafts that they kept."""
    sequence, offset = program(0), program(1)
    place, is_coupled = sequence * (width + 1) + offset, tl.load(rules + sequence) == _COUPLED
    is_next = offset == tl.load(accepted + sequence, ~is_coupled, -1)
    if is_next | (is_coupled & (offset <= tl.load(lengths + sequence))):
        own = scores + tl.load(rows + place) * vocab
        if tl.load(has_residual + sequence, is_next, 0) != 0:
            own = residuals + sequence * vocab
        key = noise_key(tl.load(seeds + sequence), tl.load(counters + place))
        token, fault = draw_row(own, vocab, key, tl.load(greedy + sequence), LANES)
        tl.store(drawn + place, token)
        tl.store(faults + place, fault)


@triton.jit(do_not_specialize=["width"])
def verdict_kernel(
    accepted: tl.tensor,
    token: tl.tensor,
    fault: tl.tensor,
    drawn: tl.tensor,
    faults: tl.tensor,
    drafts: tl.tensor,
    lengths: tl.tensor,
    rules: tl.tensor,
    width: tl.tensor,
) -> None:
    """Applies the coupled rule, and picks each sequence's next token."""
    sequence = program(0)
    first_place, is_coupled = sequence * (width + 1), tl.load(rules + sequence) == _COUPLED
    kept = tl.load(accepted + sequence, ~is_coupled, 0)
    if is_coupled:
        for offset in range(tl.load(lengths + sequence).to(tl.int32)):
            agrees = tl.load(drawn + first_place + offset) == tl.load(drafts + sequence * width + offset)
            kept += ((kept == offset) & agrees & (tl.load(faults + first_place + offset) == 0)).to(tl.int64)
        tl.store(accepted + sequence, kept)
    tl.store(token + sequence, tl.load(drawn + first_place + kept))
    tl.store(fault + sequence, tl.load(faults + first_place + kept))


def verify(case: VerifyBatch) -> VerifyResult:
    scores, lengths, rules = case.scores, case.lengths, case.rules
    (count, width), vocab = case.x.shape, scores.shape[1]
    options = row_options(vocab)
    accepted, token, has_residual = (torch.empty_like(lengths) for _ in range(3))
    residuals = scores
    if case.rules_in_use - {Rule.COUPLED}:
        notes, residuals = scores.new_empty((count, width, _NOTES.value)), scores.new_empty((count, vocab))
        odds = notes, scores, case.rows, case.x, lengths, case.draft_probs, case.draft_prob_rows, rules, width, vocab
        launch(odds_kernel, (count, width), *odds, **options)
        if Rule.BLOCK in case.rules_in_use:
            launch(spare_kernel, (count, width - 1), *odds, **options)
        outputs = accepted, has_residual, residuals
        launch(ratio_kernel, (count,), *odds, *outputs, case.seeds, case.test_counters, **options)

    drawn, faults = torch.empty_like(case.rows), torch.empty_like(case.rows, dtype=torch.uint8)
    launch(
        draw_places_kernel,
        (count, width + 1),
        *(drawn, faults, scores, case.rows, lengths, rules, width, vocab),
        *(accepted, has_residual, residuals, case.seeds, case.counters, case.greedy),
        **options,
    )
    verdict = VerifyResult(accepted, token, faults.new_empty(count))
    launch(verdict_kernel, (count,), *verdict, drawn, faults, case.x, lengths, rules, width, num_warps=1)
    return verdict
